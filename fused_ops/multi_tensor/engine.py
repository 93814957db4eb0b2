"""The multi-tensor engine: it takes an operator's lists to batches, and launches a list kernel over each batch."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fused_ops import abi, torch_internals
from fused_ops.abi import Role
from fused_ops.backends.base import Backend, Traffic
from fused_ops.backends.calls import Argument
from fused_ops.checks import dtype_name
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.configs import ListKernel, ListProblem
from fused_ops.multi_tensor.layout import Layout, Owners, Stray, Sublist
from fused_ops.multi_tensor.overlap import Located
from fused_ops.multi_tensor.snapshots import Snapshot, all_addresses, checked_layout, snapshot
from fused_ops.multi_tensor.upload import upload
from fused_ops.runtime import memory, shape_log
from fused_ops.runtime.addresses import is_dense
from fused_ops.runtime.launch import launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext, Plan
from fused_ops.runtime.scope import context_for, is_dry_run

Lists = Sequence[Sequence[Tensor]]
Tags = Mapping[int, tuple[int, ...]]  # for each tag, a value for every entry of the lists


class Walk(NamedTuple):
    """Holds a kernel that walks the manifest, with its arguments other than the walk's own."""

    kernel: ListKernel
    dtype_parameters: tuple[str | None, ...]  # for each list, the one that takes its dtype, if any does
    arguments: tuple[tuple[str, Argument], ...] = ()
    switches: tuple[str, ...] = ()  # the options that are on, as tuned tables and shapes files name them


class PlannedWalk(NamedTuple):
    plan: Plan
    chunk: int
    chunks: int


def _operands(sublist: Sublist) -> dict[str, str]:
    return {name: dtype_name(dtype) for name, dtype in sublist.dtypes_by_name.items()}


@functools.lru_cache(maxsize=256)
def _note_call(op: str, sublist: Sublist, walk: Walk, _: LaunchContext) -> None:
    if elements := int(sublist.numels.sum()):
        shape = [len(sublist.entries), elements]
        shape_log.note({"op": op, "shape": shape, "operands": _operands(sublist), "options": list(walk.switches)})


def _problem(roles: Sequence[Role], sublist: Sublist, walk: Walk) -> ListProblem:
    streams = [
        (role, dtype) for role, dtype in zip(roles, sublist.dtypes, strict=True) if dtype and role.is_elementwise
    ]
    return ListProblem(
        variant=" ".join([*map("=".join, _operands(sublist).items()), *walk.switches]),
        per_element=Traffic(
            read=sum(dtype.itemsize for role, dtype in streams if role.read),
            written=sum(dtype.itemsize for role, dtype in streams if role.written),
        ),
        entries=len(sublist.entries),
        total_elements=max(1, int(sublist.numels.sum())),
        lists=len(streams),
        narrow_lists=sum(dtype.itemsize == 2 for _, dtype in streams),
        has_unread_output=any(not role.read for role, _ in streams),
    )


@functools.lru_cache(maxsize=256)
def _plan(
    roles: tuple[Role, ...], sublist: Sublist, walk: Walk, context: LaunchContext, staged_bytes: int
) -> PlannedWalk:
    configured = look_up(walk.kernel, _problem(roles, sublist, walk), context)
    config, entries = configured.config, len(sublist.entries)
    for role, dtype in zip(roles, sublist.dtypes, strict=True):
        if dtype and config.block % (role.elements_per_value or 1):  # or two programs would share a value
            raise ArgumentError(
                f"{walk.kernel.name}: block is {config.block}; expected a multiple of {role.elements_per_value}"
            )
    chunks = int((-(-sublist.numels // config.chunk)).sum())
    arguments: dict[str, Argument] = {
        "entries": entries,
        "search_steps": math.ceil(math.log2(entries)),
        "chunks": chunks,
        "LISTS": len(roles),
        "CHUNK": config.chunk,
        "BLOCK": config.block,
        "PATHS": context.backend.list_paths,
        "EVICT": "evict_first" if config.evict_first else "",
    }
    arguments.update(walk.arguments)
    arguments |= {name: dtype for name, dtype in zip(walk.dtype_parameters, sublist.dtypes, strict=True) if name}
    workspace = 8 * entries * (1 + abi.ADDRESSES + len(roles)) + staged_bytes
    return PlannedWalk(configured.plan(arguments, chunks, workspace), config.chunk, chunks)


@dataclass(frozen=True, eq=False)
class _BlankManifest:
    """Holds all of a manifest that stays when its tensors move."""

    first_chunks: bytes
    rows: np.ndarray
    elementwise: list[int]  # the lists whose alignment matters


@functools.lru_cache(maxsize=64)
def _blank_manifest(
    roles: tuple[Role, ...], sublist: Sublist, chunk: int, tags: tuple[tuple[int, tuple[int, ...]], ...]
) -> _BlankManifest:
    chunks = -(-sublist.numels // chunk)
    rows = np.zeros((len(chunks), abi.ADDRESSES + len(roles)), np.int64)
    rows[:, abi.NUMEL] = sublist.numels
    rows[:, abi.PRESENT] = (sublist.places >= 0) @ (1 << np.arange(len(roles)))
    for tag, values in tags:
        rows[:, abi.TAGS + tag] = np.array(values, np.int64)[sublist.entries]
    return _BlankManifest(
        first_chunks=(np.cumsum(chunks) - chunks).tobytes(),
        rows=rows,
        elementwise=[column for column, role in enumerate(roles) if role.is_elementwise],
    )


@functools.lru_cache(maxsize=64)
def _manifest_bytes(blank: _BlankManifest, sublist: Sublist, snapshots: tuple[Snapshot, ...]) -> bytes:
    rows, pointers = blank.rows.copy(), all_addresses(snapshots).take(sublist.positions)
    rows[:, abi.ALIGNED] = np.bitwise_or.reduce(pointers[blank.elementwise]) % 16 == 0
    rows[:, abi.ADDRESSES :] = pointers.T
    return b"".join([blank.first_chunks, rows.data])


@dataclass(slots=True, kw_only=True)
class Batch:
    """Holds a sublist whose addresses are known, so that it is ready to launch."""

    roles: tuple[Role, ...]
    sublist: Sublist
    snapshots: tuple[Snapshot, ...]
    context: LaunchContext
    lists: Sequence[Sequence[Tensor]]
    staged_bytes: int

    @property
    def has_kernels(self) -> bool:
        return self.context.backend.has_kernels

    def plan(self, walk: Walk) -> PlannedWalk:
        # Not `self.context`, which a rejected config outdates.
        return _plan(self.roles, self.sublist, walk, context_for(self.sublist.device), self.staged_bytes)

    def prepare(self, op: str, walk: Walk) -> None:
        """Plans the walk. Call it on every batch before any runs, so that an impossible config stops the whole call."""
        if shape_log.is_on():
            _note_call(op, self.sublist, walk, self.context)
        if self.has_kernels:
            _plan(self.roles, self.sublist, walk, self.context, self.staged_bytes)

    def manifest(self, tags: Tags, chunk: int = 1) -> Tensor:
        """Returns the manifest, on the device. A kernel that has its own tasks needs no `chunk`."""
        blank = _blank_manifest(self.roles, self.sublist, chunk, tuple(tags.items()))
        return upload(_manifest_bytes(blank, self.sublist, self.snapshots), torch.int64, self.context.device)

    @replanning
    def run(self, walk: Walk, tags: Tags, *pointers: Tensor | None) -> Tensor:
        """Launches the kernel, and returns the manifest that it walked."""
        planned = self.plan(walk)
        uploaded = self.manifest(tags, planned.chunk)
        if planned.chunks:
            launch(planned.plan, uploaded, *pointers)
        return uploaded

    def entries(self) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Gives the torch backend each entry's number, and its tensors by the names of their lists."""
        for entry, places in zip(self.sublist.entries.tolist(), self.sublist.places.tolist(), strict=True):
            columns = zip(self.roles, self.lists, places, strict=True)
            yield entry, {role.name: tensors[place] for role, tensors, place in columns if place >= 0}


def _stage(lists: Lists, strays: Sequence[Stray], layout: Layout) -> list[list[Tensor]]:
    """Returns the lists with a copy in place of each stray. Where it can, a copy has its entry's first layout."""
    staged = [list(tensors) for tensors in lists]
    for stray in strays:
        lead, tensor = lists[0][stray.entry], lists[stray.column][stray.position]
        like_lead = tensor.shape == lead.shape and is_dense(lead.shape, lead.stride())
        like_lead = like_lead and stray.entry not in layout.blockwise
        staged[stray.column][stray.position] = memory.plain_copy(tensor, lead.stride() if like_lead else None)
    return staged


def _strays(
    lists: Lists, snapshots: Sequence[Snapshot], owners: Owners, layout: Layout, executors: Collection[Backend]
) -> list[Stray]:
    """Returns the tensors that a kernel cannot use where they are."""
    strays = set(layout.strays)
    for column, (tensors, found, owned) in enumerate(zip(lists, snapshots, owners, strict=True)):
        if not tensors:
            continue
        private = [index for executor in executors for index in executor.in_private_formats(tensors)]
        for index in (*found.meta.negated, *found.zeros, *private):
            strays.add(Stray(column, index, index if owned is None else owned[index]))
    return sorted(strays)


def _mark_written(roles: Sequence[Role], lists: Lists) -> None:
    for role, tensors in zip(roles, lists, strict=True):
        if role.written and tensors:
            torch.autograd.graph.increment_version(tensors)


@contextlib.contextmanager
def batches(
    roles: tuple[Role, ...],
    lists: Lists,
    owners: Mapping[str, Sequence[int]] | None = None,
    also_read: Sequence[tuple[str, Tensor]] = (),
) -> Iterator[list[Batch]]:
    """Checks everything, then yields one batch for each device and set of dtypes.

    `owners` gives, for each optional list, the entries that its tensors belong to. `also_read` names the other tensors
    that the kernel reads, which must have passed `memory.check`. Afterwards, staged copies are written back, and
    autograd learns that the written tensors changed.
    """
    owned = tuple([tuple((owners or {}).get(role.name, ())) if role.optional else None for role in roles])
    extras = tuple(
        [Located.of(name, tensor) for name, tensor in also_read if not torch_internals.is_zero_tensor(tensor)]
    )
    snapshots = tuple([snapshot(role, tensors) for role, tensors in zip(roles, lists, strict=True)])
    layout = checked_layout(roles, snapshots, owned, extras)
    contexts = {sublist.device: context_for(sublist.device) for sublist in layout.sublists}
    strays = _strays(lists, snapshots, owned, layout, {context.executor for context in contexts.values()})
    staged, staged_bytes = lists, 0
    if strays:
        staged = _stage(lists, strays, layout)
        staged_bytes = sum(staged[stray.column][stray.position].nbytes for stray in strays)
        snapshots = tuple([snapshot(role, tensors) for role, tensors in zip(roles, staged, strict=True)])
        layout = checked_layout(roles, snapshots, owned, extras)

    found = [
        Batch(
            roles=roles,
            sublist=sublist,
            snapshots=snapshots,
            context=contexts[sublist.device],
            lists=staged,
            staged_bytes=staged_bytes if number == 0 else 0,
        )
        for number, sublist in enumerate(layout.sublists)
    ]
    try:
        with torch.no_grad():
            yield found
            for stray in strays:
                if roles[stray.column].written and not is_dry_run():
                    lists[stray.column][stray.position].copy_(staged[stray.column][stray.position])
    except KeyboardInterrupt:  # some may have changed
        _mark_written(roles, lists)
        raise
    _mark_written(roles, lists)
