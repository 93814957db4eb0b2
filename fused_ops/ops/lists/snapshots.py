"""Reads a list's addresses and metadata on every call, and recognises a list that has not changed.

This is the host cost of a steady optimizer step, hence the maps, which loop in C. Nothing here keeps a tensor alive.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops.checks import check_storage, check_tensors
from fused_ops.ops.lists.layout import ListMeta, Role

_shape_of = operator.attrgetter("shape")
_dtype_of = operator.attrgetter("dtype")
_device_of = operator.attrgetter("device")
_is_cpu = operator.attrgetter("is_cpu")
_is_cuda = operator.attrgetter("is_cuda")
_nbytes_of = operator.attrgetter("nbytes")


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """Equal lists get the same object, so later caches compare by identity."""

    meta: ListMeta
    addresses: np.ndarray


@functools.lru_cache(maxsize=128)
def _slot(*key: Any) -> list[Any]:
    """Holds what was worked out for the key, from tensors that must not be part of it."""
    return []


def meta_of(tensors: Sequence[Tensor], strides: Any = None) -> ListMeta:
    """Works on fake tensors too."""
    shapes, dtypes, devices = (tuple(map(read, tensors)) for read in (_shape_of, _dtype_of, _device_of))
    return ListMeta(shapes, strides, dtypes, devices)


def _check_memory(name: str, tensors: Sequence[Tensor], contiguous: bool) -> None:
    # A contiguous tensor that fills its storage from the start, as most do, needs no closer look.
    sizes = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    whole = (
        contiguous
        and not any(map(Tensor.storage_offset, tensors))
        and all(map(operator.le, map(_nbytes_of, tensors), sizes))
    )
    if not whole or any(map(Tensor.is_neg, tensors)):
        for index, tensor in enumerate(tensors):
            check_storage(f"{name}[{index}]", tensor)
            if tensor.is_neg():
                raise ArgumentError(f"{name}[{index}] is a lazily negated view; call resolve_neg() on it")


def _devices(tensors: Sequence[Tensor]) -> Any:
    """Something that differs whenever the devices do. Device objects are slow to make, so common cases avoid them."""
    if all(map(_is_cpu, tensors)):
        return "cpu"
    if all(map(_is_cuda, tensors)):
        return tuple(map(Tensor.get_device, tensors))
    return tuple(map(_device_of, tensors))


def snapshot(role: Role, tensors: Sequence[Tensor]) -> Snapshot:
    name = role.name
    try:
        addresses = tuple(map(Tensor.data_ptr, tensors))
        strides = None if role.scalar or all(map(Tensor.is_contiguous, tensors)) else tuple(map(Tensor.stride, tensors))
        shapes = tuple(map(Tensor.numel if role.scalar else _shape_of, tensors))
    except (TypeError, RuntimeError):
        check_tensors(name, tensors)
        raise
    metas = _slot(shapes, strides, tuple(map(_dtype_of, tensors)), _devices(tensors))
    if not metas:
        metas.append(meta_of(tensors, strides))
    snapshots = _slot(metas[0], addresses)
    if not snapshots:
        _check_memory(name, tensors, strides is None)
        snapshots.append(Snapshot(metas[0], np.array(addresses, np.int64)))
    return snapshots[0]
