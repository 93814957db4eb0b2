"""Forward of the adaptive norms, modulation and gated residuals:

    summed = x + gate * branch                                   (with a branch; rounded as it is stored)
    out = (norm(summed) * weight + bias) * (1 + scale) + shift

An absent operand or output is None, and its terms compile away.
"""

import triton
import triton.language as tl

from fused_ops.kernels.rounding import as_stored
from fused_ops.kernels.rows.statistics import average, finished, merge_piece, partial_sums, row_sums, squares_about
from fused_ops.kernels.rows.tiles import (
    LAYER,
    first_column,
    load_operand,
    load_strided,
    load_vector,
    locate,
    store_statistic,
    store_tile,
)


@triton.jit
def _read(x, x_batch, x_row, x_col, branch, branch_batch, branch_row, gate, gate_batch, gate_row, held_gate,
          sample, row, live, cols, H: tl.constexpr, NORM: tl.constexpr, EVICT: tl.constexpr, BY_CASTING: tl.constexpr):
    piece = load_strided(x, x_batch, x_row, x_col, sample, row, live, cols, H, EVICT)
    if branch is not None:
        added = load_operand(branch, branch_batch, branch_row, sample, row, live, cols, H, EVICT)
        if held_gate is not None:
            added *= held_gate
        elif gate is not None:
            added *= load_operand(gate, gate_batch, gate_row, sample, row, live, cols, H, EVICT)
        piece += added
        if NORM is not None:
            piece = as_stored(piece, x.dtype.element_ty, BY_CASTING)
    return piece


@triton.jit
def _modulation(scale, scale_batch, scale_row, shift, shift_batch, shift_row, weight, bias,
                sample, row, live, cols, H: tl.constexpr, EVICT: tl.constexpr):
    """Returns the gain and offset that take a normalised piece to the output."""
    gain = 1.0 + load_operand(scale, scale_batch, scale_row, sample, row, live, cols, H, EVICT)
    offset = load_operand(shift, shift_batch, shift_row, sample, row, live, cols, H, EVICT)
    if bias is not None:
        offset += gain * load_vector(bias, 0, cols, H, 0.0)
    if weight is not None:
        gain *= load_vector(weight, 0, cols, H, 1.0)
    return gain, offset


@triton.jit
def _write(out, piece, mean, rstd, gain, offset, token, live, cols, H: tl.constexpr, NORM: tl.constexpr):
    if NORM == LAYER:
        piece -= mean[:, None]
    if NORM is not None:
        piece *= rstd[:, None]
    store_tile(out, piece * gain + offset, token, live, cols, H)


@triton.jit(do_not_specialize=["seq", "chunks", "chunk_rows", "tasks"])
def on_chip_forward(
    x, branch, gate, scale, shift, weight, bias, out, summed, means, rstds,
    x_batch, x_row, branch_batch, branch_row, gate_batch, gate_row, scale_batch, scale_row, shift_batch, shift_row,
    seq, chunks, chunk_rows, tasks, origin, eps,
    H: tl.constexpr, NORM: tl.constexpr, ROWS: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
    COLUMN_BLOCKS: tl.constexpr, HOLD: tl.constexpr, STAGES: tl.constexpr, EVICT: tl.constexpr,
    THREADS: tl.constexpr, ONE_TILE: tl.constexpr, HOLD_GATE: tl.constexpr, BY_CASTING: tl.constexpr,
):
    """Reads its input once. A norm holds a row as two power-of-two pieces, HEAD + TAIL >= H, to idle few lanes.

    Where a tile may have any width, TAIL is 0.
    With no norm, columns are independent: TAIL is 0, and the row is shared out in COLUMN_BLOCKS blocks.
    With ONE_TILE for each program, both loops compile away, and free the registers that they would hold.
    """
    program = tl.program_id(0)
    for task in range(program, program + 1 if ONE_TILE else tasks, 1 if ONE_TILE else tl.num_programs(0)):
        sample, first, count = locate(task // COLUMN_BLOCKS, seq, chunks, chunk_rows)
        col = first_column(task, origin, COLUMN_BLOCKS, HEAD)
        head_cols = col + tl.arange(0, HEAD)
        if TAIL > 0:
            tail_cols = (col + HEAD) + tl.arange(0, TAIL)
        if HOLD:
            head_gain, head_offset = _modulation(scale, scale_batch, None, shift, shift_batch, None, weight, bias,
                                                 sample, first, None, head_cols, H, EVICT)
            if TAIL > 0:
                tail_gain, tail_offset = _modulation(scale, scale_batch, None, shift, shift_batch, None, weight, bias,
                                                     sample, first, None, tail_cols, H, EVICT)
        held_gate = None
        if HOLD_GATE and (gate is not None and gate_row is None):
            held_gate = load_vector(gate, sample * gate_batch, head_cols, H, 0.0)

        for done in tl.range(0, ROWS if ONE_TILE else count, ROWS, num_stages=STAGES):
            row = first + done
            token = sample * seq + row
            live = tl.arange(0, ROWS) < count - done
            head = _read(x, x_batch, x_row, 1, branch, branch_batch, branch_row, gate, gate_batch, gate_row,
                         held_gate, sample, row, live, head_cols, H, NORM, EVICT, BY_CASTING)
            if TAIL > 0:
                tail = _read(x, x_batch, x_row, 1, branch, branch_batch, branch_row, gate, gate_batch, gate_row,
                             None, sample, row, live, tail_cols, H, NORM, EVICT, BY_CASTING)
                store_tile(summed, tail, token, live, tail_cols, H)
            store_tile(summed, head, token, live, head_cols, H)

            mean = tl.zeros((ROWS,), tl.float32)
            rstd = mean
            if NORM == LAYER:
                total = partial_sums(head, x, THREADS)
                if TAIL > 0:
                    total += partial_sums(tail, x, THREADS)
                mean = average(finished(total, THREADS), H)
            if NORM is not None:
                squares = partial_sums(squares_about(head, mean, H, H < HEAD), x, THREADS)
                if TAIL > 0:
                    squares += partial_sums(squares_about(tail, mean, H - HEAD, H < HEAD + TAIL), x, THREADS)
                rstd = tl.rsqrt(finished(squares, THREADS) * (1.0 / H) + eps)

            if out is not None:
                if not HOLD:
                    head_gain, head_offset = _modulation(scale, scale_batch, scale_row, shift, shift_batch, shift_row,
                                                         weight, bias, sample, row, live, head_cols, H, EVICT)
                _write(out, head, mean, rstd, head_gain, head_offset, token, live, head_cols, H, NORM)
                if TAIL > 0:
                    if not HOLD:
                        tail_gain, tail_offset = _modulation(scale, scale_batch, scale_row, shift, shift_batch,
                                                             shift_row, weight, bias, sample, row, live, tail_cols,
                                                             H, EVICT)
                    _write(out, tail, mean, rstd, tail_gain, tail_offset, token, live, tail_cols, H, NORM)
            store_statistic(means, mean, token, live)
            store_statistic(rstds, rstd, token, live)


# `seq` stays specialised: a transposed x is read along it, in vectors only if it is a multiple of 16.
@triton.jit(do_not_specialize=["chunks", "tasks"])
def looping_forward(
    x, branch, gate, scale, shift, weight, bias, out, summed, means, rstds,
    x_batch, x_row, branch_batch, branch_row, gate_batch, gate_row, scale_batch, scale_row, shift_batch, shift_row,
    x_col, seq, chunks, tasks, eps,
    H: tl.constexpr, NORM: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, EVICT: tl.constexpr,
    BY_CASTING: tl.constexpr,
):
    """It serves rows too wide for the chip, and a transposed x, in one pass over H for statistics and one to write."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        sample, row, count = locate(task, seq, chunks, ROWS)
        token = sample * seq + row
        live = tl.arange(0, ROWS) < count

        mean = tl.zeros((ROWS,), tl.float32)
        rstd = mean
        if NORM is not None:
            squares = tl.zeros((ROWS,), tl.float32)
            for col in range(0, H, BLOCK):
                piece = _read(x, x_batch, x_row, x_col, branch, branch_batch, branch_row, gate, gate_batch, gate_row,
                              None, sample, row, live, col + tl.arange(0, BLOCK), H, NORM, "", BY_CASTING)
                if NORM == LAYER:
                    mean, squares = merge_piece(mean, squares, col, piece, tl.minimum(H - col, BLOCK), H % BLOCK > 0)
                else:
                    squares += row_sums(piece * piece)
            rstd = tl.rsqrt(squares * (1.0 / H) + eps)
            store_statistic(means, mean, token, live)
            store_statistic(rstds, rstd, token, live)

        for col in range(0, H, BLOCK):
            cols = col + tl.arange(0, BLOCK)
            piece = _read(x, x_batch, x_row, x_col, branch, branch_batch, branch_row, gate, gate_batch, gate_row,
                          None, sample, row, live, cols, H, NORM, EVICT, BY_CASTING)
            store_tile(summed, piece, token, live, cols, H)
            if out is not None:
                gain, offset = _modulation(scale, scale_batch, scale_row, shift, shift_batch, shift_row, weight, bias,
                                           sample, row, live, cols, H, EVICT)
                _write(out, piece, mean, rstd, gain, offset, token, live, cols, H, NORM)
