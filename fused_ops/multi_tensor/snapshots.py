"""Reads a list's addresses and metadata on every call, and recognises a list that has not changed.

This is the host cost of a steady optimizer step, hence the maps, which loop in C. Nothing here keeps a tensor alive.
"""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.abi.roles import Role
from fused_ops.checks import check_tensors
from fused_ops.multi_tensor.layout import ListMeta
from fused_ops.runtime import memory
from fused_ops.runtime.addresses import address_of

_Value = TypeVar("_Value")
_shape_of = operator.attrgetter("shape")
_dtype_of = operator.attrgetter("dtype")
_device_of = operator.attrgetter("device")
_RECENT = 16  # lists of one length


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """Equal lists get the same object, so later caches compare by identity."""

    meta: ListMeta
    addresses: np.ndarray
    zeros: list[int]  # the indices of zero tensors, which have no memory


def all_addresses(snapshots: Sequence[Snapshot]) -> np.ndarray:
    """Returns the addresses of one list after another."""
    return np.concatenate([found.addresses for found in snapshots])


class _Recent(Generic[_Value]):
    """Keeps the latest values. Unlike `lru_cache`, it can make one from tensors that must not be part of its key."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, _Value] = {}

    def get(self, key: Hashable) -> _Value | None:
        return self._values.get(key)

    def put(self, key: Hashable, value: _Value) -> _Value:
        """Returns the value that is kept, which is an earlier one if there is one."""
        if len(self._values) >= self._size:
            self._values = dict(list(self._values.items())[self._size // 2 :])
        return self._values.setdefault(key, value)


# By a list's length, and not by its role: gradients and moments mostly look alike, and one check for all stays in the
# processor's cache. A check takes a quarter of the time that Python would.
_CHECKS: _Recent[collections.deque[tuple[Callable[..., bool], ListMeta]]] = _Recent(128)
_METAS: _Recent[ListMeta] = _Recent(128)
_SNAPSHOTS: _Recent[Snapshot] = _Recent(192)


def meta_of(
    tensors: Sequence[Tensor], strides: tuple[Sequence[int], ...] | None = None, negated: tuple[int, ...] = ()
) -> ListMeta:
    """Works on fake tensors too."""
    shapes, dtypes, devices = (tuple(map(read, tensors)) for read in (_shape_of, _dtype_of, _device_of))
    return ListMeta(shapes, strides, dtypes, devices, negated)


def _read_meta(tensors: Sequence[Tensor], has_strides: bool) -> ListMeta:
    contiguous = not has_strides or all(map(Tensor.is_contiguous, tensors))
    strides = None if contiguous else tuple(map(Tensor.stride, tensors))
    meta = meta_of(tensors, strides, tuple(itertools.compress(itertools.count(), map(Tensor.is_neg, tensors))))
    return _METAS.put((meta.shapes, meta.strides, meta.dtypes, meta.devices, meta.negated), meta)


def _meta(role: Role, tensors: tuple[Tensor, ...]) -> ListMeta:
    has_strides = role.elements_per_value is not None
    key = len(tensors), has_strides
    checks = _CHECKS.get(key) or _CHECKS.put(key, collections.deque(maxlen=_RECENT))
    for is_alike, meta in tuple(checks):
        if is_alike(*tensors):
            return meta
    meta = _read_meta(tensors, has_strides)
    if check := torch_internals.metadata_check(tensors):
        checks.appendleft((check, meta))
    return meta


def snapshot(role: Role, tensors: Sequence[Tensor]) -> Snapshot:
    try:
        places, meta = memory.Places.of(tensors), _meta(role, tuple(tensors))
    except (TypeError, RuntimeError):
        check_tensors(role.name, tensors)
        for index, tensor in enumerate(tensors):
            memory.check(f"{role.name}[{index}]", tensor)
        raise
    if not meta.has_real_addresses:
        places = places._replace(addresses=tuple(map(address_of, tensors)))
    key = meta, places, role.written
    if known := _SNAPSHOTS.get(key):
        return known
    zeros = memory.check_list(role.name, tensors, places, meta.contiguous_bytes, role.written)
    return _SNAPSHOTS.put(key, Snapshot(meta, np.fromiter(places.addresses, np.int64, len(tensors)), zeros))
