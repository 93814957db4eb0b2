"""`patch` and `unpatch`."""

import dataclasses
import functools
import inspect
import warnings
from typing import Any

import torch
from torch.nn import Module

from fused_ops.errors import ArgumentError
from fused_ops.integrations.diffusers import adaln_modules, dit, flux, fusions, ltx, sd3, wan
from fused_ops.integrations.diffusers.rule import Rule, class_path, digest

RULES = {rule.class_path: rule for family in (adaln_modules, dit, flux, ltx, sd3, wan) for rule in family.RULES}
# Class path -> kind of norm, and the digests of its forward
NORMS = {
    "normalization.FP32LayerNorm": ("layer", ("536752230868",)),
    "normalization.RMSNorm": ("rms", ("959fa64c9f29",)),
}
_UNRECOGNISED = "its forward is not a version that fused_ops was checked against"
_SWITCH = "_fused_ops_patched"


@dataclasses.dataclass
class PatchReport:
    patched: list[str]  # module names. The model itself is "", for its final norm
    skipped: dict[str, str]  # module name -> why it runs as before

    def __str__(self) -> str:
        lines = [f"{len(self.patched)} modules patched, {len(self.skipped)} left alone"]
        return "\n".join(lines + [f"  {name or '(the model)'}: {reason}" for name, reason in self.skipped.items()])


def _forward(module: Any, original: Any, eager_only: bool, /, *args: Any, **kwargs: Any) -> Any:
    """A hook added after `patch` keeps its own reference to this, so `unpatch` switches it off as well."""
    fused = module.__dict__.get(_SWITCH)
    if fused is None or (eager_only and torch.compiler.is_compiling()):
        return original(module, *args, **kwargs)
    return fused(module, *args, **kwargs)


def _has_own_forward(module: Module) -> bool:
    """Removing a hook leaves the class's forward bound on the instance, which is as good as none."""
    own = module.__dict__.get("forward")
    return own is not None and getattr(own, "__func__", None) is not type(module).forward and not _is_ours(own)


def _is_ours(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _forward


def _obstacle(module: Module, rule: Rule) -> str | None:
    if digest(type(module).forward) not in rule.digests:
        return _UNRECOGNISED
    if _has_own_forward(module):
        return "its forward is hooked; patch before enabling offloading or caching"
    return rule.obstacle(module)


def _check_model(model: Any) -> None:
    if not isinstance(model, Module):
        raise ArgumentError(f"model is of type {type(model).__name__}; expected a module, such as pipeline.transformer")


def _unfused_norms(name: str, module: Module, rule: Rule) -> dict[str, str]:
    found = {}
    for attribute in rule.norms:
        norm = getattr(module, attribute, None)
        is_norm = norm is not None and type(norm) is not torch.nn.Identity and class_path(type(norm)) not in RULES
        if is_norm and (reason := fusions.norm_obstacle(norm)):
            found[f"{name}.{attribute}".lstrip(".")] = reason
    return found


def patch(model: Module) -> PatchReport:
    """Put a diffusers model's norms, modulation and gated residuals on the fused kernels.

    Only this instance changes. Its parameters and `state_dict` keys stay as they are.
    """
    _check_model(model)
    for kind in {type(module) for module in model.modules()}:
        norm, digests = NORMS.get(class_path(kind), ("", ()))
        if norm and digest(kind.forward) in digests:
            fusions.NORM_KINDS[kind] = norm

    report = PatchReport([], {})
    for name, module in model.named_modules():
        rule = next((RULES[class_path(kind)] for kind in type(module).__mro__ if class_path(kind) in RULES), None)
        if rule is None:
            continue
        if _SWITCH not in module.__dict__:
            is_subclass = class_path(type(module)) != rule.class_path
            if reason := f"{type(module).__name__} is a subclass" if is_subclass else _obstacle(module, rule):
                report.skipped[name] = reason
                continue
            # On the instance, since diffusers looks blocks up by their exact class.
            forward: Any = functools.partial(_forward, module, type(module).forward, rule.eager_only)
            forward.__signature__ = inspect.signature(type(module).forward.__get__(module))
            module.__dict__.update({"forward": forward, _SWITCH: rule.forward})
        report.patched.append(name)
        report.skipped |= _unfused_norms(name, module, rule)
    if not report.patched:
        warnings.warn(f"fused_ops.patch found nothing to patch in {type(model).__name__}: {report}", stacklevel=2)
    return report


def unpatch(model: Module) -> None:
    """Undo `patch`."""
    _check_model(model)
    for module in model.modules():
        module.__dict__.pop(_SWITCH, None)
        if _is_ours(module.__dict__.get("forward")):
            del module.__dict__["forward"]
