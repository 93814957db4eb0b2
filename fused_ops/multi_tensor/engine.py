"""The multi-tensor engine: from an operator's lists to batches that are safe to launch on."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.abi.roles import Role
from fused_ops.multi_tensor.batch import Batch
from fused_ops.multi_tensor.layout import Layout, Owners, Stray, layout_of
from fused_ops.multi_tensor.overlap import Located, Region, SortedSpans, refuse_overlap
from fused_ops.multi_tensor.snapshots import Snapshot, all_addresses, snapshot
from fused_ops.runtime import memory, scope
from fused_ops.runtime.addresses import is_dense

Lists = Sequence[Sequence[Tensor]]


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

    Gradients move on every step, but what is written stays sorted.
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
def _checked_layout(
    roles: tuple[Role, ...], snapshots: tuple[Snapshot, ...], owners: Owners, extras: tuple[Located, ...]
) -> Layout:
    layout = layout_of(roles, tuple([found.meta for found in snapshots]), owners)
    has_memory = any(sublist.device.type != "meta" for sublist in layout.sublists)
    if has_memory and not _is_plainly_apart(roles, snapshots, layout, extras):
        _check_overlap(roles, snapshots, layout, extras)
    return layout


def _stage(lists: Lists, strays: Sequence[Stray], layout: Layout) -> list[list[Tensor]]:
    """Returns the lists with a copy in place of each stray, laid out as its entry's first tensor is, where that will
    do.
    """
    staged = [list(tensors) for tensors in lists]
    for stray in strays:
        lead, tensor = lists[0][stray.entry], lists[stray.column][stray.position]
        like_lead = tensor.shape == lead.shape and is_dense(lead.shape, lead.stride())
        like_lead = like_lead and stray.entry not in layout.blockwise
        staged[stray.column][stray.position] = memory.plain_copy(tensor, lead.stride() if like_lead else None)
    return staged


def _strays(lists: Lists, snapshots: Sequence[Snapshot], owners: Owners, layout: Layout) -> list[Stray]:
    executors = {scope.context_for(sublist.device).executor for sublist in layout.sublists}
    strays = set(layout.strays)
    for column, (tensors, found, owned) in enumerate(zip(lists, snapshots, owners, strict=True)):
        private = [index for executor in executors for index in executor.in_private_formats(tensors)]
        for index in (*found.meta.negated, *found.zeros, *private):
            strays.add(Stray(column, index, index if owned is None else owned[index]))
    return sorted(strays)


def _mark_written(roles: Sequence[Role], lists: Lists) -> None:
    for role, tensors in zip(roles, lists, strict=True):
        if role.written:
            torch.autograd.graph.increment_version(tensors)


@contextlib.contextmanager
def batches(
    roles: tuple[Role, ...],
    lists: Lists,
    owners: Mapping[str, Sequence[int]] | None = None,
    also_read: Sequence[tuple[str, Tensor]] = (),
) -> Iterator[list[Batch]]:
    """Checks everything, then yields one batch for each device and set of dtypes.

    `owners` gives, for each optional list, the entries that its tensors belong to. `also_read` have passed
    `memory.check`. Afterwards, staged copies are written back, and autograd learns that the written tensors changed.
    """
    owned = tuple([tuple((owners or {}).get(role.name, ())) if role.optional else None for role in roles])
    extras = tuple(
        [Located.of(name, tensor) for name, tensor in also_read if not torch_internals.is_zero_tensor(tensor)]
    )
    snapshots = tuple([snapshot(role, tensors) for role, tensors in zip(roles, lists, strict=True)])
    layout = _checked_layout(roles, snapshots, owned, extras)
    strays = _strays(lists, snapshots, owned, layout)
    staged, staged_bytes = lists, 0
    if strays:
        staged = _stage(lists, strays, layout)
        staged_bytes = sum(staged[stray.column][stray.position].nbytes for stray in strays)
        snapshots = tuple([snapshot(role, tensors) for role, tensors in zip(roles, staged, strict=True)])
        layout = _checked_layout(roles, snapshots, owned, extras)

    found = [
        Batch(
            roles=roles,
            sublist=sublist,
            snapshots=snapshots,
            context=scope.context_for(sublist.device),
            lists=staged,
            staged_bytes=staged_bytes if number == 0 else 0,
        )
        for number, sublist in enumerate(layout.sublists)
    ]
    try:
        with torch.no_grad():
            yield found
            for stray in strays:
                if roles[stray.column].written and not scope.is_dry_run():
                    lists[stray.column][stray.position].copy_(staged[stray.column][stray.position])
    except KeyboardInterrupt:  # some may have changed
        _mark_written(roles, lists)
        raise
    _mark_written(roles, lists)
