"""Lets a patched model that release 0.1 pickled load. It runs as diffusers wrote it until it is patched again.

That release put two attributes on a module: a `forward`, which was a partial of `patching._forward`, and the fused
forward itself, where the mark now is. A pickle names both by paths that no longer exist.
"""

import functools
import sys
import types
import warnings
from typing import Any

_MODULES = ("adaln_modules", "dit", "final_norm", "flux", "ltx", "patching", "sd3", "wan")


def _forward(module: Any, _original: Any, _eager_only: bool, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def is_old_forward(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _forward


def _find(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name != "_forward":
        return None
    warnings.warn("This model was patched by fused_ops 0.1. Call fused_ops.patch on it again.", stacklevel=2)
    return _forward


def register(package: str) -> None:
    for name in _MODULES:
        module = sys.modules[f"{package}.{name}"] = types.ModuleType(f"{package}.{name}")
        module.__dict__["__getattr__"] = _find
