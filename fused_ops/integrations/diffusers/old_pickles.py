"""Lets a patched model that release 0.1 pickled load, and run fused.

That release put two attributes on a module: a `forward`, which was a partial of `patching._forward`, and the fused
forward itself, where the mark now is. A pickle names both by paths that no longer exist.
"""

import functools
import importlib
import sys
import types
import warnings
from typing import Any

from torch.nn import Module

from fused_ops.integrations.diffusers import switch

# A fused forward, under fused_ops.integrations -> its class, under diffusers.models
_CLASSES = {
    "adaln_modules.plain": "normalization.AdaLayerNorm",
    "adaln_modules.zero": "normalization.AdaLayerNormZero",
    "adaln_modules.zero_single": "normalization.AdaLayerNormZeroSingle",
    "adaln_modules.continuous": "normalization.AdaLayerNormContinuous",
    "adaln_modules.dual": "normalization.SD35AdaLayerNormZeroX",
    "adaln_modules.cogvideox": "normalization.CogVideoXLayerNormZero",
    "dit.block_forward": "attention.BasicTransformerBlock",
    "flux.double_forward": "transformers.transformer_flux.FluxTransformerBlock",
    "flux.single_forward": "transformers.transformer_flux.FluxSingleTransformerBlock",
    "ltx.block_forward": "transformers.transformer_ltx.LTXVideoTransformerBlock",
    "sd3.block_forward": "attention.JointTransformerBlock",
    "wan.block_forward": "transformers.transformer_wan.WanTransformerBlock",
}
_MODULES = ("adaln_modules", "dit", "final_norm", "flux", "ltx", "patching", "sd3", "wan")


def _forward(module: Module, _original: Any, _eager_only: bool, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def is_old_forward(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _forward


def _class_at(path: str) -> type:
    home, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"diffusers.models.{home}"), name)


def _begin_loading() -> None:
    """The partials hold each class's forward, and can be pickled again only if that is the switch already."""
    for kind in map(_class_at, _CLASSES.values()):
        if (rule := switch.matching_rule(kind)) is not None:
            switch.install(kind, rule)
    warnings.warn(
        "This model was patched by fused_ops 0.1, which bound forwards to its modules. "
        "Call fused_ops.patch on it again before you wrap, copy or compile it.",
        stacklevel=3,
    )


def _find(module_name: str, name: str) -> Any:
    path = f"{module_name}.{name}"
    if path == "patching._forward":
        _begin_loading()
        return _forward
    if path == "final_norm.model_forward":
        return None  # The model itself has no switch, so nothing reads its mark.
    if path not in _CLASSES:
        raise AttributeError(name)
    return switch.restore(_class_at(_CLASSES[path]))


def register(package: str) -> None:
    for name in _MODULES:
        module = types.ModuleType(f"{package}.{name}")
        module.__dict__["__getattr__"] = functools.partial(_find, name)
        sys.modules[module.__name__] = module
