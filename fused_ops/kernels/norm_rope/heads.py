"""Tiles of one token's heads, and their rotation.

A tile is HEADS heads from `head` on, as two pieces of LANES columns each. The first has the columns below SPLIT, and
the second the rest, so that partners lie in the same lanes when they are in two halves. Otherwise SPLIT is D, the first
piece is the whole head, and the second is a scalar zero that compiles away.
"""

import triton
import triton.language as tl

from fused_ops.kernels.rounding import narrow, widen


@triton.jit
def first_unit(taken):
    """Returns this program's first unit of a stream, after `taken` units of the stream before it."""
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
        if N % HEADS != 0:
            mask = mask & (rows < N - head)
    return start, offsets, mask


@triton.jit
def _load(pointer, head_stride, head, width, N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    start, offsets, mask = _place(head_stride, head, width, N, HEADS, LANES)
    return widen(tl.load(pointer + start + offsets, mask, other=0.0))


@triton.jit
def load_heads(pointer, head_stride, head, origin,
               N: tl.constexpr, D: tl.constexpr, SPLIT: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """Padding, and an absent operand, read as zero. `origin` is as for `rows.tiles.first_column`."""
    first = tl.full((), 0.0, tl.float32)
    second = first
    if pointer is not None:
        first = _load(pointer, head_stride, head, SPLIT if origin is None else SPLIT + origin, N, HEADS, LANES)
        if SPLIT < D:
            second = _load(pointer + SPLIT, head_stride, head, D - SPLIT if origin is None else D - SPLIT + origin,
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
def totals(first, second, HALVES: tl.constexpr, ACROSS: tl.constexpr):
    """Returns the sum of each head, or one sum ACROSS them all."""
    if HALVES:
        first += second
    sums = tl.sum(first, 1)
    if ACROSS:
        sums = tl.zeros((1,), tl.float32) + tl.sum(sums, 0)
    return sums


@triton.jit
def _columns_below(width, LANES: tl.constexpr):
    """Compared as floats: an integer comparison becomes a scalar loop on Ascend."""
    return tl.arange(0, LANES).to(tl.float32)[None, :] < tl.cast(width, tl.float32)


@triton.jit
def _swapped(piece):
    even, odd = tl.split(tl.reshape(piece, (piece.shape[0], piece.shape[1] // 2, 2)))
    return tl.reshape(tl.join(odd, even), (piece.shape[0], piece.shape[1]))


@triton.jit
def _entries(table, head_stride, head, origin, COUNT: tl.constexpr, STEP: tl.constexpr,
             N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """With a STEP of 2, as in a complex table, the gaps are read too, so that the load is a plain row."""
    SPAN: tl.constexpr = (COUNT - 1) * STEP + 1
    entries = _load(table, head_stride, head, SPAN if origin is None else SPAN + origin, N, HEADS, LANES * STEP)
    if STEP == 2:
        entries, _ = tl.split(tl.reshape(entries, (entries.shape[0], LANES, 2)))
    return entries


@triton.jit
def _table_pieces(table, head_stride, head, origin, ROTARY: tl.constexpr, ENTRIES: tl.constexpr, STEP: tl.constexpr,
                  HALVES: tl.constexpr, N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """Returns the entry for each lane of the two pieces. A row has ENTRIES of them: ROTARY, or half of that."""
    if HALVES:
        first = _entries(table, head_stride, head, origin, ROTARY // 2, STEP, N, HEADS, LANES)
    elif ENTRIES == ROTARY:
        first = _entries(table, head_stride, head, origin, ROTARY, STEP, N, HEADS, LANES)
    else:
        half = _entries(table, head_stride, head, origin, ENTRIES, STEP, N, HEADS, LANES // 2)
        first = tl.reshape(tl.join(half, half), (half.shape[0], LANES))
    second = first
    if HALVES and ENTRIES == ROTARY:
        second = _entries(table + ROTARY // 2 * STEP, head_stride, head, origin, ROTARY // 2, STEP, N, HEADS, LANES)
    return first, second


@triton.jit
def factors(cos, sin, table_batch, table_token, table_head, sample, position, positions, head, origin,
            ROTARY: tl.constexpr, ENTRIES: tl.constexpr, STEP: tl.constexpr, TRANSPOSED: tl.constexpr,
            HALVES: tl.constexpr, N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """Returns what multiplies each lane of the two pieces, what multiplies its partner, and whether it turns.

    The table has `positions` rows. A token outside them reads the nearest, and gets the factors 1 and 0.
    """
    row = tl.minimum(tl.maximum(position, 0), positions - 1)
    turns = tl.where(row == position, 1.0, 0.0)
    start = sample * table_batch + row * table_token
    first_cos, second_cos = _table_pieces(cos + start, table_head, head, origin,
                                          ROTARY, ENTRIES, STEP, HALVES, N, HEADS, LANES)
    first_sin, second_sin = _table_pieces(sin + start, table_head, head, origin,
                                          ROTARY, ENTRIES, STEP, HALVES, N, HEADS, LANES)
    turning = tl.where(_columns_below(ROTARY // 2 if HALVES else ROTARY, LANES), 1.0, 0.0) * turns
    if HALVES:
        first_sin, second_sin = first_sin * (0.0 - turns), second_sin * turns
        if TRANSPOSED:
            first_sin, second_sin = second_sin, first_sin
    else:
        signs = (tl.arange(0, LANES) & 1).to(tl.float32)[None, :] * 2.0 - 1.0
        first_sin *= signs * turns
        if TRANSPOSED:
            first_sin = _swapped(first_sin)
    still = 1.0 - turning
    return first_cos * turns + still, second_cos * turns + still, first_sin, second_sin, turning


@triton.jit
def turned(first, second, first_cos, second_cos, first_sin, second_sin, turning,
           HALVES: tl.constexpr, NORM: tl.constexpr):
    new_first = first * first_cos + (second if HALVES else _swapped(first)) * first_sin
    new_second = second
    if HALVES:
        new_second = second * second_cos + first * second_sin
    if NORM is None:  # Zero times an infinite partner is NaN. After a norm, that head is spoilt already.
        new_first = tl.where(turning > 0, new_first, first)
        if HALVES:
            new_second = tl.where(turning > 0, new_second, second)
    return new_first, new_second


@triton.jit
def _deviation(piece, mean, head, WIDTH: tl.constexpr, N: tl.constexpr):
    piece -= mean[:, None]
    if WIDTH < piece.shape[1]:
        piece = tl.where(_columns_below(WIDTH, piece.shape[1]), piece, 0.0)
    if mean.shape[0] == 1 and N % piece.shape[0] != 0:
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
