"""The multi-tensor engine: it takes an operator's lists to batches, and launches a list kernel over each batch."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops import abi, torch_internals
from fused_ops.abi import Role
from fused_ops.backends.base import Traffic
from fused_ops.backends.calls import Argument
from fused_ops.checks import dtype_name
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.configs import ListKernel, ListProblem
from fused_ops.multi_tensor.layout import Layout, Sublist
from fused_ops.multi_tensor.manifests import manifest_bytes, with_last_list
from fused_ops.multi_tensor.overlap import Located
from fused_ops.multi_tensor.snapshots import Lists, NamedOwners, Snapshot, checked_layout, snapshot
from fused_ops.multi_tensor.upload import upload, upload_of
from fused_ops.runtime import memory, shape_log
from fused_ops.runtime.addresses import is_dense
from fused_ops.runtime.launch import launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext, Plan
from fused_ops.runtime.scope import context_for, is_dry_run

Tags = Mapping[int, tuple[int, ...]]  # for each tag, a value for every entry of the lists
_MOST_MANIFESTS = 16  # for one snapshot


@dataclass(frozen=True, eq=False)
class Walk:
    """Holds a kernel that walks the manifest, with its arguments other than the walk's own.

    Its plans are found by its identity, so make each walk once and keep it.
    """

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


@dataclass(slots=True)
class Batch:
    """Holds a sublist whose addresses are known, so that it is ready to launch."""

    layout: Layout
    sublist: Sublist
    snapshot: Snapshot
    context: LaunchContext
    tensors: Sequence[Tensor]  # of all the lists
    new: Sequence[Tensor]  # those of them that the snapshot lacks
    staged_bytes: int

    @property
    def has_kernels(self) -> bool:
        return self.context.backend.has_kernels

    def plan(self, walk: Walk) -> PlannedWalk:
        # Not `self.context`, which a rejected config outdates.
        return _plan(self.layout.roles, self.sublist, walk, context_for(self.sublist.device), self.staged_bytes)

    def prepare(self, op: str, walk: Walk) -> None:
        """Plans the walk. Call it on every batch before any runs, so that an impossible config stops the whole call."""
        if shape_log.is_on():
            _note_call(op, self.sublist, walk, self.context)
        if self.context.backend.has_kernels:
            _plan(self.layout.roles, self.sublist, walk, self.context, self.staged_bytes)

    def manifest(self, tags: Tags, chunk: int = 1) -> Tensor:
        """Returns the manifest, on the device. A kernel that has its own tasks needs no `chunk`."""
        known, key = self.snapshot.manifests, (self.sublist, chunk, *tags.items())
        found = known.get(key)
        if found is None:
            content = manifest_bytes(
                self.layout.roles, self.sublist, chunk, tuple(tags.items()), self.snapshot.addresses
            )
            if len(known) >= _MOST_MANIFESTS:
                known.clear()
            found = known[key] = upload_of(content, torch.int64, self.sublist.device)
        if self.new:
            return upload(with_last_list(found.content, self.sublist, self.new), torch.int64, self.sublist.device)
        return found.tensor()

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
        sublist = self.sublist
        rows = zip(sublist.entries.tolist(), sublist.places.tolist(), sublist.positions.T.tolist(), strict=True)
        for entry, places, positions in rows:
            columns = zip(self.layout.roles, places, positions, strict=True)
            yield entry, {role.name: self.tensors[position] for role, place, position in columns if place >= 0}


def _stage(tensors: Sequence[Tensor], strays: Iterable[int], layout: Layout) -> list[Tensor]:
    """Returns the tensors with a copy in place of each stray. Where it can, a copy has its entry's first layout."""
    staged = list(tensors)
    for position in strays:
        entry = int(layout.entries[position])
        lead, tensor = tensors[entry], tensors[position]
        like_lead = tensor.shape == lead.shape and is_dense(lead.shape, lead.stride()) and entry not in layout.blockwise
        staged[position] = memory.plain_copy(tensor, lead.stride() if like_lead else None)
    return staged


class Batches:
    """Checks everything, and then gives a `with` block one batch for each device and set of dtypes.

    `also_read` names the other tensors that the kernel reads, which must have passed `memory.check`. With
    `last_is_new`, the last list has a result for each entry that was just allocated, and so overlaps nothing.

    The block runs without gradients. After it, staged copies are written back, and autograd learns that the written
    tensors changed.
    """

    def __init__(
        self,
        roles: tuple[Role, ...],
        lists: Lists,
        owners: NamedOwners | None = None,
        also_read: Sequence[tuple[str, Tensor]] = (),
        last_is_new: bool = False,
    ) -> None:
        tensors: list[Tensor] = []
        for own in lists:
            tensors += own
        extras: tuple[Located, ...] = ()
        if also_read:
            extras = tuple([Located.of(*named) for named in also_read if not torch_internals.is_zero_tensor(named[1])])
        layout = checked_layout(roles, lists, tensors, owners or {})
        old = len(tensors) - len(lists[-1]) if last_is_new else len(tensors)
        found = snapshot(layout, tensors[:old] if last_is_new else tensors, extras)
        contexts, strays = {}, found.strays
        for device in layout.devices:
            contexts[device] = context_for(device)
            if private := contexts[device].executor.in_private_formats(tensors):
                strays = strays.union(private)

        staged, staged_bytes = tensors, 0
        if strays:
            staged = _stage(tensors, strays, layout)
            staged_bytes = sum(staged[position].nbytes for position in strays)
            remaining = iter(staged)
            staged_lists = [list(itertools.islice(remaining, len(own))) for own in lists]
            layout = checked_layout(roles, staged_lists, staged, owners or {})
            found = snapshot(layout, staged[:old], extras)

        self._layout, self._lists, self._tensors = layout, lists, tensors
        self._staged, self._strays = staged, strays
        self._batches = []
        for sublist in layout.sublists:
            context = contexts[sublist.device]
            self._batches.append(Batch(layout, sublist, found, context, staged, staged[old:], staged_bytes))
            staged_bytes = 0  # the first batch reports them all

    def __enter__(self) -> list[Batch]:
        self._had_gradients = torch_internals.swap_grad_mode(False)
        return self._batches

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self._strays and not is_dry_run():
                for position in sorted(self._strays):
                    if self._layout.written[position]:
                        self._tensors[position].copy_(self._staged[position])
        finally:
            torch_internals.swap_grad_mode(self._had_gradients)
            if kind is None or issubclass(kind, KeyboardInterrupt):  # some may have changed before it came
                for column in self._layout.written_columns:
                    torch.autograd.graph.increment_version(self._lists[column])
