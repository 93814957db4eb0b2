"""Normalises the heads of one or two streams, joins the streams, and turns the heads by a table's angles."""

import triton
import triton.language as tl

from fused_ops.kernels.norm_rope.heads import (
    centred,
    first_task,
    load_heads,
    statistic_lanes,
    store_heads,
    together,
    totals,
)
from fused_ops.kernels.norm_rope.rotation import factors, turned
from fused_ops.kernels.rows.statistics import average
from fused_ops.kernels.rows.tiles import LAYER, locate, store_statistic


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
    STEP: tl.constexpr, BY_GATHER: tl.constexpr, STAGES: tl.constexpr, ONE_TOKEN: tl.constexpr,
):
    """The stream `last` may be absent. A task is a chunk of one sample's tokens, in one stream.

    A stream's head stride is None if its heads lie end to end, so that the compiler knows that they do.
    With ONE_TOKEN for each program, the loops compile away, and free the registers that they would hold.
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
                        cos, sin, table_batch, table_token, None, sample, row - start, positions, 0, origin,
                        ROTARY, DISTANCE, ENTRIES, STEP, BY_GATHER, False, HALVES, N, HEADS, LANES)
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
                    if weight is not None:
                        first, second = first * first_gain, second * second_gain
                    if bias is not None:
                        first, second = first + first_offset, second + second_offset
                    if cos is not None:
                        if table_head is not None:
                            first_cos, second_cos, first_sin, second_sin, turning = factors(
                                cos, sin, table_batch, table_token, table_head, sample, row - start, positions, head,
                                origin, ROTARY, DISTANCE, ENTRIES, STEP, BY_GATHER, False, HALVES, N, HEADS, LANES)
                        first, second = turned(first, second, first_cos, second_cos, first_sin, second_sin, turning,
                                               DISTANCE, BY_GATHER, HALVES, NORM)
                    store_heads(out + token * (N * D), D, first, second, head, origin, N, D, SPLIT)
