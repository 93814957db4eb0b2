"""Finds a task in a table of pieces, and its tensors and settings."""

import triton
import triton.language as tl

from fused_ops.abi import manifest as layout
from fused_ops.abi.adafactor import FIELDS, Own, Piece
from fused_ops.abi.steps import Column
from fused_ops.kernels.lists import walk
from fused_ops.kernels.steps import shared

ENTRY = tl.constexpr(Piece.ENTRY.value)
HAS_YS = tl.constexpr(Piece.HAS_YS.value)
X = tl.constexpr(Piece.X.value)
Y = tl.constexpr(Piece.Y.value)
X_STRIDE = tl.constexpr(Piece.X_STRIDE.value)
Y_STRIDE = tl.constexpr(Piece.Y_STRIDE.value)
YS_ARE_ROWS = tl.constexpr(Piece.YS_ARE_ROWS.value)
FIRST_TERM = tl.constexpr(Piece.FIRST_TERM.value)
FIRST_STRIP = tl.constexpr(Piece.FIRST_STRIP.value)
FIRST_BAND = tl.constexpr(Piece.FIRST_BAND.value)
FIRST_MATRIX = tl.constexpr(Piece.FIRST_MATRIX.value)
FIRST_UPDATE = tl.constexpr(Piece.FIRST_UPDATE.value)
_XS_LIST = tl.constexpr(Piece.XS_LIST.value)
_YS_LIST = tl.constexpr(Piece.YS_LIST.value)
_OFFSET = tl.constexpr(Piece.OFFSET.value)
_OUTER_STRIDE = tl.constexpr(Piece.OUTER_STRIDE.value)
_LANE_STRIDE = tl.constexpr(Piece.LANE_STRIDE.value)
_LANES = tl.constexpr(Piece.LANES.value)
_IS_ALIGNED = tl.constexpr(Piece.IS_ALIGNED.value)
_FIELDS = tl.constexpr(FIELDS)
_ADDRESSES = tl.constexpr(layout.ADDRESSES)
_ALIGNED = tl.constexpr(layout.ALIGNED)
_EPS = tl.constexpr(int(Column.OWN + Own.EPS))
_DECAY_RATE = tl.constexpr(int(Column.OWN + Own.DECAY_RATE))


@triton.jit
def size(piece, FIELD: tl.constexpr):
    return tl.load(piece + FIELD).to(tl.int32)


@triton.jit
def locate(table, count, search_steps, task, FIRST: tl.constexpr):
    """Returns the task's piece, and its number within that (int64)."""
    low = tl.full((), 0, tl.int32)
    high = low + count
    for _ in range(search_steps):
        middle = (low + high) // 2
        started = tl.load(table + (middle * _FIELDS + FIRST)) <= task
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    piece = table + low * _FIELDS
    return piece, task - tl.load(piece + FIRST)


@triton.jit
def _start(piece, WHICH: tl.constexpr, outer, lane):
    start = tl.load(piece + (_OFFSET + WHICH)) + outer * tl.load(piece + (_OUTER_STRIDE + WHICH))
    return start + lane * tl.load(piece + (_LANE_STRIDE + WHICH))


@triton.jit
def places(piece, entry, outer, lane):
    """Returns where a matrix starts in its parameter, and the addresses of its xs and its ys."""
    xs = tl.load(entry + _ADDRESSES + tl.load(piece + _XS_LIST)).to(tl.pointer_type(tl.float32))
    ys = tl.load(entry + _ADDRESSES + tl.load(piece + _YS_LIST)).to(tl.pointer_type(tl.float32))
    return _start(piece, 0, outer, lane), xs + _start(piece, 1, outer, lane), ys + _start(piece, 2, outer, lane)


@triton.jit
def block_of_lanes(piece, entry, number, LANES: tl.constexpr):
    """Returns `places` for the first matrix of a stacked piece's task, and how many matrices the task has."""
    matrices = tl.load(piece + _LANES)
    blocks = (matrices + (LANES - 1)) // LANES
    lane = number % blocks * LANES
    start, xs, ys = places(piece, entry, number // blocks, lane)
    return start, xs, ys, tl.minimum(matrices - lane, LANES).to(tl.int32)


@triton.jit
def lane_offsets(piece, WHICH: tl.constexpr, LANES: tl.constexpr, STRIDED: tl.constexpr):
    """WHICH is 0 for the parameter, 1 for the xs and 2 for the ys."""
    offsets = tl.arange(0, LANES)
    if STRIDED:
        offsets *= size(piece, _LANE_STRIDE + WHICH)
    return offsets


@triton.jit
def on_path(piece, entry, PATH: tl.constexpr, PATHS: tl.constexpr):
    """Returns a tiled piece's width and row stride. The width is zero on the path that is not the piece's own.

    As in `walk.span`, the compiler can see that path 1 has only aligned groups of eight elements.
    """
    width, stride = size(piece, Y), size(piece, X_STRIDE)
    if PATHS > 1:
        is_aligned = size(piece, _IS_ALIGNED) * size(entry, _ALIGNED)
        if PATH == 1:
            width, stride = width // 8 * is_aligned * 8, stride // 8 * 8
        else:
            width *= 1 - is_aligned
    return width, stride


@triton.jit
def are_below(count, LANES: tl.constexpr):
    """The indices are compared as floats: an integer comparison becomes a scalar loop on Ascend."""
    return tl.arange(0, LANES).to(tl.float32) < tl.cast(count, tl.float32)


@triton.jit
def second_moment_settings(entry, group_floats, group_integers, clip, grad_scale, tensor_norms,
                           STEPS_AT: tl.constexpr, STEPS: tl.constexpr):
    """Returns the gradient's factor, the share of a new square in a second moment, and what is added to that square."""
    floats, integers = shared.settings_of(entry, group_floats, group_integers)
    rate = tl.exp(shared.setting(floats, integers, _DECAY_RATE) * tl.log(shared.step_number(entry, STEPS_AT, STEPS, 1)))
    factor = shared.gradient_factor(entry, floats, clip, grad_scale, tensor_norms)
    return factor, rate, shared.setting(floats, integers, _EPS)


@triton.jit
def entry_of(piece, manifest, entries, LISTS: tl.constexpr):
    return walk.entry_at(manifest, entries, size(piece, ENTRY), LISTS)
