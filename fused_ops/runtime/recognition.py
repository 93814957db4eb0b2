"""Caches whose values are made from tensors. They are bounded, hold no tensor, and need no lock."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from fused_ops import torch_internals

_Value = TypeVar("_Value")
_CHECKS_FOR_A_KEY = 16


class Recent(dict[Hashable, _Value]):
    """Keeps the latest values. Unlike `lru_cache`, it can make one from tensors that must not be part of its key."""

    def __init__(self, size: int) -> None:
        self._size = size

    def put(self, key: Hashable, value: _Value) -> _Value:
        if len(self) >= self._size:
            for old in list(self)[: self._size // 2]:
                self.pop(old, None)
        self[key] = value
        return value


def _check_for(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """torch's check fails whenever a tensor comes twice, so each then gets its own."""
    if len(set(map(id, tensors))) == len(tensors):
        return torch_internals.metadata_check(tensors)
    checks = [torch_internals.metadata_check([tensor]) for tensor in tensors]
    return lambda *others: all(check and check(other) for check, other in zip(checks, others, strict=True))


class Recogniser(Generic[_Value]):
    """Keeps a value for tensors' metadata: their types, dispatch keys, dtypes, devices, shapes and strides.

    torch compares those in C++, several times faster than Python can read them. They say nothing about memory. A key
    holds whatever else the value depends on, and must settle the number of tensors.
    """

    def __init__(self, keys: int) -> None:
        self._known: Recent[tuple[tuple[Callable[..., bool], _Value], ...]] = Recent(keys)

    def find(self, key: Hashable, tensors: Sequence[object]) -> _Value | None:
        for is_alike, value in self._known.get(key, ()):
            if is_alike(*tensors):
                return value
        return None

    def remember(self, key: Hashable, tensors: Sequence[Tensor], value: _Value) -> _Value:
        """Keeps the value, unless these tensors have one already, and returns it."""
        if self.find(key, tensors) is None and (is_alike := _check_for(tensors)):
            self._known.put(key, ((is_alike, value), *self._known.get(key, ()))[:_CHECKS_FOR_A_KEY])
        return value
