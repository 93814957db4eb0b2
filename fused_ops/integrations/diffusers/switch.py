"""How a fused forward is attached.

The class's `forward` becomes a switch, which runs the fused forward for a marked instance and diffusers' own for any
other. A processor's `__call__` looks for the mark on the attention that it is given. So the mark is all that sets a
patched module apart, and it refers to no instance. The two other ways both show:

- A `forward` on the instance is bound to it. Copies and replicas then run the original's weights, the cycle keeps
  those weights alive, and torch.compile compiles each block again.
- A subclass is not found in diffusers' registries, which look blocks up by their exact class.
"""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

from fused_ops.integrations.diffusers import activations, norms
from fused_ops.integrations.diffusers.families import rules_for
from fused_ops.integrations.diffusers.rule import Rule
from fused_ops.integrations.diffusers.sources import ORIGINALS, class_path, digest, original_of, runs

MARK = "_fused_ops_patched"
UNRECOGNISED = "its forward is not a version that fused_ops was checked against"


def _globals_of(kind: Any, rule: Rule) -> dict[str, Any]:
    return original_of(getattr(kind, rule.method)).__globals__


def _matches(kind: Any, rule: Rule) -> bool:
    if digest(original_of(getattr(kind, rule.method))) not in rule.digests:
        return False
    functions = _globals_of(kind, rule)
    methods_match = all(digest(getattr(kind, name, None)) in known for name, known in rule.inlined.items())
    return methods_match and all(digest(functions.get(name)) in known for name, known in rule.inlined_functions.items())


def matching_rule(kind: Any) -> Rule | None:
    """Returns the rule that was checked against this class's source as it is now."""
    return next((rule for rule in rules_for(class_path(kind)) if _matches(kind, rule)), None)


def _switch(kind: Any, rule: Rule) -> Callable[..., Any]:
    original, fused, functions = getattr(kind, rule.method), rule.forward, _globals_of(kind, rule)
    inlined = {name: getattr(kind, name).__code__ for name in rule.inlined}
    inlined_functions = {name: functions[name].__code__ for name in rule.inlined_functions}

    def is_fused(owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        module = owner
        if rule.is_processor:
            module = args[0] if args else kwargs.get("attn")
        # torch.compile guards on `hasattr`, so a compiled block follows `patch` and `unpatch`.
        if not hasattr(module, MARK) or rule.obstacle(module) is not None:
            return False
        has_its_methods = all(runs(getattr(owner, name), code) for name, code in inlined.items())
        return has_its_methods and all(runs(functions[name], code) for name, code in inlined_functions.items())

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_fused(self, args, kwargs):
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
    original = getattr(kind, rule.method)
    if original not in ORIGINALS:
        switch = _switch(kind, rule)
        ORIGINALS[switch] = original
        setattr(kind, rule.method, switch)
        if rule.is_processor:
            kind._fused_ops_globals = original.__globals__
    norms.recognise()
    activations.recognise()


class Mark:
    """Marks a patched module. Unpickling it installs the switch, which a new process lacks."""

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
