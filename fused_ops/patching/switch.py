"""How a block's class is attached.

The class's `forward` becomes a switch, which traces a marked instance and runs the user's own code for any other. So
the mark is all that sets a patched module apart, and it refers to no instance. The two other ways both show:

- A `forward` on the instance is bound to it. Copies and replicas then run the original's weights, the cycle keeps
  those weights alive, and torch.compile compiles each block again.
- A subclass is not found in diffusers' registries, which look blocks up by their exact class.
"""

import copyreg
import functools
import inspect
import re
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fused_ops.patching.marks import Family, Mark
from fused_ops.patching.paths import Paths

_CHECKPOINTING = re.compile("checkpoint|ckpt")
ORIGINALS = weakref.WeakKeyDictionary[Callable[..., Any], Callable[..., Any]]()  # by their switches


def _names_in(code: types.CodeType) -> set[str]:
    """Returns the attributes and globals that the code names, in its inner functions too."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*inner)


def _switch(owner: type, original: Any, paths: Paths) -> Callable[..., Any]:
    is_compiling = torch.compiler.is_compiling

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(self, *args, **kwargs)
        return paths.run(self, args, kwargs)

    # torch.compile keeps its graphs, and counts them towards its limit, by code object and name.
    code = forward.__code__.replace(co_name=f"{owner.__name__}_{original.__name__}")
    # TorchScript reads the original's source, and looks its names up in the switch's globals.
    switch = types.FunctionType(code, original.__globals__, closure=forward.__closure__)
    return functools.update_wrapper(switch, original)


def _owner_of(kind: type, name: str) -> type | None:
    """Returns the class that defines the method, if that is a plain function outside torch."""
    owner = next((base for base in kind.__mro__ if name in vars(base)), None)
    is_ours_to_wrap = owner is not None and not owner.__module__.startswith("torch.")
    return owner if is_ours_to_wrap and isinstance(vars(owner)[name], types.FunctionType) else None


def _wrap(owner: type, name: str, names_if_it_delegates: frozenset[str] | None = None) -> None:
    original = vars(owner)[name]
    if original not in ORIGINALS:
        switch = _switch(owner, original, Paths(original, names_if_it_delegates))
        ORIGINALS[switch] = original
        setattr(owner, name, switch)


def _forward_names(kind: type) -> set[str]:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)  # type: ignore[attr-defined]
    return set() if code is None else _names_in(code)


def checkpointed_methods(kind: type) -> dict[str, type]:
    """Returns the methods that `forward` may hand to a checkpoint, each with the class that defines it."""
    names = _forward_names(kind) if _owner_of(kind, "forward") else set()
    if not any(map(_CHECKPOINTING.search, names)):
        return {}
    return {name: owner for name in sorted(names - {"forward"}) if (owner := _owner_of(kind, name))}


def install(kind: type) -> bool:
    """Returns whether the class now has a switch. That stays, since a copy of a patched model may outlive `unpatch`.

    `checkpoint` switches Dynamo off for all that it calls. So a checkpointed method gets a switch too, and `forward` is
    then traced only if it also calls modules.
    """
    owner, methods = _owner_of(kind, "forward"), checkpointed_methods(kind)
    if owner is None:
        return False
    for name, one in methods.items():
        _wrap(one, name)
    _wrap(owner, "forward", names_if_it_delegates=frozenset(_forward_names(kind)) if methods else None)
    return True


def restore(kind: type, family: Family, inner_kinds: tuple[type, ...] = (), is_a_block: bool = True) -> Mark:
    """Unpickles a mark, and installs the switches that a new process lacks. Pickles name this function by its path."""
    for one in (kind, *inner_kinds):
        install(one)
    return Mark(kind, family, inner_kinds, is_a_block)


copyreg.pickle(Mark, lambda mark: (restore, (mark.kind, mark.family, mark.inner_kinds, mark.is_a_block)))
