"""Reads and checks the memory of an operator's lists on every call, and recognises lists that have not changed.

This is the host cost of a repeated call, hence the maps, which loop in C. Nothing here keeps a tensor alive.
"""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.abi import Role
from fused_ops.checks import check_tensors
from fused_ops.multi_tensor.layout import Layout, ListMeta, Owners, layout_of
from fused_ops.multi_tensor.overlap import Located, Region, SortedSpans, refuse_overlap
from fused_ops.runtime import memory
from fused_ops.runtime.addresses import address_of

_Value = TypeVar("_Value")
_shape_of = operator.attrgetter("shape")
_dtype_of = operator.attrgetter("dtype")
_device_of = operator.attrgetter("device")
_RECENT = 16  # lists of one length


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """Describes a list and its memory. Equal lists get the same object, so later caches compare by identity."""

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


# By a list's length, and not by its role: an operator's lists mostly look alike, and one check for all stays in the
# processor's cache. A check takes a quarter of the time that Python would.
_CHECKS: _Recent[collections.deque[tuple[Callable[..., bool], ListMeta]]] = _Recent(128)
_METAS: _Recent[ListMeta] = _Recent(128)
_SNAPSHOTS: _Recent[Snapshot] = _Recent(192)
_EMPTY = Snapshot(ListMeta(shapes=(), strides=None, dtypes=(), devices=()), np.empty(0, np.int64), zeros=[])


def meta_of(
    tensors: Sequence[Tensor], strides: tuple[Sequence[int], ...] | None = None, negated: tuple[int, ...] = ()
) -> ListMeta:
    """Reads the shapes, dtypes and devices of a list. It works on fake tensors too."""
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
    """Describes the list, and refuses a tensor whose memory a kernel could not safely use."""
    if not tensors:  # as most optional lists are
        return _EMPTY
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


def _check_overlap(
    roles: Sequence[Role], snapshots: Sequence[Snapshot], layout: Layout, extras: Sequence[Located]
) -> None:
    """Positions count through the lists, and then through the extras, which are only read."""
    firsts = np.cumsum([0, *(len(found.addresses) for found in snapshots)])

    def locate(position: int) -> Located:
        if position >= firsts[-1]:
            return extras[position - firsts[-1]]
        column = int(np.searchsorted(firsts, position, side="right")) - 1
        index, meta = position - firsts[column], snapshots[column].meta
        region = Region(int(starts[position]), meta.shapes[index], meta.strides_of(index), meta.dtypes[index].itemsize)
        return Located(f"{roles[column].name}[{index}]", meta.devices[index], region)

    regions = [extra.region for extra in extras]
    starts = np.concatenate(
        [*(found.addresses for found in snapshots), np.array([r.address for r in regions], np.int64)]
    )
    sizes = np.append(layout.span_bytes, np.array([r.span_bytes() for r in regions], np.int64))
    for first, found in zip(firsts, snapshots, strict=False):
        sizes[[first + index for index in found.zeros]] = 0
    written = np.append(layout.written, np.zeros(len(extras), bool))
    refuse_overlap(starts, sizes, written, np.append(layout.entries, np.full(len(extras), -1)), locate)


@functools.lru_cache(maxsize=32)
def _written_spans(layout: Layout, written: tuple[Snapshot, ...]) -> SortedSpans:
    return SortedSpans(all_addresses(written), layout.span_bytes[layout.written])


def _is_plainly_apart(
    roles: Sequence[Role], snapshots: Sequence[Snapshot], layout: Layout, extras: Sequence[Located]
) -> bool:
    """Returns whether no written span crosses any other.

    Only the written spans are sorted, and kept, since those that are only read often move from call to call.
    """
    written = tuple([found for role, found in zip(roles, snapshots, strict=True) if role.written])
    if not written:
        return True
    spans, only_read = _written_spans(layout, written), ~layout.written
    starts, sizes = all_addresses(snapshots)[only_read], layout.span_bytes[only_read]
    if extras:
        starts = np.append(starts, np.array([extra.region.address for extra in extras], np.int64))
        sizes = np.append(sizes, np.array([extra.region.span_bytes() for extra in extras], np.int64))
    return spans.are_apart and spans.avoid(starts, sizes)


@functools.lru_cache(maxsize=32)
def checked_layout(
    roles: tuple[Role, ...], snapshots: tuple[Snapshot, ...], owners: Owners, extras: tuple[Located, ...]
) -> Layout:
    """Returns the layout of the lists, and refuses a written tensor that overlaps another."""
    layout = layout_of(roles, tuple([found.meta for found in snapshots]), owners)
    has_memory = any(sublist.device.type != "meta" for sublist in layout.sublists)
    if has_memory and not _is_plainly_apart(roles, snapshots, layout, extras):
        _check_overlap(roles, snapshots, layout, extras)
    return layout
