"""How an operand of any rank and strides appears to the kernels, as [batch, seq, H]."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.backends.base import Backend
from fused_ops.checks import dtype_name
from fused_ops.ops.rows.operators import at_rank_of
from fused_ops.ops.rows.records import Meta

INT32_LIMIT = 2**31


class View(NamedTuple):
    batch_stride: int
    row_stride: int | None  # None when one row serves the whole sample
    col_stride: int = 1
    # Set when no strides will do: the operand is reshaped to the first, expanded to the second, and copied.
    copy_shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    copy_bytes: int = 0

    @property
    def is_streamed(self) -> bool:
        return self.row_stride is not None

    def describe(self, name: str, dtype: torch.dtype) -> str:
        """The operand's part of a problem's variant."""
        if self.col_stride != 1:
            return f"{name}={dtype_name(dtype)}^T"
        return f"{name}={dtype_name(dtype)}[]" if self.is_streamed else f"{name}={dtype_name(dtype)}"

    def apply(self, tensor: Tensor) -> Tensor:
        if self.copy_shapes is None:
            return tensor
        ranked, expanded = self.copy_shapes
        return tensor.reshape(ranked).expand(expanded).clone(memory_format=torch.contiguous_format)


def _batch_stride(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """One stride that walks all the batch dimensions, if there is one."""
    walk = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(walk)):
        return None
    return walk[-1][1] if walk else 0


def view_of(meta: Meta, x_shape: Sequence[int], backend: Backend, is_stream: bool, may_transpose: bool) -> View:
    """A stream has x's shape. Only x may be transposed."""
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
    copy_bytes = math.prod(expanded) * meta.dtype.itemsize
    return View(0 if shared else seq * width, width if has_rows else None, 1, (shape, expanded), copy_bytes)
