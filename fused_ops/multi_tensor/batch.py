"""A sublist at known addresses: its manifest, and the launch of a list kernel over it."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fused_ops.abi import manifest
from fused_ops.abi.roles import Role
from fused_ops.backends.base import Traffic
from fused_ops.backends.calls import Argument
from fused_ops.checks import dtype_name
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.layout import Sublist
from fused_ops.multi_tensor.snapshots import Snapshot, all_addresses
from fused_ops.multi_tensor.specs import ListKernel, ListProblem
from fused_ops.multi_tensor.upload import upload
from fused_ops.runtime import shape_log
from fused_ops.runtime.launch import launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext, Plan
from fused_ops.runtime.scope import context_for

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


def _operands(roles: Sequence[Role], sublist: Sublist) -> dict[str, str]:
    return {role.name: dtype_name(dtype) for role, dtype in zip(roles, sublist.dtypes, strict=True) if dtype}


@functools.lru_cache(maxsize=256)
def _note_call(op: str, roles: tuple[Role, ...], sublist: Sublist, walk: Walk, _: LaunchContext) -> None:
    if elements := int(sublist.numels.sum()):
        shape = [len(sublist.entries), elements]
        shape_log.note(
            {"op": op, "shape": shape, "operands": _operands(roles, sublist), "options": list(walk.switches)}
        )


def _problem(roles: Sequence[Role], sublist: Sublist, walk: Walk) -> ListProblem:
    streams = [
        (role, dtype) for role, dtype in zip(roles, sublist.dtypes, strict=True) if dtype and role.is_elementwise
    ]
    return ListProblem(
        variant=" ".join([*map("=".join, _operands(roles, sublist).items()), *walk.switches]),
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
    workspace = 8 * entries * (1 + manifest.ADDRESSES + len(roles)) + staged_bytes
    return PlannedWalk(configured.plan(arguments, chunks, workspace), config.chunk, chunks)


@dataclass(frozen=True, eq=False)
class _BlankManifest:
    """Holds all of a manifest that stays when its tensors move, as gradients do on every step."""

    first_chunks: bytes
    rows: np.ndarray
    elementwise: list[int]  # the lists whose alignment matters


@functools.lru_cache(maxsize=64)
def _blank_manifest(
    roles: tuple[Role, ...], sublist: Sublist, chunk: int, tags: tuple[tuple[int, tuple[int, ...]], ...]
) -> _BlankManifest:
    chunks = -(-sublist.numels // chunk)
    rows = np.zeros((len(chunks), manifest.ADDRESSES + len(roles)), np.int64)
    rows[:, manifest.NUMEL] = sublist.numels
    rows[:, manifest.PRESENT] = (sublist.places >= 0) @ (1 << np.arange(len(roles)))
    for tag, values in tags:
        rows[:, manifest.TAGS + tag] = np.array(values, np.int64)[sublist.entries]
    return _BlankManifest(
        first_chunks=(np.cumsum(chunks) - chunks).tobytes(),
        rows=rows,
        elementwise=[column for column, role in enumerate(roles) if role.is_elementwise],
    )


@functools.lru_cache(maxsize=64)
def _manifest_bytes(blank: _BlankManifest, sublist: Sublist, snapshots: tuple[Snapshot, ...]) -> bytes:
    rows, pointers = blank.rows.copy(), all_addresses(snapshots).take(sublist.positions)
    rows[:, manifest.ALIGNED] = np.bitwise_or.reduce(pointers[blank.elementwise]) % 16 == 0
    rows[:, manifest.ADDRESSES :] = pointers.T
    return b"".join([blank.first_chunks, rows.data])


@dataclass(frozen=True, kw_only=True)
class Batch:
    roles: tuple[Role, ...]
    sublist: Sublist
    snapshots: tuple[Snapshot, ...]
    context: LaunchContext
    lists: Sequence[Sequence[Tensor]]
    staged_bytes: int

    @property
    def has_kernels(self) -> bool:
        return self.context.backend.has_kernels

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """Returns the dtypes of the lists in which the entries have tensors."""
        return {role.name: dtype for role, dtype in zip(self.roles, self.sublist.dtypes, strict=True) if dtype}

    def plan(self, walk: Walk) -> PlannedWalk:
        # Not `self.context`, which a rejected config outdates.
        return _plan(self.roles, self.sublist, walk, context_for(self.sublist.device), self.staged_bytes)

    def prepare(self, op: str, walk: Walk) -> None:
        """Call this on every batch before running any, so that an impossible config stops the call whole."""
        if shape_log.is_on():
            _note_call(op, self.roles, self.sublist, walk, self.context)
        if self.has_kernels:
            self.plan(walk)

    def manifest(self, tags: Tags, chunk: int = 1) -> Tensor:
        """Returns it on the device. A kernel that has its own tasks needs no `chunk`."""
        blank = _blank_manifest(self.roles, self.sublist, chunk, tuple(tags.items()))
        return upload(_manifest_bytes(blank, self.sublist, self.snapshots), torch.int64, self.context.device)

    @replanning
    def run(self, walk: Walk, tags: Tags, *pointers: Tensor | None) -> Tensor:
        """Returns the manifest that the kernel walked."""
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
