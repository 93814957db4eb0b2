"""A bucket at known addresses: its device table, and the launch of a list kernel over it."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fused_ops.multi_tensor.layout import Bucket, Role
from fused_ops.multi_tensor.upload import upload
from fused_ops.runtime import shape_log, table_format
from fused_ops.runtime.launch import Launch, dtype_name, eviction_policy, launch, plan_launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.scope import Site, site_for
from fused_ops.runtime.tiling import Problem

Tags = tuple[tuple[int, ...], ...]  # up to three integers for each entry, as columns


class Walk(NamedTuple):
    """A kernel that walks the table. Besides the walk's own, it takes a dtype for each list, named in capitals."""

    kernel: str
    function: str
    options: tuple[tuple[str, Any], ...] = ()  # further arguments


class Planned(NamedTuple):
    launch: Launch
    chunk: int
    chunks: int


def _operands(roles: Sequence[Role], bucket: Bucket) -> dict[str, str]:
    return {role.name: dtype_name(dtype) for role, dtype in zip(roles, bucket.dtypes, strict=True) if dtype}


def _switches(walk: Walk) -> list[str]:
    return [name.lower() for name, value in walk.options if value is True]


@functools.lru_cache(maxsize=256)
def _note_call(op: str, roles: tuple[Role, ...], bucket: Bucket, walk: Walk, _: Site) -> None:
    if elements := int(bucket.numels.sum()):
        shape = [len(bucket.entries), elements]
        shape_log.note({"op": op, "shape": shape, "operands": _operands(roles, bucket), "options": _switches(walk)})


@functools.lru_cache(maxsize=256)
def _plan(roles: tuple[Role, ...], bucket: Bucket, walk: Walk, site: Site, staged_bytes: int) -> Planned:
    streams = [(role, dtype) for role, dtype in zip(roles, bucket.dtypes, strict=True) if dtype and not role.scalar]
    entries = len(bucket.entries)
    problem = Problem(
        walk.kernel,
        " ".join([*map("=".join, _operands(roles, bucket).items()), *_switches(walk)]),
        (entries, max(1, int(bucket.numels.sum()))),
        reads=sum(dtype.itemsize for role, dtype in streams if role.read),
        writes=sum(dtype.itemsize for role, dtype in streams if role.written),
        vectors=sum(dtype.itemsize == 2 for _, dtype in streams),
    )
    choice = look_up(problem, site)
    config = choice[0]
    chunk = config["block"] * config["blocks_per_program"]
    chunks = int((-(-bucket.numels // chunk)).sum())
    arguments = {role.name.upper(): dtype for role, dtype in zip(roles, bucket.dtypes, strict=True)} | {
        "entries": entries,
        "search_steps": math.ceil(math.log2(entries)),
        "chunks": chunks,
        "LISTS": len(roles),
        "CHUNK": chunk,
        "BLOCK": config["block"],
        "PATHS": site.backend.list_paths,
        "EVICT": eviction_policy(config),
        **dict(walk.options),
    }
    workspace = 8 * entries * (1 + table_format.ADDRESSES + len(roles)) + staged_bytes
    return Planned(plan_launch(site, problem, choice, walk.function, chunks, arguments, workspace), chunk, chunks)


@functools.lru_cache(maxsize=64)
def _table_bytes(bucket: Bucket, addresses: bytes, streams: tuple[bool, ...], chunk: int, tags: Tags) -> bytes:
    pointers = np.frombuffer(addresses, np.int64).reshape(bucket.places.shape)
    chunks = -(-bucket.numels // chunk)
    rows = np.zeros((len(chunks), table_format.ADDRESSES + len(streams)), np.int64)
    rows[:, table_format.NUMEL] = bucket.numels
    rows[:, table_format.ALIGNED] = (pointers[:, streams] % 16 == 0).all(axis=1)
    rows[:, table_format.PRESENT] = (bucket.places >= 0) @ (1 << np.arange(len(streams)))
    for index, column in enumerate(tags):
        rows[:, table_format.TAGS + index] = np.array(column, np.int64)[bucket.entries]
    rows[:, table_format.ADDRESSES :] = pointers
    return (np.cumsum(chunks) - chunks).tobytes() + rows.tobytes()


@dataclass(frozen=True)
class Batch:
    roles: tuple[Role, ...]
    bucket: Bucket
    addresses: bytes  # int64 [entry, list]
    site: Site
    lists: Sequence[Sequence[Tensor]]
    staged_bytes: int

    @property
    def has_kernels(self) -> bool:
        return self.site.backend.has_kernels

    def plan(self, walk: Walk) -> Planned:
        # Not `self.site`, which a rejected config outdates.
        return _plan(self.roles, self.bucket, walk, site_for(self.bucket.device), self.staged_bytes)

    def prepare(self, op: str, walk: Walk) -> None:
        """Call this on every batch before running any, so that an impossible config stops the call whole."""
        if shape_log.is_on():
            _note_call(op, self.roles, self.bucket, walk, self.site)
        if self.has_kernels:
            self.plan(walk)

    def _table(self, planned: Planned, tags: Tags) -> Tensor:
        streams = tuple([not role.scalar for role in self.roles])
        content = _table_bytes(self.bucket, self.addresses, streams, planned.chunk, tags)
        return upload(content, torch.int64, self.site.device)

    @replanning
    def run(self, walk: Walk, tags: Tags, *pointers: Tensor | None) -> Tensor:
        """Returns the table that the kernel walked."""
        planned = self.plan(walk)
        table = self._table(planned, tags)
        if planned.chunks:
            launch(planned.launch, table, *pointers)
        return table

    def entries(self) -> Iterator[tuple[int, list[Any]]]:
        """Each entry's number and tensors, for the torch backend."""
        for entry, row in zip(self.bucket.entries.tolist(), self.bucket.places.tolist(), strict=True):
            yield (
                entry,
                [tensors[index] if index >= 0 else None for tensors, index in zip(self.lists, row, strict=True)],
            )
