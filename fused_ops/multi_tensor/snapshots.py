"""Reads and checks the memory of an operator's lists on every call, and recognises lists that have not changed.

This is the host cost of a repeated call, so all the lists are read together, end to end, by loops in C. A position
counts through them. Nothing here keeps a tensor alive.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.abi import Role
from fused_ops.checks import check_tensors
from fused_ops.multi_tensor.layout import Layout, ListMeta, layout_of
from fused_ops.multi_tensor.overlap import Located, Region, SortedSpans, refuse_overlap
from fused_ops.multi_tensor.upload import Upload
from fused_ops.runtime import memory
from fused_ops.runtime.recognition import Recent, Recogniser

Lists = Sequence[Sequence[Tensor]]
NamedOwners = Mapping[str, Sequence[int]]  # for each optional list, the entries that its tensors belong to

_shape_of = operator.attrgetter("shape")
_dtype_of = operator.attrgetter("dtype")
_device_of = operator.attrgetter("device")


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """Describes checked lists and their memory. Lists that keep coming in the same places get the same object."""

    layout: Layout
    addresses: np.ndarray
    strays: frozenset[int]  # the layout's, and the positions of zero tensors, which have no memory
    manifests: dict[Hashable, Upload] = dataclasses.field(default_factory=dict)  # that its batches have made


_LAYOUTS: Recogniser[Layout] = Recogniser()
_SNAPSHOTS: Recent[Snapshot] = Recent()
_SEEN: Recent[bool] = Recent()  # by the hashes of those keys
_shared_meta = functools.lru_cache(maxsize=128)(ListMeta)


def meta_of(
    tensors: Sequence[Tensor], strides: tuple[Sequence[int], ...] | None = None, negated: tuple[int, ...] = ()
) -> ListMeta:
    """Reads the shapes, dtypes and devices of a list. It works on fake tensors too."""
    shapes, dtypes, devices = (tuple(map(read, tensors)) for read in (_shape_of, _dtype_of, _device_of))
    return ListMeta(shapes, strides, dtypes, devices, negated)


def _read_meta(role: Role, tensors: Sequence[Tensor]) -> ListMeta:
    check_tensors(role.name, tensors)
    contiguous = role.elements_per_value is None or all(map(Tensor.is_contiguous, tensors))
    strides = None if contiguous else tuple(map(Tensor.stride, tensors))
    meta = meta_of(tensors, strides, tuple(itertools.compress(itertools.count(), map(Tensor.is_neg, tensors))))
    return _shared_meta(meta.shapes, meta.strides, meta.dtypes, meta.devices, meta.negated)


def checked_layout(roles: tuple[Role, ...], lists: Lists, tensors: Sequence[Tensor], owners: NamedOwners) -> Layout:
    """Checks the lists' metadata, and returns their layout. `tensors` are those of all the lists."""
    key = roles, *map(len, lists), *owners, *map(tuple, owners.values())
    if known := _LAYOUTS.find(key, tensors):
        return known
    metas = tuple(_read_meta(role, own) for role, own in zip(roles, lists, strict=True))
    owned = tuple(tuple(owners.get(role.name, ())) if role.optional else None for role in roles)
    return _LAYOUTS.remember(key, tensors, layout_of(roles, metas, owned))


def _check_memory(layout: Layout, tensors: Sequence[Tensor], positions: Sequence[int]) -> None:
    for position in positions:
        memory.check(layout.name_at(position), tensors[position], written=layout.written[position])


def _check_overlap(layout: Layout, addresses: np.ndarray, unplaced: list[int], extras: Sequence[Located]) -> None:
    """Positions count through the lists, and then through the extras, which are only read."""

    def locate(position: int) -> Located:
        if position >= len(addresses):
            return extras[position - len(addresses)]
        column, index = layout.place_of(position)
        meta = layout.metas[column]
        region = Region(int(starts[position]), meta.shapes[index], meta.strides_of(index), meta.dtypes[index].itemsize)
        return Located(layout.name_at(position), meta.devices[index], region)

    regions = [extra.region for extra in extras]
    starts = np.append(addresses, np.array([region.address for region in regions], np.int64))
    sizes = np.append(layout.span_bytes, np.array([region.span_bytes() for region in regions], np.int64))
    sizes[unplaced] = 0
    written = np.append(layout.written, np.zeros(len(extras), bool))
    refuse_overlap(starts, sizes, written, np.append(layout.entries, np.full(len(extras), -1)), locate)


@functools.lru_cache(maxsize=32)
def _written_spans(layout: Layout, addresses: bytes) -> SortedSpans:
    return SortedSpans(np.frombuffer(addresses, np.int64), layout.span_bytes[layout.written])


def _is_plainly_apart(layout: Layout, addresses: np.ndarray, extras: Sequence[Located]) -> bool:
    """Returns whether no written span crosses any other.

    Only the written spans are sorted, and kept, since those that are only read often move from call to call.
    """
    written, only_read = addresses[layout.written].tobytes(), ~layout.written
    spans, starts, sizes = _written_spans(layout, written), addresses[only_read], layout.span_bytes[only_read]
    if extras:
        starts = np.append(starts, np.array([extra.region.address for extra in extras], np.int64))
        sizes = np.append(sizes, np.array([extra.region.span_bytes() for extra in extras], np.int64))
    return spans.are_apart and spans.avoid(starts, sizes)


def snapshot(layout: Layout, tensors: Sequence[Tensor], extras: tuple[Located, ...]) -> Snapshot:
    """Refuses a tensor whose memory a kernel could not safely use, and a written one that overlaps another.

    The tensors may stop short of a last list that is new. Its addresses are then 0.
    """
    try:
        places = memory.places_of(tensors, layout.has_real_addresses)
    except RuntimeError:
        _check_memory(layout, tensors, range(len(tensors)))
        raise
    key = layout, places, extras
    if known := _SNAPSHOTS.get(key):
        return known
    count, new = len(tensors), range(len(tensors), len(layout.entries))
    addresses, doubtful = memory.screen(places, layout.itemsizes[:count], layout.span_bytes[:count])
    _check_memory(layout, tensors, doubtful)
    zeros = [position for position in doubtful if torch_internals.is_zero_tensor(tensors[position])]
    if new:
        addresses = np.concatenate([addresses, np.zeros(len(new), np.int64)])
    writes_old_memory = layout.written[:count].any()
    has_memory = any(device.type != "meta" for device in layout.devices)
    if writes_old_memory and has_memory and not _is_plainly_apart(layout, addresses, extras):
        _check_overlap(layout, addresses, [*zeros, *new], extras)
    found = Snapshot(layout, addresses, layout.strays.union(zeros))
    # Only places that recur are kept. To keep all would take memory, and so move the next call's new tensors again.
    if hash(key) in _SEEN:
        return _SNAPSHOTS.put(key, found, len(tensors))
    _SEEN.put(hash(key), True, tensors=0)
    return found
