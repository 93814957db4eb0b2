"""Cuts parameters of any rank and layout into pieces, and builds the tables in which the kernels find those.

A parameter is a stack of matrices, over its last two dimensions. A matrix has a dimension X and a dimension Y, and a
second moment for each place along each: the `xs` and the `ys`. A vector counts as a stack of 1 x 1 matrices with no ys.
The parameter is cut into pieces, in each of which the matrices are evenly spaced. There are two kinds.

- In a *tiled* piece, a tile is a part of one matrix. Y is the dimension that lies end to end in memory, or else the
  longer one. A matrix that would leave most of the usual tile empty gets a *thin* tile, chosen by its layout alone.
- In a *stacked* piece, each lane has a whole matrix of its own. That suits many small ones, in any order in memory.

A table of pieces is int64, with a row of the fields below for each. Offsets and strides count elements.
"""

import collections
import enum
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fused_ops.backends.base import Tile
from fused_ops.errors import ArgumentError
from fused_ops.optim.adafactor import formula
from fused_ops.optim.adafactor.configs import MOST_ROWS, ThinTiles
from fused_ops.runtime.addresses import contiguous_strides
from fused_ops.sizes import ceil_div

_FEWEST_TO_TILE = 512  # elements of a matrix, unless it has more than there are matrices
_FEWEST_TO_STACK = 128  # large matrices with no unit stride
_FEWEST_LANES = 16  # that are worth having side by side
_INT32 = 2**31 - 2**15  # less a tile's width


class Piece(enum.IntEnum):
    """Names the fields of a piece's row."""

    ENTRY = 0  # its row in the manifest
    XS_LIST = 1  # the columns of the manifest that hold its xs and its ys
    YS_LIST = 2
    HAS_YS = 3
    X = 4  # the matrices' sizes
    Y = 5
    X_STRIDE = 6
    Y_STRIDE = 7
    # Each of the next three groups is for the parameter, the xs and the ys.
    OFFSET = 8
    OUTER_STRIDE = 11  # from one matrix of a tiled piece to the next, or from one run of lanes to the next
    LANE_STRIDE = 14
    LANES = 17  # matrices in a run
    IS_ALIGNED = 18  # whether every row of a tiled piece has, and starts at, a multiple of eight elements
    YS_ARE_ROWS = 19  # whether the matrices are transposed in memory
    FIRST_TERM = 20  # of its parameter's sums of squares: one for each tiled matrix, or for each block of lanes
    # The numbers of its first tasks, in the launches that go over it.
    FIRST_STRIP = 21
    FIRST_BAND = 22
    FIRST_MATRIX = 23
    FIRST_UPDATE = 24


FIELDS = 25


class Kind(NamedTuple):
    """Pieces of one kind share a table, and their launches."""

    is_tiled: bool
    is_strided: bool = False  # a tile's lanes are not neighbours in the parameter, or in its second moments
    thin_tile: Tile | None = None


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
    """Returns as few dimensions as describe the stack, from the smallest to the largest."""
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


def _cut_for_tiles(kind: Kind, shape: Sequence[int], strides: Sequence[int], ys_are_rows: bool) -> Cut:
    x, y = (-1, -2) if ys_are_rows else (-2, -1)
    *others, outer = _stack_dimensions(shape[:-2], strides[:-2], shape[x], shape[y]) or [Dimension()]
    x_stride = 0 if shape[x] == 1 else strides[x]
    sizes = shape[x], shape[y]
    return Cut(kind, _offsets(others), outer, Dimension(), sizes, (x_stride, strides[y]), True, ys_are_rows)


def _cut_for_lanes(shape: Sequence[int], strides: Sequence[int]) -> Cut:
    (height, width), (row_stride, column_stride) = shape[-2:], strides[-2:]
    stack = _stack_dimensions(shape[:-2], strides[:-2], height, width) or [Dimension(1, Places(1, 1, 1))]
    lanes = next((one for one in stack if one.strides.param == 1 and one.size >= _FEWEST_LANES), stack[-1])
    stack.remove(lanes)
    *others, outer = stack or [Dimension()]
    kind = Kind(is_tiled=False, is_strided=lanes.strides != (1, 1, 1))
    return Cut(kind, _offsets(others), outer, lanes, (height, width), (row_stride, column_stride), has_ys=True)


def _cut(shape: Sequence[int], strides: Sequence[int], thin_tiles: ThinTiles) -> Cut:
    """Returns the pieces of a dense tensor that is not empty."""
    if len(shape) < 2:
        lanes = Dimension(math.prod(shape), Places(1, 1, 0))
        return Cut(Kind(is_tiled=False), [Places()], Dimension(), lanes, sizes=(1, 1), strides=(0, 0), has_ys=False)
    (height, width), (row_stride, column_stride) = shape[-2:], strides[-2:]
    matrices = math.prod(shape[:-2])
    is_large = height * width >= min(_FEWEST_TO_TILE, matrices) and height * width > 1
    is_transposed = height > 1 and row_stride == 1 and (width == 1 or column_stride != 1)
    may_be_thin = math.prod(shape) <= _INT32  # so that every offset in a tile fits, however tall that is
    if is_large and (is_transposed or (width > 1 and column_stride == 1)):
        tile = thin_tiles.tile_for(width, height) if is_transposed else thin_tiles.tile_for(height, width)
        kind = Kind(is_tiled=True, thin_tile=tile if may_be_thin else None)
        return _cut_for_tiles(kind, shape, strides, ys_are_rows=is_transposed)
    if height * width >= _FEWEST_TO_TILE and matrices < _FEWEST_TO_STACK and may_be_thin:
        kind = Kind(is_tiled=True, is_strided=True, thin_tile=thin_tiles.strided)
        return _cut_for_tiles(kind, shape, strides, ys_are_rows=height > width)
    return _cut_for_lanes(shape, strides)


class TaskSizes(NamedTuple):
    strip_lanes: int
    band_rows: int
    update_rows: int
    stacked_lanes: int


class PieceTable(NamedTuple):
    rows: bytes
    pieces: int
    tasks: Mapping[Piece, int]  # by the field that numbers them


class PieceTables(NamedTuple):
    of_kind: dict[Kind, PieceTable]
    first_terms: bytes  # of each parameter, and then their number
    terms: int


def _tasks(found: Cut, sizes: TaskSizes) -> dict[Piece, int]:
    """Returns how many tasks one piece has in each launch."""
    if not found.kind.is_tiled:
        return {Piece.FIRST_UPDATE: found.outer.size * ceil_div(found.lanes.size, sizes.stacked_lanes)}
    height, width = found.sizes
    of_a_matrix = {
        Piece.FIRST_STRIP: ceil_div(width, sizes.strip_lanes),
        Piece.FIRST_BAND: ceil_div(height, sizes.band_rows),
        Piece.FIRST_UPDATE: ceil_div(height, sizes.update_rows),
        Piece.FIRST_MATRIX: 1,
    }
    return {field: found.outer.size * count for field, count in of_a_matrix.items()}


def _check_reach(found: Cut, shape: Sequence[int], sizes: TaskSizes) -> None:
    """Refuses a parameter whose offsets within a tile would not fit an int32."""
    across_rows = min(found.sizes[0], MOST_ROWS) * found.strides[0] if found.kind.is_tiled else 0
    across_lanes = min(found.lanes.size, sizes.stacked_lanes) * max(found.lanes.strides)
    if max(*found.sizes, across_rows, across_lanes) > _INT32:
        raise ArgumentError(f"a parameter of shape {list(shape)} has rows that are too far apart for Adafactor")


def _row(found: Cut, columns: Mapping[str, int]) -> np.ndarray:
    """Returns the fields that all of a parameter's pieces share."""
    xs, ys = (formula.OF_ROWS, formula.OF_COLUMNS) if found.has_ys else (formula.OF_VECTORS, formula.OF_VECTORS)
    if found.ys_are_rows:
        xs, ys = ys, xs
    row = np.zeros(FIELDS, np.int64)
    row[[Piece.XS_LIST, Piece.YS_LIST]] = columns[xs.list_name], columns[ys.list_name]
    row[[Piece.HAS_YS, Piece.YS_ARE_ROWS, Piece.LANES]] = found.has_ys, found.ys_are_rows, found.lanes.size
    row[[Piece.X, Piece.Y, Piece.X_STRIDE, Piece.Y_STRIDE]] = *found.sizes, *found.strides
    row[Piece.OUTER_STRIDE : Piece.OUTER_STRIDE + 3] = found.outer.strides
    row[Piece.LANE_STRIDE : Piece.LANE_STRIDE + 3] = found.lanes.strides
    starts = found.sizes[1], found.strides[0], found.outer.strides.param, *(one.param for one in found.offsets)
    row[Piece.IS_ALIGNED] = math.gcd(*starts) % 8 == 0
    return row


def build_tables(
    layouts: Sequence[tuple[Sequence[int], Sequence[int]]],
    columns: Mapping[str, int],
    thin_tiles: ThinTiles,
    sizes_for: Callable[[Kind], TaskSizes],
) -> PieceTables:
    """Builds the tables of pieces, and numbers each launch's tasks.

    `layouts` has each parameter's shape and strides, and `columns` has the manifest's column for each list.
    """
    rows = collections.defaultdict(list)
    totals: dict[Kind, collections.Counter[Piece]] = collections.defaultdict(collections.Counter)
    first_terms, terms = [], 0
    for entry, (shape, strides) in enumerate(layouts):
        first_terms.append(terms)
        if 0 in shape:
            continue
        found = _cut(shape, strides, thin_tiles)
        sizes = sizes_for(found.kind)
        _check_reach(found, shape, sizes)
        shared, tasks = _row(found, columns), _tasks(found, sizes)
        for offsets in found.offsets:
            row = shared.copy()
            row[[Piece.ENTRY, Piece.FIRST_TERM]] = entry, terms
            row[Piece.OFFSET : Piece.OFFSET + 3] = offsets
            row[list(tasks)] = [totals[found.kind][field] for field in tasks]
            rows[found.kind].append(row)
            totals[found.kind].update(tasks)
            terms += tasks[Piece.FIRST_MATRIX if found.kind.is_tiled else Piece.FIRST_UPDATE]
    tables = {kind: PieceTable(np.stack(own).tobytes(), len(own), totals[kind]) for kind, own in rows.items()}
    return PieceTables(tables, np.array([*first_terms, terms], np.int64).tobytes(), terms)
