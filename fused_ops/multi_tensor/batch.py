"""A bucket at known addresses: its manifest, and the launch of a list kernel over it."""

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
from fused_ops.multi_tensor.layout import Bucket
from fused_ops.multi_tensor.snapshots import Snapshot, all_addresses
from fused_ops.multi_tensor.specs import ListKernel, ListProblem
from fused_ops.multi_tensor.upload import upload
from fused_ops.runtime import shape_log
from fused_ops.runtime.launch import launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import Plan, Site
from fused_ops.runtime.scope import site_for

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


def _operands(roles: Sequence[Role], bucket: Bucket) -> dict[str, str]:
    return {role.name: dtype_name(dtype) for role, dtype in zip(roles, bucket.dtypes, strict=True) if dtype}


@functools.lru_cache(maxsize=256)
def _note_call(op: str, roles: tuple[Role, ...], bucket: Bucket, walk: Walk, _: Site) -> None:
    if elements := int(bucket.numels.sum()):
        shape = [len(bucket.entries), elements]
        shape_log.note({"op": op, "shape": shape, "operands": _operands(roles, bucket), "options": list(walk.switches)})


def _problem(roles: Sequence[Role], bucket: Bucket, walk: Walk) -> ListProblem:
    streams = [(role, dtype) for role, dtype in zip(roles, bucket.dtypes, strict=True) if dtype and role.is_elementwise]
    return ListProblem(
        variant=" ".join([*map("=".join, _operands(roles, bucket).items()), *walk.switches]),
        per_element=Traffic(
            read=sum(dtype.itemsize for role, dtype in streams if role.read),
            written=sum(dtype.itemsize for role, dtype in streams if role.written),
        ),
        entries=len(bucket.entries),
        total_elements=max(1, int(bucket.numels.sum())),
        lists=len(streams),
        narrow_lists=sum(dtype.itemsize == 2 for _, dtype in streams),
        has_unread_output=any(not role.read for role, _ in streams),
    )


@functools.lru_cache(maxsize=256)
def _plan(roles: tuple[Role, ...], bucket: Bucket, walk: Walk, site: Site, staged_bytes: int) -> PlannedWalk:
    configured = look_up(walk.kernel, _problem(roles, bucket, walk), site)
    config, entries = configured.config, len(bucket.entries)
    for role, dtype in zip(roles, bucket.dtypes, strict=True):
        if dtype and config.block % (role.elements_per_value or 1):  # or two programs would share a value
            raise ArgumentError(
                f"{walk.kernel.name}: block is {config.block}; expected a multiple of {role.elements_per_value}"
            )
    chunks = int((-(-bucket.numels // config.chunk)).sum())
    arguments: dict[str, Argument] = {
        "entries": entries,
        "search_steps": math.ceil(math.log2(entries)),
        "chunks": chunks,
        "LISTS": len(roles),
        "CHUNK": config.chunk,
        "BLOCK": config.block,
        "PATHS": site.backend.list_paths,
        "EVICT": "evict_first" if config.evict_first else "",
    }
    arguments.update(walk.arguments)
    arguments |= {name: dtype for name, dtype in zip(walk.dtype_parameters, bucket.dtypes, strict=True) if name}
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
    roles: tuple[Role, ...], bucket: Bucket, chunk: int, tags: tuple[tuple[int, tuple[int, ...]], ...]
) -> _BlankManifest:
    chunks = -(-bucket.numels // chunk)
    rows = np.zeros((len(chunks), manifest.ADDRESSES + len(roles)), np.int64)
    rows[:, manifest.NUMEL] = bucket.numels
    rows[:, manifest.PRESENT] = (bucket.places >= 0) @ (1 << np.arange(len(roles)))
    for tag, values in tags:
        rows[:, manifest.TAGS + tag] = np.array(values, np.int64)[bucket.entries]
    return _BlankManifest(
        first_chunks=(np.cumsum(chunks) - chunks).tobytes(),
        rows=rows,
        elementwise=[column for column, role in enumerate(roles) if role.is_elementwise],
    )


@functools.lru_cache(maxsize=64)
def _manifest_bytes(blank: _BlankManifest, bucket: Bucket, snapshots: tuple[Snapshot, ...]) -> bytes:
    rows, pointers = blank.rows.copy(), all_addresses(snapshots).take(bucket.positions)
    rows[:, manifest.ALIGNED] = np.bitwise_or.reduce(pointers[blank.elementwise]) % 16 == 0
    rows[:, manifest.ADDRESSES :] = pointers.T
    return b"".join([blank.first_chunks, rows.data])


@dataclass(frozen=True, kw_only=True)
class Batch:
    roles: tuple[Role, ...]
    bucket: Bucket
    snapshots: tuple[Snapshot, ...]
    site: Site
    lists: Sequence[Sequence[Tensor]]
    staged_bytes: int

    @property
    def has_kernels(self) -> bool:
        return self.site.backend.has_kernels

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """Returns the dtypes of the lists in which the entries have tensors."""
        return {role.name: dtype for role, dtype in zip(self.roles, self.bucket.dtypes, strict=True) if dtype}

    def plan(self, walk: Walk) -> PlannedWalk:
        # Not `self.site`, which a rejected config outdates.
        return _plan(self.roles, self.bucket, walk, site_for(self.bucket.device), self.staged_bytes)

    def prepare(self, op: str, walk: Walk) -> None:
        """Call this on every batch before running any, so that an impossible config stops the call whole."""
        if shape_log.is_on():
            _note_call(op, self.roles, self.bucket, walk, self.site)
        if self.has_kernels:
            self.plan(walk)

    def manifest(self, tags: Tags, chunk: int = 1) -> Tensor:
        """Returns it on the device. A kernel that has its own units of work needs no `chunk`."""
        blank = _blank_manifest(self.roles, self.bucket, chunk, tuple(tags.items()))
        return upload(_manifest_bytes(blank, self.bucket, self.snapshots), torch.int64, self.site.device)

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
        for entry, places in zip(self.bucket.entries.tolist(), self.bucket.places.tolist(), strict=True):
            columns = zip(self.roles, self.lists, places, strict=True)
            yield entry, {role.name: tensors[place] for role, tensors, place in columns if place >= 0}
