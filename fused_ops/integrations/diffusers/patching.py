"""`patch` and `unpatch`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from fused_ops.errors import ArgumentError
from fused_ops.integrations.diffusers import activations, norms, switch
from fused_ops.integrations.diffusers.blocks import transformer_blocks
from fused_ops.integrations.diffusers.families import rules_for
from fused_ops.integrations.diffusers.old_pickles import is_old_forward
from fused_ops.integrations.diffusers.report import ADVICE, PatchReport
from fused_ops.integrations.diffusers.rule import JOINED_GELU, QK_NORMS, TANH_GELU, Rule
from fused_ops.integrations.diffusers.sources import class_path, original_of

_QK_NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")
_DENOISER_WORDS = ("transformer", "unet", "controlnet")


def _models(target: Any) -> dict[str, Module]:
    """Returns the model, under no name, or a pipeline's models."""
    if isinstance(target, Module):
        return {"": target}
    components = None if isinstance(target, type) else getattr(target, "components", None)
    if not isinstance(components, Mapping):
        raise ArgumentError(
            f"model is of type {type(target).__name__}; expected a pipeline, or a module such as pipeline.transformer"
        )
    return {name: component for name, component in components.items() if isinstance(component, Module)}


def _joined(*names: str) -> str:
    return ".".join(name for name in names if name)


def _known_class(owner: object, is_part: bool = False) -> type | None:
    """Returns the class of a module or a processor, or its nearest base, if that has a rule."""
    for kind in type(owner).__mro__:
        if any(rule.is_part == is_part for rule in rules_for(class_path(kind))):
            return kind
    return None


def _is_denoiser(name: str, model: Module) -> bool:
    """The blocks of a pipeline's text encoder or autoencoder have no modulation, and would drown the report."""
    return not name or any(word in name for word in _DENOISER_WORDS) or any(map(_known_class, model.modules()))


def _is_subclass(module: Module, kind: type) -> bool:
    """The subclass that `fully_shard` makes does not count: it leaves the computation as it is."""
    own = type(module)
    return own is not kind and not (own.__module__.startswith("torch.distributed.") and kind in own.__bases__)


def _drop_spare_forward(module: Module) -> None:
    """A removed hook leaves the class's forward bound on the instance, where it would hide a new switch."""
    own: Any = module.__dict__.get("forward")
    is_bound = getattr(own, "__self__", None) is module
    is_left_over = is_bound and original_of(own.__func__) is original_of(type(module).forward)
    if is_left_over or is_old_forward(own):
        del module.__dict__["forward"]


def _obstacle(module: Module, kind: type, rule: Rule) -> str | None:
    if _is_subclass(module, kind):
        return f"{type(module).__name__} is a subclass"
    # A hook that came after the mark calls the switch. An earlier one may hold diffusers' own forward.
    if "forward" in module.__dict__ and switch.MARK not in module.__dict__:
        return "its forward is hooked; patch before enabling offloading or caching"
    for name in rule.inlined:
        if name in module.__dict__:
            return f"its {name} has been replaced"
    return rule.obstacle(module)


def _unfused_norms(name: str, module: Module, attributes: Sequence[str]) -> dict[str, str]:
    found = {}
    for attribute in attributes:
        norm = getattr(module, attribute, None)
        is_norm = norm is not None and type(norm) is not torch.nn.Identity and _known_class(norm) is None
        if is_norm and (reason := norms.obstacle(norm)):
            found[_joined(name, attribute)] = reason
    return found


def _mark(name: str, module: Module, kind: type, report: PatchReport) -> Rule | None:
    """Returns the module's rule, unless it must be left alone."""
    rule = switch.matching_rule(kind)
    reason = switch.UNRECOGNISED if rule is None else _obstacle(module, kind, rule)
    if rule is None or reason is not None:
        module.__dict__.pop(switch.MARK, None)
        report.skipped[name] = str(reason)
        return None
    switch.install(kind, rule)
    module.__dict__[switch.MARK] = switch.Mark(kind)
    return rule


def _patch_attention(name: str, attention: Any, report: PatchReport) -> tuple[str, ...]:
    """Returns what is fused in it."""
    fused: tuple[str, ...] = ()
    for attribute in _QK_NORMS:
        norm = getattr(attention, attribute, None)
        kind = _known_class(norm, is_part=True)
        if isinstance(norm, Module) and kind is type(norm) and _mark(_joined(name, attribute), norm, kind, report):
            fused = (QK_NORMS,) if norms.obstacle_in_settings(norm) is None else ()
    report.skipped |= _unfused_norms(name, attention, _QK_NORMS)
    processor = attention.processor
    kind = _known_class(processor)
    rule = None if kind is None else switch.matching_rule(kind)
    if kind is not None and rule is not None:
        switch.install(kind, rule)
        attention.__dict__[switch.MARK] = switch.Mark(kind)
        if type(processor).__call__ is kind.__call__:
            return rule.fuses
    if fused:
        report.skipped[name] = f"its processor, {type(processor).__name__}, runs as it is, with fused norms"
    return fused


def _fused_gelus(module: Module) -> list[str]:
    """A single-stream block keeps torch's GELU in `act_mlp`. Other blocks have diffusers' own, which is marked."""
    own: Any = getattr(module, "act_mlp", None)
    if activations.is_plain_gelu(own) and own.approximate == "tanh":
        return [JOINED_GELU]
    marked = [inner for inner in module.modules() if switch.MARK in inner.__dict__]
    return [TANH_GELU for inner in marked if getattr(inner, "approximate", None) == "tanh"]


def _patch_module(name: str, module: Module, kind: type, report: PatchReport) -> None:
    rule = _mark(name, module, kind, report)
    if rule is None:
        return
    report.patched.append(name)
    report.skipped |= _unfused_norms(name, module, rule.norms)
    fused = list(rule.fuses)
    for inner_name, inner in module.named_modules(prefix=name):
        part = _known_class(inner, is_part=True)
        if hasattr(inner, "processor"):
            fused += _patch_attention(inner_name, inner, report)
        elif part is not None and not part.__name__.endswith("Norm"):
            part_rule = _mark(inner_name, inner, part, report)
            fused += part_rule.fuses if part_rule else ()
    fused += _fused_gelus(module)
    report.fused[name] = list(dict.fromkeys(fused))


def _patch_model(prefix: str, model: Module, report: PatchReport) -> None:
    for module in model.modules():
        _drop_spare_forward(module)
    for name, module in model.named_modules(prefix=prefix):
        if kind := _known_class(module):
            _patch_module(name, module, kind, report)

    blocks = {_joined(prefix, name): block for name, block in transformer_blocks(model).items()}
    report.blocks += blocks
    for name, block in blocks.items():
        if _known_class(block) is None:
            report.skipped[name] = f"fused_ops has no forward for {type(block).__name__}"


def _warn_if_little_is_fused(target: Any, report: PatchReport) -> None:
    if not report.patched:
        finding = "found nothing to patch"
    elif 2 * len(report.unfused_blocks) > len(report.blocks):
        finding = f"left {len(report.unfused_blocks)} of {len(report.blocks)} transformer blocks unfused"
    else:
        return
    reasons = "".join(f"\n  {reason}" for reason in dict.fromkeys(report.skipped.values()))
    warnings.warn(f"fused_ops.patch {finding} in {type(target).__name__}.{reasons}\n{ADVICE}", stacklevel=3)


def patch(model: Any) -> PatchReport:
    """Puts the memory-bound work of a diffusers model's blocks, or of a pipeline's, on the fused kernels.

    Other instances run as before. Each module keeps its class, its parameters and its `state_dict` keys.

    Args:
        model: A module, or a pipeline, whose denoising models are then patched.

    Returns:
        A report, with `.patched` (module names), `.fused` (name -> what was fused in it), `.skipped` (name -> reason),
        `.blocks` (the names of all transformer blocks) and `.unfused_blocks`.
        There is also a warning if nothing is patched, or most blocks are unfused.

    Raises:
        ArgumentError: `model` is neither a module nor a pipeline.
    """
    report = PatchReport(patched=[], skipped={})
    for name, component in _models(model).items():
        if _is_denoiser(name, component):
            _patch_model(name, component, report)
    _warn_if_little_is_fused(model, report)
    return report


def unpatch(model: Any) -> None:
    """Undo `patch`. Copies that were made in between stay patched.

    Args:
        model: A module or a pipeline. It need not be patched.

    Raises:
        ArgumentError: `model` is neither a module nor a pipeline.
    """
    for component in _models(model).values():
        for module in component.modules():
            module.__dict__.pop(switch.MARK, None)
