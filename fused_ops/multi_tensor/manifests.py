"""Writes the manifests that `abi` describes."""

import array
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fused_ops import abi
from fused_ops.abi import Role
from fused_ops.multi_tensor.layout import Sublist

_TagItems = tuple[tuple[int, tuple[int, ...]], ...]
_ALIGNMENT = 16


class _Blank(NamedTuple):
    """Holds all of a manifest that stays when its tensors move."""

    first_chunks: bytes
    rows: np.ndarray
    elementwise: list[int]  # the lists whose alignment matters


@functools.lru_cache(maxsize=64)
def _blank(roles: tuple[Role, ...], sublist: Sublist, chunk: int, tags: _TagItems) -> _Blank:
    chunks = -(-sublist.numels // chunk)
    rows = np.zeros((len(chunks), abi.ADDRESSES + len(roles)), np.int64)
    rows[:, abi.NUMEL] = sublist.numels
    rows[:, abi.PRESENT] = (sublist.places >= 0) @ (1 << np.arange(len(roles)))
    for tag, values in tags:
        rows[:, abi.TAGS + tag] = np.array(values, np.int64)[sublist.entries]
    return _Blank(
        first_chunks=(np.cumsum(chunks) - chunks).tobytes(),
        rows=rows,
        elementwise=[column for column, role in enumerate(roles) if role.is_elementwise],
    )


def manifest_bytes(
    roles: tuple[Role, ...], sublist: Sublist, chunk: int, tags: _TagItems, addresses: np.ndarray
) -> bytes:
    """Returns the sublist's manifest, given the addresses of all the tensors, list after list."""
    blank, pointers = _blank(roles, sublist, chunk, tags), addresses.take(sublist.positions)
    rows = blank.rows.copy()
    rows[:, abi.ALIGNED] = np.bitwise_or.reduce(pointers[blank.elementwise]) % _ALIGNMENT == 0
    rows[:, abi.ADDRESSES :] = pointers.T
    return b"".join([blank.first_chunks, rows.data])


def with_last_list(manifest: bytes, sublist: Sublist, tensors: Sequence[Tensor]) -> bytes:
    """Fills in the addresses of a last list of new results. Those move on most calls, and numpy is slow on a few."""
    addresses = [tensors[entry].data_ptr() for entry in sublist.entries.tolist()]
    values, first_row, width = array.array("q", manifest), len(addresses), abi.ADDRESSES + len(sublist.dtypes)
    values[first_row + width - 1 :: width] = array.array("q", addresses)
    if functools.reduce(operator.or_, addresses) % _ALIGNMENT:  # as only a custom allocator's can be
        values[first_row + abi.ALIGNED :: width] = array.array("q", [0] * len(addresses))
    return values.tobytes()
