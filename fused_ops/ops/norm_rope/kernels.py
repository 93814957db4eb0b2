"""The kernels of `norm_rope`, after the tiles of heads and the rotation that both of them use."""

import triton
import triton.language as tl

from fused_ops.kernels.rounding import narrow, widen
from fused_ops.kernels.statistics import average
from fused_ops.kernels.tiles import LAYER, load_statistic, locate, store_statistic

# Tiles of one token's heads.
# A tile is HEADS heads from `head` on, as two pieces of LANES columns each. The first has the columns below SPLIT,
# and the second the rest, so that partners lie in the same lanes when they are in two halves. Otherwise SPLIT is D, the
# first piece is the whole head, and the second is a scalar zero that compiles away.
# The plan may pass TOKENS neighbouring tokens off as one that has all their heads. Only the table tells them apart.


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
    """Padding, and an absent operand, read as zero. `origin` is as for `tiles.first_column`."""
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


# The rotation turns a tile of heads: each element times a cosine, plus its partner times a signed sine.
# Partners are DISTANCE apart: 1, or half of ROTARY. Halves are the tile's two pieces, and neighbours change places by
# `tl.split` and `tl.join`. The compilers for Atlas A2 and A3 fail on those, but have one instruction for a gather. So
# BY_GATHER, a head is always one piece, and a gather finds its partners and its table entries.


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
def factors(cos, sin, table_batch, table_token, table_head, sample, position, positions, head, origin, gain,
            ROTARY: tl.constexpr, DISTANCE: tl.constexpr, ENTRIES: tl.constexpr, STEP: tl.constexpr,
            ALL_TURN: tl.constexpr, BY_GATHER: tl.constexpr, TRANSPOSED: tl.constexpr, HALVES: tl.constexpr,
            N: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """Returns what multiplies each lane of the two pieces, what multiplies its partner, and 1.0 where it turns.

    The table has `positions` rows. A token outside them reads the nearest, and gets the factors 1 and 0.
    With ALL_TURN, there is no such token, and no lane that stands still.
    With a `gain`, which is one row for a head of one piece, the factors also multiply by it, before they turn.
    """
    row = tl.minimum(tl.maximum(position, 0), positions - 1)
    start = sample * table_batch + row * table_token
    first_cos, second_cos = _table_pieces(cos + start, table_head, head, origin,
                                          ROTARY, DISTANCE, ENTRIES, STEP, BY_GATHER, HALVES, N, HEADS, LANES)
    first_sin, second_sin = _table_pieces(sin + start, table_head, head, origin,
                                          ROTARY, DISTANCE, ENTRIES, STEP, BY_GATHER, HALVES, N, HEADS, LANES)
    if HALVES:
        first_sin *= -1.0
        if TRANSPOSED:
            first_sin, second_sin = second_sin, first_sin
    else:
        signs = 2.0 * _is_second(DISTANCE, LANES) - 1.0
        if gain is not None:
            signs *= _partners(gain, DISTANCE, BY_GATHER)
        first_sin *= signs
        if TRANSPOSED:
            first_sin = _partners(first_sin, DISTANCE, BY_GATHER)
    turning = tl.full((), 1.0, tl.float32)
    if not ALL_TURN:
        turning = tl.where(columns_below(DISTANCE if HALVES else ROTARY, LANES), 1.0, 0.0)
        turning *= tl.where(row == position, 1.0, 0.0)
        still = 1.0 - turning
        first_cos, second_cos = first_cos * turning + still, second_cos * turning + still
        first_sin, second_sin = first_sin * turning, second_sin * turning
    if gain is not None:
        first_cos *= gain
    return first_cos, second_cos, first_sin, second_sin, turning


@triton.jit
def _times(piece, factor):
    """`factor` has one row, or one for each of the piece's heads, or one for each of its tokens."""
    if factor.shape[0] == 1 or factor.shape[0] == piece.shape[0]:
        product = piece * factor
    else:
        by_token = tl.reshape(piece, (factor.shape[0], piece.shape[0] // factor.shape[0], piece.shape[1]))
        product = tl.reshape(by_token * factor[:, None, :], (piece.shape[0], piece.shape[1]))
    return product


@triton.jit
def turned(first, second, first_cos, second_cos, first_sin, second_sin, turning,
           DISTANCE: tl.constexpr, BY_GATHER: tl.constexpr, HALVES: tl.constexpr, NORM: tl.constexpr):
    if HALVES:
        new_first, new_second = first * first_cos + second * first_sin, second * second_cos + first * second_sin
    else:
        new_first = _times(first, first_cos) + _times(_partners(first, DISTANCE, BY_GATHER), first_sin)
        new_second = second
    if NORM is None:  # Zero times an infinite partner is NaN. After a norm, that head is spoilt already.
        new_first = tl.where(turning > 0, new_first, first)
        if HALVES:
            new_second = tl.where(turning > 0, new_second, second)
    return new_first, new_second


# Forward normalises the heads of one or two streams, joins the streams, and turns the heads by a table's angles.


@triton.jit
def _statistics_across_tiles(source, x_head, origin, eps, NORM: tl.constexpr, N: tl.constexpr, D: tl.constexpr,
                             SPLIT: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """It serves a norm across more heads than a tile holds. The heads are read again afterwards."""
    mean = tl.zeros((1,), tl.float32)
    if NORM == LAYER:
        total = tl.zeros((HEADS, LANES), tl.float32)
        for head in range(0, N, HEADS):
            first, second = load_heads(source, x_head, head, origin, N, D, SPLIT, HEADS, LANES)
            total += together(first, second, SPLIT < D)
        mean = average(totals(total, True), N * D)
    squares = tl.zeros((HEADS, LANES), tl.float32)
    for head in range(0, N, HEADS):
        first, second = load_heads(source, x_head, head, origin, N, D, SPLIT, HEADS, LANES)
        if NORM == LAYER:
            first, second = centred(first, second, mean, head, N, D, SPLIT)
        squares += together(first * first, second * second, SPLIT < D)
    return mean, tl.rsqrt(totals(squares, True) * (1.0 / (N * D)) + eps)


@triton.jit(do_not_specialize=["lead_seq", "lead_chunks", "lead_chunk_rows", "last_seq", "last_chunks",
                               "last_chunk_rows", "batch", "start", "positions"])
def norm_rope_forward(
    lead_x, last_x, lead_weight, last_weight, lead_bias, last_bias, cos, sin, out, means, rstds,
    lead_x_batch, lead_x_token, lead_x_head, lead_seq, lead_chunks, lead_chunk_rows,
    last_x_batch, last_x_token, last_x_head, last_seq, last_chunks, last_chunk_rows,
    table_batch, table_token, table_head, batch, start, positions, origin, eps,
    NORM: tl.constexpr, ACROSS: tl.constexpr, N: tl.constexpr, D: tl.constexpr, SPLIT: tl.constexpr,
    HEADS: tl.constexpr, LANES: tl.constexpr, ROTARY: tl.constexpr, DISTANCE: tl.constexpr, ENTRIES: tl.constexpr,
    STEP: tl.constexpr, ALL_TURN: tl.constexpr, BY_GATHER: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr,
    ONE_TOKEN: tl.constexpr, GAIN_IN_TABLE: tl.constexpr,
):
    """The stream `last` may be absent. A task is a chunk of one sample's tokens, in one stream.

    A stream's head stride is None if its heads lie end to end, so that the compiler knows that they do.
    With ONE_TOKEN for each program, the loops compile away, and free the registers that they would hold.
    With GAIN_IN_TABLE, the weight multiplies the table's row, and not every head.
    """
    HALVES: tl.constexpr = SPLIT < D
    SPANS_TILES: tl.constexpr = ACROSS and HEADS < N
    COUNT: tl.constexpr = N * D if ACROSS else D
    WEIGHT_HEAD: tl.constexpr = D if ACROSS else None
    tokens = tl.cast(lead_seq, tl.int64) + last_seq
    for stream in tl.static_range(1 if last_x is None else 2):
        if stream == 0:
            x = lead_x
            weight = lead_weight
            bias = lead_bias
            x_batch, x_token, x_head = lead_x_batch, lead_x_token, D if lead_x_head is None else lead_x_head
            seq, chunks, chunk_rows, joined_at, taken = lead_seq, lead_chunks, lead_chunk_rows, 0, 0
        else:
            x = last_x
            weight = last_weight
            bias = last_bias
            x_batch, x_token, x_head = last_x_batch, last_x_token, D if last_x_head is None else last_x_head
            seq, chunks, chunk_rows, joined_at, taken = last_seq, last_chunks, last_chunk_rows, lead_seq, batch * chunks

        begin, end = first_task(taken), batch * chunks
        for task in range(begin, tl.minimum(end, begin + 1) if ONE_TOKEN else end,
                          1 if ONE_TOKEN else tl.num_programs(0)):
            sample, first_row, count = locate(task, seq, chunks, chunk_rows)
            if not SPANS_TILES:
                first_gain, second_gain = load_heads(weight, WEIGHT_HEAD, 0, origin, N, D, SPLIT, HEADS, LANES)
                first_offset, second_offset = load_heads(bias, WEIGHT_HEAD, 0, origin, N, D, SPLIT, HEADS, LANES)

            for done in tl.range(0, 1 if ONE_TOKEN else count, 1, num_stages=STAGES):
                source = x + (sample * x_batch + (first_row + done) * x_token)
                row = joined_at + first_row + done
                token = sample * tokens + row
                if cos is not None and table_head is None:
                    first_cos, second_cos, first_sin, second_sin, turning = factors(
                        cos, sin, table_batch, table_token * TOKENS, table_token if TOKENS > 1 else None, sample,
                        row - start, positions, 0, origin, first_gain if GAIN_IN_TABLE else None,
                        ROTARY, DISTANCE, ENTRIES, STEP, ALL_TURN, BY_GATHER, False, HALVES, TOKENS, TOKENS, LANES)
                if SPANS_TILES:
                    mean, rstd = _statistics_across_tiles(source, x_head, origin, eps, NORM, N, D, SPLIT, HEADS, LANES)

                for head in range(0, N, HEADS):
                    first, second = load_heads(source, x_head, head, origin, N, D, SPLIT, HEADS, LANES)
                    if SPANS_TILES:
                        first_gain, second_gain = load_heads(weight, D, head, origin, N, D, SPLIT, HEADS, LANES)
                        first_offset, second_offset = load_heads(bias, D, head, origin, N, D, SPLIT, HEADS, LANES)
                    at, live = statistic_lanes(token, head, N, HEADS, ACROSS)
                    if NORM == LAYER:
                        if not SPANS_TILES:
                            mean = average(totals(together(first, second, HALVES), ACROSS), COUNT)
                        first, second = centred(first, second, mean, head, N, D, SPLIT)
                        store_statistic(means, mean, at, live)
                    if NORM is not None:
                        if not SPANS_TILES:
                            squares = totals(together(first * first, second * second, HALVES), ACROSS)
                            rstd = tl.rsqrt(squares * (1.0 / COUNT) + eps)
                        first, second = first * rstd[:, None], second * rstd[:, None]
                        store_statistic(rstds, rstd, at, live)
                    if weight is not None and not GAIN_IN_TABLE:
                        first, second = first * first_gain, second * second_gain
                    if bias is not None:
                        first, second = first + first_offset, second + second_offset
                    if cos is not None:
                        if table_head is not None:
                            first_cos, second_cos, first_sin, second_sin, turning = factors(
                                cos, sin, table_batch, table_token, table_head, sample, row - start, positions, head,
                                origin, None, ROTARY, DISTANCE, ENTRIES, STEP, ALL_TURN, BY_GATHER, False, HALVES,
                                N, HEADS, LANES)
                        first, second = turned(first, second, first_cos, second_cos, first_sin, second_sin, turning,
                                               DISTANCE, BY_GATHER, HALVES, NORM)
                    store_heads(out + token * (N * D), D, first, second, head, origin, N, D, SPLIT)


# Backward is the transposed rotation, and then the norm's own backward.
# For a weight and a bias, each task writes one float32 row of partial sums, and `column_sums` adds those up.
# A gradient that is not wanted is None. As in the adaptive norms, rstd multiplies the incoming gradient, and x is
# only centred, which saves a pass.


@triton.jit
def _saved(source, x_head, means, rstds, token, head, origin, NORM: tl.constexpr, ACROSS: tl.constexpr,
           N: tl.constexpr, D: tl.constexpr, SPLIT: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    """Returns the two pieces of x less its mean, and rstd."""
    first, second = load_heads(source, x_head, head, origin, N, D, SPLIT, HEADS, LANES)
    at, live = statistic_lanes(token, head, N, HEADS, ACROSS)
    if NORM == LAYER:
        mean = load_statistic(means, at, live)
        first, second = first - mean, second - mean
    return first, second, load_statistic(rstds, at, live)


@triton.jit
def _clear(partials, at, origin, N: tl.constexpr, D: tl.constexpr, SPLIT: tl.constexpr, HEADS: tl.constexpr,
           LANES: tl.constexpr):
    if partials is not None:
        zeros = tl.zeros((HEADS, LANES), tl.float32)
        for head in range(0, N, HEADS):
            store_heads(partials + at, D, zeros, zeros, head, origin, N, D, SPLIT)
        tl.debug_barrier()


@triton.jit
def _added(first_sum, second_sum, first, second, partials, at, head, origin, SPANS_TILES: tl.constexpr,
           N: tl.constexpr, D: tl.constexpr, SPLIT: tl.constexpr):
    """Sums that span several tiles are kept in the task's own row of `partials`, and others on chip."""
    if SPANS_TILES:
        old_first, old_second = load_heads(partials + at, D, head, origin, N, D, SPLIT, first.shape[0], first.shape[1])
        store_heads(partials + at, D, old_first + first, old_second + second, head, origin, N, D, SPLIT)
        tl.debug_barrier()
    else:
        first_sum += first
        if SPLIT < D:
            second_sum += second
    return first_sum, second_sum


@triton.jit
def _store_sums(partials, at, first, second, origin, ACROSS: tl.constexpr, N: tl.constexpr, D: tl.constexpr,
                SPLIT: tl.constexpr):
    if partials is not None:
        if ACROSS:
            store_heads(partials + at, D, first, second, 0, origin, N, D, SPLIT)
        else:
            first, second = tl.sum(first, 0)[None, :], tl.sum(second, 0)[None, :]
            store_heads(partials + at, None, first, second, 0, origin, N, D, SPLIT)


@triton.jit(do_not_specialize=["lead_seq", "lead_chunks", "lead_chunk_rows", "last_seq", "last_chunks",
                               "last_chunk_rows", "batch", "start", "positions"])
def norm_rope_backward(
    d_out, lead_x, last_x, lead_weight, last_weight, cos, sin, means, rstds,
    d_lead_x, d_last_x, d_lead_weight, d_last_weight, d_lead_bias, d_last_bias,
    d_out_batch, d_out_token, d_out_head,
    lead_x_batch, lead_x_token, lead_x_head, lead_seq, lead_chunks, lead_chunk_rows,
    last_x_batch, last_x_token, last_x_head, last_seq, last_chunks, last_chunk_rows,
    table_batch, table_token, table_head, batch, start, positions, origin,
    NORM: tl.constexpr, ACROSS: tl.constexpr, N: tl.constexpr, D: tl.constexpr, SPLIT: tl.constexpr,
    HEADS: tl.constexpr, LANES: tl.constexpr, ROTARY: tl.constexpr, DISTANCE: tl.constexpr, ENTRIES: tl.constexpr,
    STEP: tl.constexpr, ALL_TURN: tl.constexpr, BY_GATHER: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr,
):
    """It is tiled as `norm_rope_forward` is."""
    HALVES: tl.constexpr = SPLIT < D
    SPANS_TILES: tl.constexpr = ACROSS and HEADS < N
    COUNT: tl.constexpr = N * D if ACROSS else D
    WEIGHT_HEAD: tl.constexpr = D if ACROSS else None
    tokens = tl.cast(lead_seq, tl.int64) + last_seq
    for stream in tl.static_range(1 if last_x is None else 2):
        if stream == 0:
            x = lead_x
            weight = lead_weight
            d_x = d_lead_x
            d_weight = d_lead_weight
            d_bias = d_lead_bias
            x_batch, x_token, x_head = lead_x_batch, lead_x_token, D if lead_x_head is None else lead_x_head
            seq, chunks, chunk_rows, joined_at, taken = lead_seq, lead_chunks, lead_chunk_rows, 0, 0
        else:
            x = last_x
            weight = last_weight
            d_x = d_last_x
            d_weight = d_last_weight
            d_bias = d_last_bias
            x_batch, x_token, x_head = last_x_batch, last_x_token, D if last_x_head is None else last_x_head
            seq, chunks, chunk_rows, joined_at, taken = last_seq, last_chunks, last_chunk_rows, lead_seq, batch * chunks

        for task in range(first_task(taken), batch * chunks, tl.num_programs(0)):
            sample, first_row, count = locate(task, seq, chunks, chunk_rows)
            sums_at = tl.cast(task, tl.int64) * COUNT
            zeros = tl.zeros((HEADS, LANES), tl.float32)
            first_weight_sum, second_weight_sum, first_bias_sum, second_bias_sum = zeros, zeros, zeros, zeros
            if SPANS_TILES:
                _clear(d_weight, sums_at, origin, N, D, SPLIT, HEADS, LANES)
                _clear(d_bias, sums_at, origin, N, D, SPLIT, HEADS, LANES)
            else:
                first_gain, second_gain = load_heads(weight, WEIGHT_HEAD, 0, origin, N, D, SPLIT, HEADS, LANES)

            for done in tl.range(0, count, 1, num_stages=STAGES):
                source = x + (sample * x_batch + (first_row + done) * x_token)
                row = joined_at + first_row + done
                token = sample * tokens + row
                incoming = d_out + (sample * d_out_batch + row * d_out_token)
                if cos is not None and table_head is None:
                    first_cos, second_cos, first_sin, second_sin, turning = factors(
                        cos, sin, table_batch, table_token * TOKENS, table_token if TOKENS > 1 else None, sample,
                        row - start, positions, 0, origin, None,
                        ROTARY, DISTANCE, ENTRIES, STEP, ALL_TURN, BY_GATHER, True, HALVES, TOKENS, TOKENS, LANES)

                # Sums that span several tiles take a sweep of their own, before the one that writes.
                level_terms, slope_terms = zeros, zeros
                for sweep in tl.static_range(0 if SPANS_TILES and d_x is not None else 1, 2):
                    if SPANS_TILES and sweep == 1:
                        level, slope = totals(level_terms, True), totals(slope_terms, True)
                    for head in range(0, N, HEADS):
                        first, second = load_heads(incoming, D if d_out_head is None else d_out_head, head, origin,
                                                   N, D, SPLIT, HEADS, LANES)
                        if cos is not None:
                            if table_head is not None:
                                first_cos, second_cos, first_sin, second_sin, turning = factors(
                                    cos, sin, table_batch, table_token, table_head, sample, row - start, positions,
                                    head, origin, None, ROTARY, DISTANCE, ENTRIES, STEP, ALL_TURN, BY_GATHER, True,
                                    HALVES, N, HEADS, LANES)
                            first, second = turned(first, second, first_cos, second_cos, first_sin, second_sin,
                                                   turning, DISTANCE, BY_GATHER, HALVES, NORM)
                        if sweep == 1 and d_bias is not None:
                            first_bias_sum, second_bias_sum = _added(
                                first_bias_sum, second_bias_sum, first, second,
                                d_bias, sums_at, head, origin, SPANS_TILES, N, D, SPLIT)
                        if NORM is not None:
                            first_x, second_x, rstd = _saved(source, x_head, means, rstds, token, head, origin,
                                                             NORM, ACROSS, N, D, SPLIT, HEADS, LANES)
                            first, second = first * rstd, second * rstd
                        if sweep == 1 and d_weight is not None:
                            first_weight_sum, second_weight_sum = _added(
                                first_weight_sum, second_weight_sum, first * first_x, second * second_x,
                                d_weight, sums_at, head, origin, SPANS_TILES, N, D, SPLIT)
                        if SPANS_TILES:
                            first_gain, second_gain = load_heads(weight, D, head, origin, N, D, SPLIT, HEADS, LANES)
                        if weight is not None:
                            first, second = first * first_gain, second * second_gain

                        if sweep == 0:
                            if NORM == LAYER:
                                level_terms += together(first, second, HALVES)
                            slope_terms += together(first * first_x, second * second_x, HALVES)
                        elif d_x is not None:
                            if NORM is not None:
                                if not SPANS_TILES:
                                    level = totals(together(first, second, HALVES), ACROSS)
                                    slope = totals(together(first * first_x, second * second_x, HALVES), ACROSS)
                                if NORM == LAYER:
                                    mean_level = (level * (1.0 / COUNT))[:, None]
                                    first, second = first - mean_level, second - mean_level
                                of_x = slope[:, None] * rstd * (rstd * (1.0 / COUNT))
                                first, second = first - first_x * of_x, second - second_x * of_x
                            written = d_x + (sample * seq + first_row + done) * (N * D)
                            store_heads(written, D, first, second, head, origin, N, D, SPLIT)

            if not SPANS_TILES:
                _store_sums(d_weight, sums_at, first_weight_sum, second_weight_sum, origin, ACROSS, N, D, SPLIT)
                _store_sums(d_bias, sums_at, first_bias_sum, second_bias_sum, origin, ACROSS, N, D, SPLIT)
