"""What the engine knows of an operand, and how one of any rank and strides appears to a kernel as [batch, seq, H].

An operator names its tensors by the fields of a named tuple, its record.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.backends.base import Backend
from fused_ops.checks import dtype_name
from fused_ops.runtime.addresses import contiguous_strides
from fused_ops.sizes import power_of_two_below

Record = Any  # an operator's named tuple, of tensors or of their `Meta`. An absent one is None
Settings = tuple[Any, ...]  # an operator's arguments that are not tensors


class Meta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def metas_of(tensors: Iterable[Tensor | None]) -> tuple[Meta | None, ...]:
    return tuple([None if one is None else Meta(one.shape, one.stride(), one.dtype, one.device) for one in tensors])


class Output(NamedTuple):
    """Describes a result or a gradient. It is allocated contiguous, unless the operator's `new_result` differs."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def allocate(self, like: Tensor) -> Tensor:
        """Returns a new contiguous tensor on the other's device. torch reads loose sizes twice as fast as a tuple."""
        return like.new_empty(*self.shape, dtype=self.dtype)


Outputs = Mapping[str, Output]  # results by their names, and gradients by their operands'


def given(record: Record) -> dict[str, Any]:
    return {name: item for name, item in zip(record._fields, record, strict=True) if item is not None}


INT32_LIMIT = 2**31


def rows_within_int32(rows: int, row_stride: int) -> int:
    """Offsets inside a tile are 32-bit, so a huge stride gets a flatter tile."""
    return min(rows, power_of_two_below((INT32_LIMIT - 2**21) // max(row_stride, 1)))


def at_rank_of(x_shape: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """Returns a broadcast operand's shape with x's rank. [*B, H] is per sample, never right-aligned against S."""
    return (*shape[:-1], *[1] * (len(x_shape) - len(shape)), shape[-1])


def is_per_token(x_shape: Sequence[int], shape: Sequence[int]) -> bool:
    return at_rank_of(x_shape, shape)[-2] > 1


def is_transposed(meta: Meta) -> bool:
    return meta.strides[-2] == 1 and meta.strides[-1] > 1 and min(meta.shape[-2:]) > 1


def is_contiguous(meta: Meta) -> bool:
    dims = zip(meta.shape, meta.strides, contiguous_strides(meta.shape), strict=True)
    return all(size == 1 or stride == contiguous for size, stride, contiguous in dims)


def transposed_order(rank: int) -> tuple[int, ...]:
    """Returns the dimensions of a transposed stream, from the outermost in memory to the innermost."""
    return (*range(rank - 2), rank - 1, rank - 2)


class Copy(NamedTuple):
    """An operand whose strides a kernel cannot follow is reshaped, expanded and made contiguous."""

    ranked_shape: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def of(self, tensor: Tensor) -> Tensor:
        expanded = tensor.reshape(self.ranked_shape).expand(self.shape)
        return expanded.to(self.dtype, memory_format=torch.contiguous_format, copy=True)


def with_copies(tensors: Record, copies: Mapping[str, Copy]) -> Record:
    if not copies:
        return tensors
    return tensors._replace(**{name: copy.of(getattr(tensors, name)) for name, copy in copies.items()})


class View(NamedTuple):
    batch_stride: int
    row_stride: int | None  # None when one row serves the whole sample
    col_stride: int = 1
    copy: Copy | None = None  # if set, the strides are the copy's

    @property
    def is_streamed(self) -> bool:
        return self.row_stride is not None

    def describe(self, name: str, dtype: torch.dtype) -> str:
        """Returns the operand's part of a problem's variant."""
        if self.col_stride != 1:
            return f"{name}={dtype_name(dtype)}^T"
        return f"{name}={dtype_name(dtype)}[]" if self.is_streamed else f"{name}={dtype_name(dtype)}"


def copies_in(views: Mapping[str, View]) -> dict[str, Copy]:
    return {name: view.copy for name, view in views.items() if view.copy is not None}


def _batch_stride(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """Returns one stride that walks all the batch dimensions, if there is one."""
    walk = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(walk)):
        return None
    return walk[-1][1] if walk else 0


def view_of(meta: Meta, x_shape: Sequence[int], backend: Backend, is_stream: bool, may_transpose: bool) -> View:
    """Returns the strides by which a kernel reads an operand, or its copy. A stream is an operand of x's shape."""
    shape = at_rank_of(x_shape, meta.shape)
    padded = (*meta.strides[:-1], *[0] * (len(shape) - len(meta.strides)), meta.strides[-1])
    *batch_strides, row, col = (0 if size == 1 else stride for size, stride in zip(shape, padded, strict=True))
    seq, width = shape[-2:]
    row, col = row if seq > 1 else width, col if width > 1 else 1
    batch = _batch_stride(x_shape[:-2], batch_strides)
    has_rows = is_stream or seq > 1

    if backend.reads_any_rows:
        readable = col == 1 or (may_transpose and row == 1 and col > 0 and width * col + seq < INT32_LIMIT)
    else:
        readable = col == 1 and row >= width
    if readable and batch is not None:
        return View(batch, row if has_rows else None, col)
    shared = math.prod(shape[:-2]) == 1
    expanded = shape if shared else (*x_shape[:-2], seq, width)
    return View(0 if shared else seq * width, width if has_rows else None, 1, Copy(shape, expanded, meta.dtype))
