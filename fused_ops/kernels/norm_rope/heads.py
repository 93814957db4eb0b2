"""Tiles of one token's heads.

A tile is HEADS heads from `head` on, as two pieces of LANES columns each. The first has the columns below SPLIT, and
the second the rest, so that partners lie in the same lanes when they are in two halves. Otherwise SPLIT is D, the first
piece is the whole head, and the second is a scalar zero that compiles away.
"""

import triton
import triton.language as tl

from fused_ops.kernels.rounding import narrow, widen


@triton.jit
def first_task(taken):
    """Returns this program's first task of a stream, after `taken` tasks of the stream before it."""
    programs = tl.num_programs(0)
    return (tl.program_id(0) + programs - taken % programs) % programs


@triton.jit
def _place(head_stride, head, width, N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """Returns a piece's start, offsets and mask. With no head stride, one row serves all the heads."""
    offsets = tl.arange(0, LANES)[None, :]
    mask = offsets < width
    start = 0
    if head_stride is not None:
        rows = tl.arange(0, HEADS)[:, None]
        start = tl.cast(head, tl.int64) * head_stride
        offsets = rows * head_stride + offsets
        if N // HEADS * HEADS < N:
            mask = mask & (rows < N - head)
    return start, offsets, mask


@triton.jit
def load_piece(pointer, head_stride, head, width, N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    start, offsets, mask = _place(head_stride, head, width, N, HEADS, LANES)
    return widen(tl.load(pointer + start + offsets, mask, other=0.0))


@triton.jit
def load_heads(pointer, head_stride, head, origin,
               N: tl.constexpr, D: tl.constexpr, SPLIT: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """Padding, and an absent operand, read as zero. `origin` is as for `rows.tiles.first_column`."""
    first = tl.full((), 0.0, tl.float32)
    second = first
    if pointer is not None:
        first = load_piece(pointer, head_stride, head, SPLIT if origin is None else SPLIT + origin, N, HEADS, LANES)
        if SPLIT < D:
            second = load_piece(pointer + SPLIT, head_stride, head, D - SPLIT if origin is None else D - SPLIT + origin,
                           N, HEADS, LANES)
    return first, second


@triton.jit
def _store(pointer, head_stride, piece, head, width, N: tl.constexpr):
    start, offsets, mask = _place(head_stride, head, width, N, piece.shape[0], piece.shape[1])
    tl.store(pointer + start + offsets, narrow(piece, pointer.dtype.element_ty), mask)


@triton.jit
def store_heads(pointer, head_stride, first, second, head, origin,
                N: tl.constexpr, D: tl.constexpr, SPLIT: tl.constexpr):
    _store(pointer, head_stride, first, head, SPLIT if origin is None else SPLIT + origin, N)
    if SPLIT < D:
        _store(pointer + SPLIT, head_stride, second, head, D - SPLIT if origin is None else D - SPLIT + origin, N)


@triton.jit
def together(first, second, HALVES: tl.constexpr):
    if HALVES:
        first += second
    return first


@triton.jit
def totals(piece, ACROSS: tl.constexpr):
    """Returns the sum of each head, or one sum ACROSS them all."""
    sums = tl.sum(piece, 1)
    if ACROSS:
        sums = tl.zeros((1,), tl.float32) + tl.sum(sums, 0)
    return sums


@triton.jit
def columns_below(width, LANES: tl.constexpr):
    """The columns are compared as floats: an integer comparison becomes a scalar loop on Ascend."""
    return tl.arange(0, LANES).to(tl.float32)[None, :] < tl.cast(width, tl.float32)


@triton.jit
def _deviation(piece, mean, head, WIDTH: tl.constexpr, N: tl.constexpr):
    piece -= mean[:, None]
    if WIDTH < piece.shape[1]:
        piece = tl.where(columns_below(WIDTH, piece.shape[1]), piece, 0.0)
    if mean.shape[0] == 1 and N // piece.shape[0] * piece.shape[0] < N:
        is_a_head = tl.arange(0, piece.shape[0]).to(tl.float32) < tl.cast(N - head, tl.float32)
        piece *= tl.where(is_a_head, 1.0, 0.0)[:, None]
    return piece


@triton.jit
def centred(first, second, mean, head, N: tl.constexpr, D: tl.constexpr, SPLIT: tl.constexpr):
    """The padding stays zero."""
    first = _deviation(first, mean, head, SPLIT, N)
    if SPLIT < D:
        second = _deviation(second, mean, head, D - SPLIT, N)
    return first, second


@triton.jit
def statistic_lanes(token, head, N: tl.constexpr, HEADS: tl.constexpr, ACROSS: tl.constexpr):
    """Returns where a tile's statistics start, and which of them exist."""
    if ACROSS:
        start = token
        live = tl.arange(0, 1) < 1
    else:
        start = token * N + head
        live = tl.arange(0, HEADS) < N - head
    return start, live
