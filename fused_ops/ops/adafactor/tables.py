"""Builds the tables of pieces for a list of parameters, and numbers each launch's tasks."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fused_ops.abi.adafactor import FIELDS, Piece
from fused_ops.errors import ArgumentError
from fused_ops.ops.adafactor import formula
from fused_ops.ops.adafactor.pieces import Cut, Kind, cut
from fused_ops.ops.adafactor.specs import MOST_ROWS
from fused_ops.sizes import ceil_div

_INT32 = 2**31 - 2**15  # less a tile's width


class TaskSizes(NamedTuple):
    strip_lanes: int
    band_rows: int
    update_rows: int
    stacked_lanes: int


class Table(NamedTuple):
    rows: bytes
    pieces: int
    tasks: Mapping[Piece, int]  # by the field that numbers them


class Tables(NamedTuple):
    of_kind: dict[Kind, Table]
    first_terms: bytes  # of each parameter, and then their number
    terms: int


def _tasks(found: Cut, sizes: TaskSizes) -> dict[Piece, int]:
    """Returns those of one piece."""
    if found.kind is not Kind.TILED:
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
    """Offsets within a tile are int32."""
    across_rows = min(found.sizes[0], MOST_ROWS) * found.strides[0] if found.kind is Kind.TILED else 0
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


def build(
    layouts: Sequence[tuple[Sequence[int], Sequence[int]]], columns: Mapping[str, int], sizes: TaskSizes
) -> Tables:
    """`layouts` has each parameter's shape and strides, and `columns` the manifest's column for each list."""
    rows = collections.defaultdict(list)
    totals: dict[Kind, collections.Counter[Piece]] = collections.defaultdict(collections.Counter)
    first_terms, terms = [], 0
    for entry, (shape, strides) in enumerate(layouts):
        first_terms.append(terms)
        if 0 in shape:
            continue
        found = cut(shape, strides)
        _check_reach(found, shape, sizes)
        shared, tasks = _row(found, columns), _tasks(found, sizes)
        for offsets in found.offsets:
            row = shared.copy()
            row[[Piece.ENTRY, Piece.FIRST_TERM]] = entry, terms
            row[Piece.OFFSET : Piece.OFFSET + 3] = offsets
            row[list(tasks)] = [totals[found.kind][field] for field in tasks]
            rows[found.kind].append(row)
            totals[found.kind].update(tasks)
            terms += tasks[Piece.FIRST_MATRIX if found.kind is Kind.TILED else Piece.FIRST_UPDATE]
    tables = {kind: Table(np.stack(own).tobytes(), len(own), totals[kind]) for kind, own in rows.items()}
    return Tables(tables, np.array([*first_terms, terms], np.int64).tobytes(), terms)
