"""Lets the patched models that releases 0.1 to 0.3 pickled load. They name modules that no longer exist.

Releases 0.2 and 0.3 marked blocks, and also their norms, activations and attention. Such a model loads patched.
Release 0.1 put two attributes on a module: a `forward`, which was a partial of `patching._forward`, and the fused
forward itself, where the mark now is. Such a model runs as it was written until it is patched again.
"""

import functools
import sys
import types
import warnings
from typing import Any

from torch import nn

from fused_ops.patching import switch
from fused_ops.patching.marks import Family, Mark

_PACKAGE = "fused_ops.integrations"
_OF_THE_FIRST_RELEASE = ("adaln_modules", "dit", "final_norm", "flux", "ltx", "patching", "sd3", "wan")


def _restore(kind: type) -> Mark | None:
    """An attention's mark names the class of its processor."""
    if not issubclass(kind, nn.Module):
        return None
    family = Family(kind.__name__)
    family.is_judged = True  # a part of a block need not have anything to fuse
    return switch.restore(kind, family)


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


def _add_module(name: str, **contents: Any) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(contents)


def register() -> None:
    """A pickle imports `fused_ops` before it looks for one of these modules."""
    for package in (_PACKAGE, f"{_PACKAGE}.diffusers"):
        _add_module(package, __path__=[])
    _add_module(f"{_PACKAGE}.diffusers.switch", restore=_restore)
    for name in _OF_THE_FIRST_RELEASE:
        _add_module(f"{_PACKAGE}.{name}", __getattr__=_find)
