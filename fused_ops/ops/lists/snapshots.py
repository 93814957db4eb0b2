"""Reads a list's addresses and metadata on every call, and recognises a list that has not changed."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops.checks import check_storage, check_tensors
from fused_ops.ops.lists.layout import ListMeta

_shape_of = operator.attrgetter("shape")
_dtype_of = operator.attrgetter("dtype")
_device_of = operator.attrgetter("device")


class Snapshot:
    """Equal lists get the same object, so later caches compare by identity. It keeps no tensor alive."""

    meta: ListMeta | None = None
    addresses: np.ndarray


@functools.lru_cache(maxsize=128)
def _interned(*_: Any) -> Snapshot:
    return Snapshot()


def meta_of(tensors: Sequence[Tensor]) -> ListMeta:
    """For checks alone, so with no strides. Works on fake tensors."""
    shapes, dtypes, devices = (tuple(map(read, tensors)) for read in (_shape_of, _dtype_of, _device_of))
    return ListMeta(shapes, None, dtypes, devices)


def snapshot(name: str, tensors: Sequence[Tensor]) -> Snapshot:
    # This is the host cost of a steady optimizer step, hence the maps, which loop in C.
    try:
        addresses = tuple(map(Tensor.data_ptr, tensors))
        strides = None if all(map(Tensor.is_contiguous, tensors)) else tuple(map(Tensor.stride, tensors))
        shapes = tuple(map(_shape_of, tensors))
    except (TypeError, RuntimeError):
        check_tensors(name, tensors)
        raise
    dtypes = tuple(map(_dtype_of, tensors))
    devices = tuple(map(_device_of, tensors))
    found = _interned(addresses, shapes, strides, dtypes, devices)
    if found.meta is None:
        for index, tensor in enumerate(tensors):
            check_storage(f"{name}[{index}]", tensor)
            if tensor.is_neg():
                raise ArgumentError(f"{name}[{index}] is a lazily negated view; call resolve_neg() on it")
        found.addresses = np.array(addresses, np.int64)
        found.meta = ListMeta(shapes, strides, dtypes, devices)
    return found
