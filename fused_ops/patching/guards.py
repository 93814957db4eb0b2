"""Watches for the changes to a block's code that Dynamo's own guards miss."""

import functools
import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fused_ops import torch_internals

_HELPER_DEPTH = 4  # how far below a module its helpers are sought, such as a processor in a list


class Peculiarities(NamedTuple):
    """Says what a block's modules are, and where they differ from their classes. They are numbered as in `members`."""

    kinds: tuple[type, ...]  # a graph that ends in a break has no guards on the modules beyond it
    hooked: tuple[int, ...] = ()
    replaced_forwards: tuple[int, ...] = ()
    replaced_methods: tuple[tuple[int, str], ...] = ()


def members(block: nn.Module) -> list[nn.Module]:
    """Returns the block and all its modules. This runs on every call, and is several times faster than `modules()`."""
    found = [block]
    for module in found:
        if children := torch_internals.children_of(module):
            found.extend([child for child in children.values() if child is not None])
    return found


@functools.cache
def _methods_of(kind: type) -> frozenset[str]:
    """Leaves out `forward`, whose replacement Dynamo does see."""
    own = [names for base in kind.__mro__ if base not in nn.Module.__mro__ for names in vars(base).items()]
    return frozenset(name for name, value in own if _is_code(value) and not isinstance(value, property)) - {"forward"}


def _is_code(value: object) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


def wrapper_of(module: nn.Module) -> Any:
    """Returns what accelerate's and diffusers' hooks put in place of a module's `forward`, or None."""
    forward = module.__dict__.get("forward")
    return forward if type(forward) is functools.partial else None


def peculiarities_of(block: nn.Module) -> Peculiarities:
    hooked: list[int] = []
    forwards: list[int] = []
    replaced = []
    modules = members(block)
    for number, module in enumerate(modules):
        attributes = module.__dict__
        if number and torch_internals.has_own_hooks(module):
            hooked.append(number)
        elif number and "forward" in attributes:
            (hooked if wrapper_of(module) else forwards).append(number)
        if not (methods := _methods_of(type(module))).isdisjoint(attributes):  # type: ignore[arg-type]
            replaced += [(number, name) for name in attributes if name in methods]
    return Peculiarities(tuple(map(type, modules)), tuple(hooked), tuple(forwards), tuple(replaced))


def function_of(hook: Any) -> types.FunctionType | None:
    """Returns the Python function that a call of the hook starts in."""
    while isinstance(hook, (functools.partial, types.MethodType)):
        hook = hook.func if isinstance(hook, functools.partial) else hook.__func__
    function = hook if isinstance(hook, types.FunctionType) else type(hook).__call__
    return function if isinstance(function, types.FunctionType) else None


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args]
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, (type, types.ModuleType, types.FunctionType, torch.Tensor)):
        return ()
    try:
        return object.__getattribute__(value, "__dict__").values()
    except AttributeError:
        return ()


def _classes_behind(values: Iterable[Any]) -> Iterator[type]:
    """Yields the classes of the values, of all modules that they lead to, and of those modules' helpers."""
    seen, waiting = set(), [(value, 0) for value in values]
    while waiting:
        value, depth = waiting.pop()
        if id(value) in seen or depth > _HELPER_DEPTH:
            continue
        seen.add(id(value))
        if not isinstance(value, torch.Tensor):
            yield from type(value).__mro__
        depth = 0 if isinstance(value, nn.Module) else depth
        waiting += [(part, depth + 1) for part in _parts_of(value)]


class Namespaces:
    """Notices a function that is replaced on a class, or among torch's functions."""

    def __init__(self) -> None:
        self._owners: set[object] = set()
        self._live: list[dict[str, Any]] = []
        self._copies: list[dict[str, Any]] = []
        self._versions: list[int] = []  # of the live ones, when they last had the same code as the copies
        self._watch(torch)
        self._watch(torch.nn.functional)

    def _watch(self, owner: object) -> None:
        if owner not in self._owners:
            self._owners.add(owner)
            # A class shows its dict only through a proxy, which has no version.
            self._live.append(gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner))
            self._copies.append(dict(vars(owner)))

    def watch_classes_behind(self, values: Iterable[Any]) -> None:
        for kind in _classes_behind(values):
            if kind.__module__ not in ("builtins", "collections", "abc", "typing"):
                self._watch(kind)

    def have_new_code(self) -> bool:
        versions = torch_internals.versions_of_dicts(self._live)
        if versions == self._versions:
            return False
        for live, copy in zip(self._live, self._copies, strict=True):
            changed = [
                (live.get(name), copy.get(name)) for name in {*live, *copy} if live.get(name) is not copy.get(name)
            ]
            if any(_is_code(new) or _is_code(old) for new, old in changed):
                _methods_of.cache_clear()
                return True
        self._copies, self._versions = [dict(live) for live in self._live], versions
        return False
