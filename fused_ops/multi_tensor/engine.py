"""The multi-tensor engine: from an operator's lists to batches that are safe to launch on."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.batch import Batch
from fused_ops.multi_tensor.layout import Layout, Owners, Role, layout_of
from fused_ops.multi_tensor.overlap import Region, is_dense, overlapping_pairs
from fused_ops.multi_tensor.snapshots import Snapshot, snapshot
from fused_ops.runtime import memory, scope

Lists = Sequence[Sequence[Tensor]]
_Extras = tuple[tuple[str, torch.device, Region], ...]


def _check_overlap(roles: Sequence[Role], snapshots: Sequence[Snapshot], layout: Layout, extras: _Extras) -> None:
    firsts = np.cumsum([0, *(len(found.addresses) for found in snapshots)])

    def identify(position: int) -> tuple[str, torch.device, Region]:
        if position >= firsts[-1]:
            return extras[position - firsts[-1]]
        column = int(np.searchsorted(firsts, position, side="right")) - 1
        index, meta = position - firsts[column], snapshots[column].meta
        region = Region(int(starts[position]), meta.shapes[index], meta.strides_of(index), meta.dtypes[index].itemsize)
        return f"{roles[column].name}[{index}]", meta.devices[index], region

    regions = [region for _, _, region in extras]
    starts = np.concatenate([*(found.addresses for found in snapshots), np.array([r.address for r in regions], int)])
    sizes = np.append(layout.span_bytes, np.array([r.span_bytes() for r in regions], int))
    for first, found in zip(firsts, snapshots, strict=False):
        sizes[[first + index for index in found.zeros]] = 0
    written = np.append(layout.written, np.zeros(len(extras), bool))
    entries = np.append(layout.entries, np.full(len(extras), -1))
    for a, b in overlapping_pairs(starts, sizes, written, lambda position: identify(position)[2]):
        (a_name, a_device, a_region), (b_name, b_device, b_region) = identify(a), identify(b)
        # An element that is read and then replaced by its own result is safe.
        in_place = entries[a] == entries[b] and written[a] != written[b] and a_region.same_elements(b_region)
        if a_device == b_device and not in_place:
            target = a_name if written[a] else b_name
            raise ArgumentError(f"{a_name} and {b_name} share memory, and {target} is written; expected no overlap")


@functools.lru_cache(maxsize=32)
def _bind(
    roles: tuple[Role, ...], snapshots: tuple[Snapshot, ...], owners: Owners, extras: _Extras
) -> tuple[Layout, list[bytes]]:
    """The layout, and each bucket's addresses."""
    layout = layout_of(roles, tuple(found.meta for found in snapshots), owners)
    if any(bucket.device.type != "meta" for bucket in layout.buckets):
        _check_overlap(roles, snapshots, layout, extras)
    tables = []
    for bucket in layout.buckets:
        # An absent tensor is never accessed, but gets a valid address all the same.
        addresses = np.repeat(snapshots[0].addresses[bucket.entries, None], len(roles), axis=1)
        for column, found in enumerate(snapshots):
            present = bucket.places[:, column] >= 0
            addresses[present, column] = found.addresses[bucket.places[present, column]]
        tables.append(addresses.tobytes())
    return layout, tables


def _stage(lists: Lists, strays: Sequence[tuple[int, int, int]]) -> list[list[Tensor]]:
    """The lists with a copy in place of each stray, laid out as its entry's first tensor is if that is dense."""
    staged = [list(tensors) for tensors in lists]
    for column, index, entry in strays:
        lead, stray = lists[0][entry], lists[column][index]
        like_lead = stray.shape == lead.shape and is_dense(lead.shape, lead.stride())
        staged[column][index] = memory.plain_copy(stray, lead.stride() if like_lead else None)
    return staged


def _strays(lists: Lists, snapshots: Sequence[Snapshot], owners: Owners, layout: Layout) -> list[tuple[int, int, int]]:
    """(list, index, entry) of each tensor that a kernel cannot use as it is."""
    runners = {scope.site_for(bucket.device).runner for bucket in layout.buckets}
    strays = set(layout.strays)
    for column, (tensors, found, owned) in enumerate(zip(lists, snapshots, owners, strict=True)):
        private = [index for runner in runners for index in runner.in_private_formats(tensors)]
        for index in (*found.meta.negated, *found.zeros, *private):
            strays.add((column, index, index if owned is None else owned[index]))
    return sorted(strays)


def _mark_written(roles: Sequence[Role], lists: Lists) -> None:
    for role, tensors in zip(roles, lists, strict=True):
        if role.written:
            torch.autograd.graph.increment_version(tensors)


@contextlib.contextmanager
def batches(
    roles: tuple[Role, ...], lists: Lists, owners: Owners | None = None, also_read: Sequence[tuple[str, Tensor]] = ()
) -> Iterator[list[Batch]]:
    """Check everything, then yield one batch for each device and set of dtypes.

    `also_read` have passed `memory.check`. Afterwards, staged copies are written back, and autograd learns that the
    written tensors have changed.
    """
    owners = owners or (None,) * len(roles)
    extras = tuple([(name, t.device, Region.of(t)) for name, t in also_read if not t._is_zerotensor()])
    snapshots = tuple([snapshot(role, tensors) for role, tensors in zip(roles, lists, strict=True)])
    layout, addresses = _bind(roles, snapshots, owners, extras)
    strays = _strays(lists, snapshots, owners, layout)
    staged, staged_bytes = lists, 0
    if strays:
        staged = _stage(lists, strays)
        staged_bytes = sum(staged[column][index].nbytes for column, index, _ in strays)
        snapshots = tuple([snapshot(role, tensors) for role, tensors in zip(roles, staged, strict=True)])
        layout, addresses = _bind(roles, snapshots, owners, extras)

    try:
        with torch.no_grad():
            yield [
                Batch(roles, bucket, table, scope.site_for(bucket.device), staged, 0 if position else staged_bytes)
                for position, (bucket, table) in enumerate(zip(layout.buckets, addresses, strict=True))
            ]
            for column, index, _ in strays:
                if roles[column].written and not scope.is_dry_run():
                    lists[column][index].copy_(staged[column][index])
    except KeyboardInterrupt:  # some may have changed
        _mark_written(roles, lists)
        raise
    _mark_written(roles, lists)
