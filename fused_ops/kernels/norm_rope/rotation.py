"""Turns a tile of heads: each element times a cosine, plus its partner times a signed sine.

Partners are DISTANCE apart: 1, or half of ROTARY. Halves are the tile's two pieces, and neighbours change places by
`tl.split` and `tl.join`. The compilers for Atlas A2 and A3 fail on those, but have one instruction for a gather. So
BY_GATHER, a head is always one piece, and a gather finds its partners and its table entries.
"""

import triton
import triton.language as tl

from fused_ops.kernels.norm_rope.heads import columns_below, load_piece


@triton.jit
def _is_second(DISTANCE: tl.constexpr, LANES: tl.constexpr):
    """Returns 1.0 in the lanes of the second of two partners, and 0.0 in those of the first."""
    if DISTANCE == 1:
        is_second = (tl.arange(0, LANES) & 1).to(tl.float32)[None, :]
    else:
        is_second = tl.where(columns_below(DISTANCE, LANES), 0.0, 1.0)
    return is_second


@triton.jit
def _gathered(piece, columns):
    """`columns` is one row of floats."""
    indices = tl.minimum(columns, piece.shape[1] - 1.0).to(tl.int32)
    return tl.gather(piece, tl.broadcast_to(indices, (piece.shape[0], columns.shape[1])), 1)


@triton.jit
def _partners(piece, DISTANCE: tl.constexpr, BY_GATHER: tl.constexpr):
    LANES: tl.constexpr = piece.shape[1]
    if BY_GATHER:
        columns = tl.arange(0, LANES).to(tl.float32)[None, :]
        partners = _gathered(piece, columns + DISTANCE * (1.0 - 2.0 * _is_second(DISTANCE, LANES)))
    else:
        even, odd = tl.split(tl.reshape(piece, (piece.shape[0], LANES // 2, 2)))
        partners = tl.reshape(tl.join(odd, even), (piece.shape[0], LANES))
    return partners


@triton.jit
def _row(table, head_stride, head, origin, COUNT: tl.constexpr, STEP: tl.constexpr,
         N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """With a STEP of 2, as in a complex table, the gaps are read too, so that the load is a plain row."""
    SPAN: tl.constexpr = (COUNT - 1) * STEP + 1
    return load_piece(table, head_stride, head, SPAN if origin is None else SPAN + origin, N, HEADS, LANES * STEP)


@triton.jit
def _entries(table, head_stride, head, origin, COUNT: tl.constexpr, STEP: tl.constexpr,
             N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    entries = _row(table, head_stride, head, origin, COUNT, STEP, N, HEADS, LANES)
    if STEP == 2:
        entries, _ = tl.split(tl.reshape(entries, (entries.shape[0], LANES, 2)))
    return entries


@triton.jit
def _table_pieces(table, head_stride, head, origin, ROTARY: tl.constexpr, DISTANCE: tl.constexpr,
                  ENTRIES: tl.constexpr, STEP: tl.constexpr, BY_GATHER: tl.constexpr, HALVES: tl.constexpr,
                  N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """Returns the entry for each lane of the two pieces. A row has ENTRIES of them: ROTARY, or half of that."""
    if BY_GATHER:
        first = _row(table, head_stride, head, origin, ENTRIES, STEP, N, HEADS, LANES)
        if ENTRIES < ROTARY or STEP > 1:
            columns = tl.arange(0, LANES).to(tl.float32)[None, :]
            if ENTRIES < ROTARY:
                columns = (columns - DISTANCE * _is_second(DISTANCE, LANES)) * (0.5 if DISTANCE == 1 else 1.0)
            first = _gathered(first, columns * STEP)
    elif HALVES:
        first = _entries(table, head_stride, head, origin, DISTANCE, STEP, N, HEADS, LANES)
    elif ENTRIES == ROTARY:
        first = _entries(table, head_stride, head, origin, ROTARY, STEP, N, HEADS, LANES)
    else:
        half = _entries(table, head_stride, head, origin, ENTRIES, STEP, N, HEADS, LANES // 2)
        first = tl.reshape(tl.join(half, half), (half.shape[0], LANES))
    second = first
    if HALVES and ENTRIES == ROTARY:
        second = _entries(table + DISTANCE * STEP, head_stride, head, origin, DISTANCE, STEP, N, HEADS, LANES)
    return first, second


@triton.jit
def factors(cos, sin, table_batch, table_token, table_head, sample, position, positions, head, origin,
            ROTARY: tl.constexpr, DISTANCE: tl.constexpr, ENTRIES: tl.constexpr, STEP: tl.constexpr,
            BY_GATHER: tl.constexpr, TRANSPOSED: tl.constexpr, HALVES: tl.constexpr,
            N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """Returns what multiplies each lane of the two pieces, what multiplies its partner, and 1.0 where it turns.

    The table has `positions` rows. A token outside them reads the nearest, and gets the factors 1 and 0.
    """
    row = tl.minimum(tl.maximum(position, 0), positions - 1)
    start = sample * table_batch + row * table_token
    first_cos, second_cos = _table_pieces(cos + start, table_head, head, origin,
                                          ROTARY, DISTANCE, ENTRIES, STEP, BY_GATHER, HALVES, N, HEADS, LANES)
    first_sin, second_sin = _table_pieces(sin + start, table_head, head, origin,
                                          ROTARY, DISTANCE, ENTRIES, STEP, BY_GATHER, HALVES, N, HEADS, LANES)
    turning = tl.where(columns_below(DISTANCE if HALVES else ROTARY, LANES), 1.0, 0.0)
    turning *= tl.where(row == position, 1.0, 0.0)
    if HALVES:
        first_sin, second_sin = first_sin * turning * -1.0, second_sin * turning
        if TRANSPOSED:
            first_sin, second_sin = second_sin, first_sin
    else:
        first_sin *= 2.0 * _is_second(DISTANCE, LANES) - 1.0
        if TRANSPOSED:
            first_sin = _partners(first_sin, DISTANCE, BY_GATHER)
        first_sin *= turning
    still = 1.0 - turning
    return first_cos * turning + still, second_cos * turning + still, first_sin, second_sin, turning


@triton.jit
def turned(first, second, first_cos, second_cos, first_sin, second_sin, turning,
           DISTANCE: tl.constexpr, BY_GATHER: tl.constexpr, HALVES: tl.constexpr, NORM: tl.constexpr):
    if HALVES:
        new_first, new_second = first * first_cos + second * first_sin, second * second_cos + first * second_sin
    else:
        new_first, new_second = first * first_cos + _partners(first, DISTANCE, BY_GATHER) * first_sin, second
    if NORM is None:  # Zero times an infinite partner is NaN. After a norm, that head is spoilt already.
        new_first = tl.where(turning > 0, new_first, first)
        if HALVES:
            new_second = tl.where(turning > 0, new_second, second)
    return new_first, new_second
