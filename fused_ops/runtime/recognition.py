"""Caches whose values are made from tensors. They are bounded, hold no tensor of a caller's, and need no lock."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.runtime.registration import is_unobserved

_Value = TypeVar("_Value")
_Check = Callable[..., bool]
_Function = TypeVar("_Function", bound=Callable[..., None])

# A cache has room for some thousands of values that describe a few tensors, and for some dozens that describe a model.
_ROOM = 2**17  # in tensors
_ROOM_FOR_A_VALUE = 32  # beside that of its tensors
_FEWEST_VALUES = 16
_CHECKS_FOR_A_KEY = 16


class Recent(dict[Hashable, _Value]):
    """Keeps values until it is full, and then starts afresh. It can make one from tensors that are not in its key."""

    _used = 0

    def put(self, key: Hashable, value: _Value, tensors: int) -> _Value:
        """Keeps a value that describes that many tensors, and returns it."""
        if self._used >= _ROOM:
            self.clear()
            self._used = 0
        self._used += min(_ROOM_FOR_A_VALUE + tensors, _ROOM // _FEWEST_VALUES)
        self[key] = value
        return value


def _check_for(tensors: Sequence[Tensor]) -> _Check | None:
    """torch's check fails if a tensor comes twice. So it sees each only once, and repeats are matched by identity."""
    seen: dict[int, int] = {}
    firsts = [seen.setdefault(id(tensor), position) for position, tensor in enumerate(tensors)]
    is_first = [first == position for position, first in enumerate(firsts)]
    check = torch_internals.metadata_check(list(itertools.compress(tensors, is_first)))
    if check is None or all(is_first):
        return check

    def with_repeats(*others: object) -> bool:
        repeats_alike = all(map(operator.is_, others, map(others.__getitem__, firsts)))
        return repeats_alike and check(*itertools.compress(others, is_first))

    return with_repeats


class Recogniser(Generic[_Value]):
    """Keeps a value for tensors' metadata: their types, dispatch keys, dtypes, devices, shapes and strides.

    torch compares those in C++, several times faster than Python can read them. They say nothing about memory. A key
    holds whatever else the value depends on, and must settle the number of tensors.
    """

    def __init__(self) -> None:
        # The first tensor's size is in the key too, so that few checks are tried.
        self._known: Recent[tuple[tuple[_Check, _Value], ...]] = Recent()

    def find(self, key: Hashable, tensors: Sequence[Any]) -> _Value | None:
        """Returns the value, if these tensors have one. Any of them may be something else."""
        if tensors and isinstance(tensors[0], Tensor):
            for is_alike, value in self._known.get((key, tensors[0].numel()), ()):
                if is_alike(*tensors):
                    return value
        return None

    def remember(self, key: Hashable, tensors: Sequence[Tensor], value: _Value) -> _Value:
        """Keeps the value, unless these tensors have one already, and returns it."""
        if tensors and self.find(key, tensors) is None and (is_alike := _check_for(tensors)):
            sized = key, tensors[0].numel()
            self._known.put(sized, ((is_alike, value), *self._known.get(sized, ()))[:_CHECKS_FOR_A_KEY], len(tensors))
        return value


def once_for_metadata(check: _Function) -> _Function:
    """Skips a check for arguments whose metadata it has passed before.

    The check must read nothing else. It takes tensors, lists of them, None and booleans, by position.
    """
    passed: Recogniser[bool] = Recogniser()

    @functools.wraps(check)
    def unless_passed(*arguments: Any) -> None:
        if torch.compiler.is_compiling():
            return check(*arguments)
        kinds: list[Hashable] = []
        tensors = []
        for argument in arguments:
            if argument is None or type(argument) is bool:
                kinds.append(argument)
            elif type(argument) in (list, tuple):
                kinds.append((len(argument),))
                tensors += argument
            else:
                kinds.append(Tensor)
                tensors.append(argument)
        if not is_unobserved(tensors):
            check(*arguments)
        elif not passed.find(tuple(kinds), tensors):
            check(*arguments)
            passed.remember(tuple(kinds), tensors, True)

    return cast(_Function, unless_passed)
