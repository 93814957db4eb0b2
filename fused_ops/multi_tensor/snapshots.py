"""Reads a list's addresses and metadata on every call, and recognises a list that has not changed.

This is the host cost of a steady optimizer step, hence the maps, which loop in C. Nothing here keeps a tensor alive.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_ops.abi.roles import Role
from fused_ops.checks import check_tensors
from fused_ops.multi_tensor.layout import ListMeta
from fused_ops.runtime import memory

_shape_of = operator.attrgetter("shape")
_dtype_of = operator.attrgetter("dtype")
_device_of = operator.attrgetter("device")
_RECENT = 16  # lists of one length

# Compares types, dispatch keys, dtypes, devices, shapes and strides in C++, in a quarter of Python's time.
_TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """Equal lists get the same object, so later caches compare by identity."""

    meta: ListMeta
    addresses: np.ndarray
    zeros: list[int]  # the indices of zero tensors, which have no memory


def all_addresses(snapshots: Sequence[Snapshot]) -> np.ndarray:
    """List after list."""
    return np.concatenate([found.addresses for found in snapshots])


# Each of these caches gives a list, to hold what was worked out for the key from tensors that must not be part of it.


@functools.lru_cache(maxsize=64)
def _recent_metas(count: int, has_strides: bool) -> list[tuple[Any, ListMeta]]:
    """Not by role: gradients and moments mostly look alike, and one guard for all stays in the processor's cache."""
    return []


@functools.lru_cache(maxsize=64)
def _equal_meta(*fields: object) -> list[ListMeta]:
    return []


@functools.lru_cache(maxsize=96)
def _verdict(meta: ListMeta, places: memory.Places, written: bool) -> list[Snapshot]:
    return []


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
    known = _equal_meta(meta.shapes, meta.strides, meta.dtypes, meta.devices, meta.negated)
    if not known:
        known.append(meta)
    return known[0]


def _meta(role: Role, tensors: tuple[Tensor, ...]) -> ListMeta:
    has_strides = role.elements_per_value is not None
    recent = _recent_metas(len(tensors), has_strides)
    for guards, meta in recent:
        if guards.check(*tensors):
            return meta
    meta = _read_meta(tensors, has_strides)
    if _TensorGuards is not None:
        guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        recent[:] = [(guards, meta), *recent[: _RECENT - 1]]
    return meta


def snapshot(role: Role, tensors: Sequence[Tensor]) -> Snapshot:
    try:
        places, meta = memory.Places.of(tensors), _meta(role, tuple(tensors))
    except (TypeError, RuntimeError):
        check_tensors(role.name, tensors)
        for index, tensor in enumerate(tensors):
            memory.check(f"{role.name}[{index}]", tensor)
        raise
    known = _verdict(meta, places, role.written)
    if not known:
        zeros = memory.check_list(role.name, tensors, places, meta.contiguous_bytes, role.written)
        known.append(Snapshot(meta, np.fromiter(places.addresses, np.int64, len(tensors)), zeros))
    return known[0]
