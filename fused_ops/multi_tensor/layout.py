"""Checks a list operator's tensors from their metadata, and sorts them into sublists that one launch can serve."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fused_ops.abi import Role
from fused_ops.checks import check_device, check_dtype, check_shape
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.overlap import overlaps_itself
from fused_ops.runtime.addresses import contiguous_strides, has_real_addresses, is_dense, span
from fused_ops.sizes import ceil_div


@dataclass(frozen=True, eq=False)
class ListMeta:
    """`snapshots` makes one for each distinct list, so it is compared by identity."""

    shapes: tuple[Sequence[int], ...]
    strides: tuple[Sequence[int], ...] | None  # None if all are contiguous
    dtypes: tuple[torch.dtype, ...]
    devices: tuple[torch.device, ...]
    negated: tuple[int, ...] = ()  # the indices of lazily negated views

    def strides_of(self, index: int) -> Sequence[int]:
        return self.strides[index] if self.strides else contiguous_strides(self.shapes[index])


# For each list, the entries that its tensors belong to. None means one tensor for every entry.
Owners = tuple[tuple[int, ...] | None, ...]


@dataclass(frozen=True, eq=False)
class Sublist:
    """Describes the entries that share a device and dtypes, and so a launch."""

    device: torch.device
    dtypes: tuple[torch.dtype | None, ...]  # by list; None if no entry has one
    dtypes_by_name: Mapping[str, torch.dtype]  # of the lists in which some entry has a tensor
    entries: np.ndarray
    numels: np.ndarray
    places: np.ndarray  # [entry, list] -> index in that list, or -1
    # [list, entry] -> position among all the tensors, list after list. An absent tensor is never accessed, but needs a
    # valid address all the same, so it has the position of its entry's first.
    positions: np.ndarray


@dataclass(frozen=True, eq=False)
class Layout:
    """Holds all that follows from the lists' metadata. A position counts through the tensors, list after list."""

    roles: tuple[Role, ...]
    metas: tuple[ListMeta, ...]
    sublists: list[Sublist]
    strays: frozenset[int]  # the positions of tensors that are negated, or not dense in the first list's order
    blockwise: frozenset[int]  # the entries whose tensors must all be contiguous
    # For each position:
    columns: np.ndarray  # its list
    entries: np.ndarray
    itemsizes: np.ndarray
    span_bytes: np.ndarray
    written: np.ndarray

    @functools.cached_property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(sublist.device for sublist in self.sublists))

    @functools.cached_property
    def has_real_addresses(self) -> bool:
        return all(map(has_real_addresses, self.devices))

    @functools.cached_property
    def written_columns(self) -> list[int]:
        return [column for column, role in enumerate(self.roles) if role.written and self.metas[column].shapes]

    def place_of(self, position: int) -> tuple[int, int]:
        """Returns a tensor's list, and its index there."""
        column = int(self.columns[position])
        return column, int(position - self.columns.searchsorted(column))

    def name_at(self, position: int) -> str:
        column, index = self.place_of(position)
        return f"{self.roles[column].name}[{index}]"


def _check_length(name: str, shape: Sequence[int], role: Role, lead_shape: Sequence[int]) -> None:
    if role.is_elementwise:
        check_shape(name, shape, lead_shape)
    elif role.elements_per_value:
        check_shape(name, [math.prod(shape)], [ceil_div(math.prod(lead_shape), role.elements_per_value)])
    elif role.elements_per_value is None and math.prod(shape) != 1:
        raise ArgumentError(f"{name} has shape {list(shape)}; expected one element")


def check_metas(roles: Sequence[Role], metas: Sequence[ListMeta], owners: Owners | None = None) -> None:
    lead_name, lead = roles[0].name, metas[0]
    everyone = range(len(lead.shapes))
    for role, meta, owned in zip(roles, metas, owners or [None] * len(roles), strict=True):
        entries = everyone if owned is None else owned
        if len(set(entries) & set(everyone)) != len(entries):
            raise ArgumentError(f"the tensors of {role.name} must belong to distinct {lead_name}")
        if len(meta.shapes) != len(entries):
            raise ArgumentError(f"{role.name} has {len(meta.shapes)} tensors; expected {len(entries)}")
        for index, entry in enumerate(entries):
            name = f"{role.name}[{index}]"
            check_dtype(name, meta.dtypes[index], (lead.dtypes[entry],) if role.same_dtype else role.dtypes)
            check_device(name, meta.devices[index], f"{lead_name}[{entry}]", lead.devices[entry])
            _check_length(name, meta.shapes[index], role, lead.shapes[entry])


def _is_stray(role: Role, meta: ListMeta, index: int, lead: ListMeta, entry: int, has_blocks: bool) -> bool:
    shape = meta.shapes[index]
    if (meta.strides is None and lead.strides is None) or math.prod(shape) <= 1:
        return False
    lead_strides = lead.strides_of(entry)
    if has_blocks or not role.is_elementwise or not is_dense(shape, lead_strides):  # then it is staged contiguously
        lead_strides = contiguous_strides(shape)
    return any(size > 1 and a != b for size, a, b in zip(shape, meta.strides_of(index), lead_strides, strict=True))


def _sublists(roles: Sequence[Role], metas: Sequence[ListMeta], places: np.ndarray) -> list[Sublist]:
    """An entry joins the first sublist on its device whose dtypes agree with those that it has."""
    found: list[tuple[torch.device, list[torch.dtype | None], list[int]]] = []
    for entry, row in enumerate(places.tolist()):
        device = metas[0].devices[entry]
        dtypes = [meta.dtypes[index] if index >= 0 else None for meta, index in zip(metas, row, strict=True)]
        for other_device, others, entries in found:
            if device == other_device and all(a is b or not (a and b) for a, b in zip(dtypes, others, strict=True)):
                others[:] = [a or b for a, b in zip(dtypes, others, strict=True)]
                entries.append(entry)
                break
        else:
            found.append((device, dtypes, [entry]))
    numels = np.array([math.prod(shape) for shape in metas[0].shapes], np.int64)
    firsts = np.cumsum([0, *(len(meta.shapes) for meta in metas[:-1])])
    positions = np.where(places >= 0, places + firsts, places[:, :1])
    return [
        Sublist(
            device=device,
            dtypes=tuple(dtypes),
            dtypes_by_name={role.name: dtype for role, dtype in zip(roles, dtypes, strict=True) if dtype},
            entries=np.array(rows),
            numels=numels[rows],
            places=places[rows],
            positions=positions[rows].T.copy(),
        )
        for device, dtypes, rows in found
    ]


@functools.lru_cache(maxsize=64)
def layout_of(roles: tuple[Role, ...], metas: tuple[ListMeta, ...], owners: Owners) -> Layout:
    check_metas(roles, metas, owners)
    count = len(metas[0].shapes)
    places = np.full((count, len(roles)), -1)
    blockwise: set[int] = set()
    for role, owned in zip(roles, owners, strict=True):
        if role.is_blockwise:
            blockwise.update(range(count) if owned is None else owned)
    strays: set[int] = set()
    entries: list[int] = []
    span_bytes = []
    for column, (role, meta, owned) in enumerate(zip(roles, metas, owners, strict=True)):
        strays.update(len(entries) + index for index in meta.negated)
        for index, entry in enumerate(range(count) if owned is None else owned):
            shape = meta.shapes[index]
            length = math.prod(shape)
            if _is_stray(role, meta, index, metas[0], entry, entry in blockwise):
                strides = meta.strides_of(index)
                if role.written and overlaps_itself(shape, strides):
                    raise ArgumentError(
                        f"{role.name}[{index}] is written, but some of its elements share memory (shape {list(shape)}, "
                        f"strides {list(strides)}); expected a tensor that is not expanded"
                    )
                strays.add(len(entries))
                length = span(shape, strides)
            places[entry, column] = index
            entries.append(entry)
            span_bytes.append(length * meta.dtypes[index].itemsize)
    lengths = [len(meta.shapes) for meta in metas]
    return Layout(
        roles=roles,
        metas=metas,
        sublists=_sublists(roles, metas, places),
        strays=frozenset(strays),
        blockwise=frozenset(blockwise),
        columns=np.repeat(np.arange(len(roles)), lengths),
        entries=np.array(entries, np.int64),
        itemsizes=np.array([dtype.itemsize for meta in metas for dtype in meta.dtypes], np.int64),
        span_bytes=np.array(span_bytes, np.int64),
        written=np.repeat([role.written for role in roles], lengths),
    )
