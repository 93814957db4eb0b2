"""Cuts a parameter of any rank and layout into the pieces that `abi.adafactor` describes."""

import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fused_ops.runtime.addresses import contiguous_strides

_FEWEST_TO_TILE = 512  # elements of a matrix, unless it has more than there are matrices
_FEWEST_LANES = 16  # that are worth having side by side


class Kind(enum.Enum):
    TILED = enum.auto()
    STACKED = enum.auto()  # its matrices, and their second moments, lie side by side
    STRIDED = enum.auto()  # stacked, but they do not


class Places(NamedTuple):
    """Holds an offset or a stride in each of three tensors."""

    param: int = 0
    xs: int = 0
    ys: int = 0


class Dimension(NamedTuple):
    size: int = 1
    strides: Places = Places()


class Cut(NamedTuple):
    """Describes all of a parameter's pieces, which differ only in their offsets."""

    kind: Kind
    offsets: list[Places]
    outer: Dimension
    lanes: Dimension
    sizes: tuple[int, int]  # X and Y
    strides: tuple[int, int]
    has_ys: bool
    ys_are_rows: bool = False


def _stack_dimensions(shape: Sequence[int], strides: Sequence[int], height: int, width: int) -> list[Dimension]:
    """Returns as few as describe the stack, from the smallest to the largest."""
    merged: list[Dimension] = []
    for size, stride, matrices in zip(shape, strides, contiguous_strides(shape), strict=True):
        own = Places(stride, matrices * height, matrices * width)
        if size == 1:
            continue
        if merged and merged[-1].strides == tuple(size * step for step in own):
            size *= merged.pop().size
        merged.append(Dimension(size, own))
    return sorted(merged)


def _offsets(dimensions: Sequence[Dimension]) -> list[Places]:
    steps = [[[index * step for step in one.strides] for index in range(one.size)] for one in dimensions]
    return [Places(*map(sum, zip(*chosen, strict=True))) for chosen in itertools.product(*steps)]


def cut(shape: Sequence[int], strides: Sequence[int]) -> Cut:
    """It takes a dense tensor that is not empty."""
    if len(shape) < 2:
        lanes = Dimension(math.prod(shape), Places(1, 1, 0))
        return Cut(Kind.STACKED, [Places()], Dimension(), lanes, sizes=(1, 1), strides=(0, 0), has_ys=False)
    (height, width), (row_stride, column_stride) = shape[-2:], strides[-2:]
    is_large = height * width >= min(_FEWEST_TO_TILE, math.prod(shape[:-2])) and height * width > 1
    is_transposed = height > 1 and row_stride == 1 and (width == 1 or column_stride != 1)
    if is_large and (is_transposed or (width > 1 and column_stride == 1)):
        sizes = (width, height) if is_transposed else (height, width)
        *others, outer = _stack_dimensions(shape[:-2], strides[:-2], *sizes) or [Dimension()]
        x_stride = 0 if sizes[0] == 1 else column_stride if is_transposed else row_stride
        return Cut(Kind.TILED, _offsets(others), outer, Dimension(), sizes, (x_stride, 1), True, is_transposed)

    stack = _stack_dimensions(shape[:-2], strides[:-2], height, width) or [Dimension(1, Places(1, 1, 1))]
    lanes = next((one for one in stack if one.strides.param == 1 and one.size >= _FEWEST_LANES), stack[-1])
    stack.remove(lanes)
    *others, outer = stack or [Dimension()]
    kind = Kind.STACKED if lanes.strides == (1, 1, 1) else Kind.STRIDED
    return Cut(kind, _offsets(others), outer, lanes, (height, width), (row_stride, column_stride), has_ys=True)
