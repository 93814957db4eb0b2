"""How a fused forward is attached.

The class's `forward` becomes a switch, which runs the fused forward for a marked instance and diffusers' own for any
other. So the mark is all that sets a patched module apart, and it refers to no instance. The two other ways both show:

- A `forward` on the instance is bound to it. Copies and replicas then run the original's weights, the cycle keeps
  those weights alive, and torch.compile compiles each block again.
- A subclass is not found in diffusers' registries, which look blocks up by their exact class.
"""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from fused_ops.integrations.diffusers import norms
from fused_ops.integrations.diffusers.families import rules_for
from fused_ops.integrations.diffusers.rule import Rule
from fused_ops.integrations.diffusers.sources import class_path, digest, runs

MARK = "_fused_ops_patched"
UNRECOGNISED = "its forward is not a version that fused_ops was checked against"

# A switch -> the forward that it replaced
_ORIGINALS: dict[Callable[..., Any], Callable[..., Any]] = {}


def original_of(forward: Any) -> Any:
    return _ORIGINALS.get(forward, forward)


def matching_rule(kind: Any) -> Rule | None:
    """The rule that was checked against this class's source as it is now."""
    for rule in rules_for(class_path(kind)):
        inlined_match = all(digest(getattr(kind, name, None)) in known for name, known in rule.inlined.items())
        if inlined_match and digest(original_of(kind.forward)) in rule.digests:
            return rule
    return None


def _switch(kind: Any, rule: Rule) -> Callable[..., Any]:
    original, fused = kind.forward, rule.forward
    inlined = {name: getattr(kind, name).__code__ for name in rule.inlined}

    def is_fused(module: Module) -> bool:
        # torch.compile guards on `hasattr`, so a compiled block follows `patch` and `unpatch`.
        if not hasattr(module, MARK) or rule.obstacle(module) is not None:
            return False
        return all(runs(getattr(module, name), code) for name, code in inlined.items())

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if is_fused(self):
            result = fused(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return original(self, *args, **kwargs)

    # torch.compile keeps its graphs, and counts them towards its limit, by code object and name.
    code = forward.__code__.replace(co_name=f"{kind.__name__}_forward")
    # TorchScript reads the original's source, and looks its names up in the switch's globals.
    switch = types.FunctionType(code, original.__globals__, closure=forward.__closure__)
    return functools.update_wrapper(switch, original)


def install(kind: Any, rule: Rule) -> None:
    """The switch stays, since a copy of a patched model may outlive `unpatch`."""
    norms.recognise()
    if kind.forward not in _ORIGINALS:
        switch = _switch(kind, rule)
        _ORIGINALS[switch] = kind.forward
        kind.forward = switch


class Mark:
    """A patched module's attribute. Unpickling it installs the switch, which a new process lacks."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mark":
        return self

    def __reduce__(self) -> tuple[Callable[[type], "Mark"], tuple[type]]:
        return restore, (self.kind,)


def restore(kind: type) -> Mark:
    """Pickled models name this function, so it must keep its path."""
    rule = matching_rule(kind)
    if rule is None:
        warnings.warn(f"A patched {kind.__name__} was loaded, but may run unfused: {UNRECOGNISED}", stacklevel=2)
    else:
        install(kind, rule)
    return Mark(kind)
