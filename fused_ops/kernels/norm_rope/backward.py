"""Backward of `norm_rope`: the transposed rotation, and then the norm's own backward.

For a weight and a bias, each task writes one float32 row of partial sums, and `column_sums` adds those up.
A gradient that is not wanted is None.
"""

import triton
import triton.language as tl

from fused_ops.kernels.norm_rope.heads import (
    first_task,
    load_heads,
    statistic_lanes,
    store_heads,
    together,
    totals,
)
from fused_ops.kernels.norm_rope.rotation import factors, turned
from fused_ops.kernels.rows.tiles import LAYER, load_statistic, locate


@triton.jit
def _normalised(source, x_head, means, rstds, token, head, origin, NORM: tl.constexpr, ACROSS: tl.constexpr,
                N: tl.constexpr, D: tl.constexpr, SPLIT: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr):
    first, second = load_heads(source, x_head, head, origin, N, D, SPLIT, HEADS, LANES)
    at, live = statistic_lanes(token, head, N, HEADS, ACROSS)
    if NORM == LAYER:
        mean = load_statistic(means, at, live)
        first, second = first - mean, second - mean
    rstd = load_statistic(rstds, at, live)
    return first * rstd, second * rstd, rstd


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
    STEP: tl.constexpr, BY_GATHER: tl.constexpr, STAGES: tl.constexpr,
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
                        cos, sin, table_batch, table_token, None, sample, row - start, positions, 0, origin,
                        ROTARY, DISTANCE, ENTRIES, STEP, BY_GATHER, True, HALVES, N, HEADS, LANES)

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
                                    head, origin, ROTARY, DISTANCE, ENTRIES, STEP, BY_GATHER, True, HALVES,
                                    N, HEADS, LANES)
                            first, second = turned(first, second, first_cos, second_cos, first_sin, second_sin,
                                                   turning, DISTANCE, BY_GATHER, HALVES, NORM)
                        if NORM is not None:
                            first_x, second_x, rstd = _normalised(source, x_head, means, rstds, token, head, origin,
                                                                  NORM, ACROSS, N, D, SPLIT, HEADS, LANES)
                        if sweep == 1 and d_weight is not None:
                            first_weight_sum, second_weight_sum = _added(
                                first_weight_sum, second_weight_sum, first * first_x, second * second_x,
                                d_weight, sums_at, head, origin, SPANS_TILES, N, D, SPLIT)
                        if sweep == 1 and d_bias is not None:
                            first_bias_sum, second_bias_sum = _added(
                                first_bias_sum, second_bias_sum, first, second,
                                d_bias, sums_at, head, origin, SPANS_TILES, N, D, SPLIT)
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
                                mean_slope = (slope * (1.0 / COUNT))[:, None]
                                first = (first - first_x * mean_slope) * rstd
                                second = (second - second_x * mean_slope) * rstd
                            written = d_x + (sample * seq + first_row + done) * (N * D)
                            store_heads(written, D, first, second, head, origin, N, D, SPLIT)

            if not SPANS_TILES:
                _store_sums(d_weight, sums_at, first_weight_sum, second_weight_sum, origin, ACROSS, N, D, SPLIT)
                _store_sums(d_bias, sums_at, first_bias_sum, second_bias_sum, origin, ACROSS, N, D, SPLIT)
