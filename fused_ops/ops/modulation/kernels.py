"""The kernels of the adaptive norms, modulation and gated residuals, which all compute one formula:

    summed = x + gate * branch                                   (with a branch; rounded as it is stored)
    out = (norm(summed) * weight + bias) * (1 + scale) + shift

An absent operand or output is None, and its terms compile away.
"""

import triton
import triton.language as tl

from fused_ops.kernels.rounding import as_stored, narrow, widen
from fused_ops.kernels.statistics import (
    add_rows,
    average,
    both_finished,
    finished,
    merge_piece,
    partial_sums,
    row_sums,
    squares_about,
)
from fused_ops.kernels.tiles import (
    LAYER,
    first_column,
    load_operand,
    load_statistic,
    load_strided,
    load_vector,
    locate,
    store_statistic,
    store_tile,
)

# Forward


@triton.jit
def _load(x, x_batch, x_row, x_col, branch, branch_batch, branch_row, gate, gate_batch, gate_row, held_gate,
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
            head = _load(x, x_batch, x_row, 1, branch, branch_batch, branch_row, gate, gate_batch, gate_row,
                         held_gate, sample, row, live, head_cols, H, NORM, EVICT, BY_CASTING)
            if TAIL > 0:
                tail = _load(x, x_batch, x_row, 1, branch, branch_batch, branch_row, gate, gate_batch, gate_row,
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
                piece = _load(x, x_batch, x_row, x_col, branch, branch_batch, branch_row, gate, gate_batch, gate_row,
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
            piece = _load(x, x_batch, x_row, x_col, branch, branch_batch, branch_row, gate, gate_batch, gate_row,
                          None, sample, row, live, cols, H, NORM, EVICT, BY_CASTING)
            store_tile(summed, piece, token, live, cols, H)
            if out is not None:
                gain, offset = _modulation(scale, scale_batch, scale_row, shift, shift_batch, shift_row, weight, bias,
                                           sample, row, live, cols, H, EVICT)
                _write(out, piece, mean, rstd, gain, offset, token, live, cols, H, NORM)


# Forward of modulation and of the gated residual, for a result that lies in memory as [batch, H, seq].
# Its tiles are transposed too: their lanes are neighbouring tokens. So a transposed stream passes straight through.


@triton.jit
def _load_transposed(pointer, batch_stride, row_stride, col_stride, sample, row, cols, inside,
                     H: tl.constexpr, EVICT: tl.constexpr):
    """Returns a float32 tile, or something that broadcasts to one. An absent operand reads as zero."""
    if pointer is None:
        tile = tl.full((), 0.0, tl.float32)
    elif row_stride is None:
        tile = widen(tl.load(pointer + sample * batch_stride + cols, cols < H, other=0.0))[:, None]
    else:
        start = pointer + (sample * batch_stride + row * row_stride)
        offsets = cols[:, None] * col_stride + tl.arange(0, inside.shape[1])[None, :] * row_stride
        tile = widen(tl.load(start + offsets, inside, other=0.0, eviction_policy=EVICT))
    return tile


@triton.jit
def _store_transposed(pointer, tile, seq, sample, row, cols, inside, H: tl.constexpr):
    start = pointer + (sample * H * seq + row)
    offsets = cols[:, None] * seq + tl.arange(0, inside.shape[1])[None, :]
    tl.store(start + offsets, narrow(tile, pointer.dtype.element_ty), inside)


# `seq` and `chunk_rows` stay specialised: tokens move in vectors only if those are multiples of 16.
@triton.jit(do_not_specialize=["chunks", "tasks"])
def transposed_forward(
    x, branch, gate, scale, shift, weight, bias, out, summed, means, rstds,
    x_batch, x_row, branch_batch, branch_row, gate_batch, gate_row, scale_batch, scale_row, shift_batch, shift_row,
    x_col, branch_col, seq, chunks, chunk_rows, tasks, origin,
    H: tl.constexpr, ROWS: tl.constexpr, HEAD: tl.constexpr, COLUMN_BLOCKS: tl.constexpr, STAGES: tl.constexpr,
    EVICT: tl.constexpr, ONE_TILE: tl.constexpr,
):
    """It takes the same pointers as `on_chip_forward`. It writes `summed` if there is a branch, or else `out`."""
    program = tl.program_id(0)
    for task in range(program, program + 1 if ONE_TILE else tasks, 1 if ONE_TILE else tl.num_programs(0)):
        sample, first, count = locate(task // COLUMN_BLOCKS, seq, chunks, chunk_rows)
        cols = first_column(task, origin, COLUMN_BLOCKS, HEAD) + tl.arange(0, HEAD)
        for done in tl.range(0, ROWS if ONE_TILE else count, ROWS, num_stages=STAGES):
            row = first + done
            inside = (cols[:, None] < H) & (tl.arange(0, ROWS)[None, :] < count - done)
            tile = _load_transposed(x, x_batch, x_row, x_col, sample, row, cols, inside, H, EVICT)
            if branch is not None:
                added = _load_transposed(branch, branch_batch, branch_row, branch_col,
                                         sample, row, cols, inside, H, EVICT)
                tile += added * _load_transposed(gate, gate_batch, gate_row, 1, sample, row, cols, inside, H, EVICT)
                _store_transposed(summed, tile, seq, sample, row, cols, inside, H)
            else:
                gain = 1.0 + _load_transposed(scale, scale_batch, scale_row, 1, sample, row, cols, inside, H, EVICT)
                tile = tile * gain + _load_transposed(shift, shift_batch, shift_row, 1,
                                                      sample, row, cols, inside, H, EVICT)
                _store_transposed(out, tile, seq, sample, row, cols, inside, H)


# Backward. `x` is what was normalised, and `centred` that less its mean. The normalised value, centred * rstd, is
# never formed: every term that needs rstd also has dy, so `scaled`, which is dy * rstd, brings it to all in one pass.
# Gradients of x's size are written in place. For the others each part of a sample writes one float32 row of partial
# sums, and `column_sums` adds those up. A gradient that is not wanted is None.


@triton.jit
def _read(d_out, d_out_batch, d_out_row, x, x_batch, x_row, x_col, mean, sample, row, live, cols,
          H: tl.constexpr, NORM: tl.constexpr, EVICT: tl.constexpr):
    dy = load_operand(d_out, d_out_batch, d_out_row, sample, row, live, cols, H, EVICT)
    if x is None:
        centred = tl.full((), 0.0, tl.float32)
    else:
        centred = load_strided(x, x_batch, x_row, x_col, sample, row, live, cols, H, EVICT)
    if NORM == LAYER:
        centred -= mean
    return dy, centred


@triton.jit
def _scaled(dy, rstd, NORM: tl.constexpr):
    if NORM is not None:
        dy *= rstd
    return dy


@triton.jit
def _gain(scale, scale_batch, scale_row, weight, sample, row, live, cols, H: tl.constexpr):
    factor = 1.0 + load_operand(scale, scale_batch, scale_row, sample, row, live, cols, H, "")
    return factor, factor * load_vector(weight, 0, cols, H, 1.0)


@triton.jit
def _through_norm(direct, centred, rstd, level, slope, H: tl.constexpr, NORM: tl.constexpr):
    """`direct` is x's gradient if the statistics were fixed. `level` and `slope` sum it, and direct * centred."""
    if NORM == LAYER:
        direct -= (level * (1.0 / H))[:, None]
    if NORM is not None:
        direct -= centred * (slope[:, None] * rstd * (rstd * (1.0 / H)))
    return direct


@triton.jit
def _stream_gradients(dx, gate_sum, held_gate, d_summed, d_summed_batch, d_summed_row, branch, branch_batch, branch_row,
                      gate, gate_batch, gate_row, d_x, d_branch, d_gate, sample, row, token, live, cols,
                      H: tl.constexpr, EVICT: tl.constexpr):
    if d_summed is not None:
        dx += load_operand(d_summed, d_summed_batch, d_summed_row, sample, row, live, cols, H, EVICT)
    if d_gate is not None:
        product = dx * load_operand(branch, branch_batch, branch_row, sample, row, live, cols, H, EVICT)
        if gate_row is None:
            gate_sum = add_rows(gate_sum, product)
        else:
            store_tile(d_gate, product, token, live, cols, H)
    store_tile(d_x, dx, token, live, cols, H)
    if d_branch is not None:
        if held_gate is not None:
            dx *= held_gate
        elif gate is not None:
            dx *= load_operand(gate, gate_batch, gate_row, sample, row, live, cols, H, EVICT)
        store_tile(d_branch, dx, token, live, cols, H)
    return gate_sum


@triton.jit
def _modulation_gradients(dy, centred, rstd, factor, dy_sum, dy_x_sum, bias_sum, scale_row, weight, bias,
                          d_scale, d_shift, d_weight, d_bias, token, live, cols,
                          H: tl.constexpr, NORM: tl.constexpr, SHIFT_PER_TOKEN: tl.constexpr):
    """While scale is the same for every row, the sums of dy and scaled * centred give all four gradients."""
    if SHIFT_PER_TOKEN:
        store_tile(d_shift, dy, token, live, cols, H)
    # A sum is kept only if a gradient reads it: Triton-Ascend 3.2.0 aborts on one that nothing reads.
    FOR_THE_BIAS: tl.constexpr = d_bias is not None or (bias is not None and d_scale is not None)
    if (FOR_THE_BIAS and scale_row is None) or (d_shift is not None and not SHIFT_PER_TOKEN):
        dy_sum = add_rows(dy_sum, dy)
    scaled = _scaled(dy, rstd, NORM)  # only now, so that it can take dy's place on chip
    if scale_row is None:
        if d_scale is not None or d_weight is not None:
            dy_x_sum = add_rows(dy_x_sum, scaled * centred)
    else:
        of_scale = scaled * centred * load_vector(weight, 0, cols, H, 1.0)
        if bias is not None:
            of_scale += dy * load_vector(bias, 0, cols, H, 0.0)
        store_tile(d_scale, of_scale, token, live, cols, H)
        if d_weight is not None:
            dy_x_sum = add_rows(dy_x_sum, scaled * centred * factor)
        if d_bias is not None:
            bias_sum = add_rows(bias_sum, dy * factor)
    return dy_sum, dy_x_sum, bias_sum


@triton.jit
def _store_partial(pointer, sums, part, cols, H: tl.constexpr):
    if pointer is not None:
        tl.store(pointer + tl.cast(part, tl.int64) * H + cols[None, :], sums, cols[None, :] < H)


@triton.jit
def _store_partials(dy_sum, dy_x_sum, bias_sum, gate_sum, scale, scale_batch, scale_row, gate_row, weight, bias,
                    d_gate, d_scale, d_shift, d_weight, d_bias, sample, part, cols,
                    H: tl.constexpr, SHIFT_PER_TOKEN: tl.constexpr):
    dy_total = tl.sum(dy_sum, 0)[None, :]
    dy_x_total = tl.sum(dy_x_sum, 0)[None, :]
    if gate_row is None:
        _store_partial(d_gate, tl.sum(gate_sum, 0)[None, :], part, cols, H)
    if not SHIFT_PER_TOKEN:
        _store_partial(d_shift, dy_total, part, cols, H)
    if scale_row is None:
        scale_total = dy_x_total * load_vector(weight, 0, cols, H, 1.0)
        if bias is not None:
            scale_total += dy_total * load_vector(bias, 0, cols, H, 0.0)
        _store_partial(d_scale, scale_total, part, cols, H)
        factor = 1.0 + load_vector(scale, sample * scale_batch, cols, H, 0.0)
        _store_partial(d_weight, dy_x_total * factor, part, cols, H)
        _store_partial(d_bias, dy_total * factor, part, cols, H)
    else:
        _store_partial(d_weight, dy_x_total, part, cols, H)
        _store_partial(d_bias, tl.sum(bias_sum, 0)[None, :], part, cols, H)


@triton.jit
def _empty_sums(ROWS: tl.constexpr, COLS: tl.constexpr):
    zeros = tl.zeros((ROWS, COLS), tl.float32)
    return zeros, zeros, zeros, zeros


@triton.jit(do_not_specialize=["seq", "chunks", "chunk_rows", "tasks"])
def on_chip_backward(
    d_out, d_summed, x, branch, gate, scale, weight, bias, means, rstds,
    d_x, d_branch, d_gate, d_scale, d_shift, d_weight, d_bias,
    d_out_batch, d_out_row, d_summed_batch, d_summed_row, x_batch, x_row, branch_batch, branch_row,
    gate_batch, gate_row, scale_batch, scale_row,
    seq, chunks, chunk_rows, tasks, origin,
    H: tl.constexpr, NORM: tl.constexpr, SHIFT_PER_TOKEN: tl.constexpr, ROWS: tl.constexpr, HEAD: tl.constexpr,
    TAIL: tl.constexpr, COLUMN_BLOCKS: tl.constexpr, HOLD: tl.constexpr, STAGES: tl.constexpr, EVICT: tl.constexpr,
    THREADS: tl.constexpr, HOLD_GATE: tl.constexpr, SUM_ROWS: tl.constexpr,
):
    """It is tiled as `on_chip_forward` is. The column sums stay on chip for a whole part."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        part = task // COLUMN_BLOCKS
        sample, first, count = locate(part, seq, chunks, chunk_rows)
        col = first_column(task, origin, COLUMN_BLOCKS, HEAD)
        head_cols = col + tl.arange(0, HEAD)
        head_dy_sum, head_dy_x_sum, head_bias_sum, head_gate_sum = _empty_sums(SUM_ROWS, HEAD)
        if HOLD:
            head_factor, head_gain = _gain(scale, scale_batch, None, weight, sample, first, None, head_cols, H)
        held_gate = None
        if HOLD_GATE and (gate is not None and gate_row is None):
            held_gate = load_vector(gate, sample * gate_batch, head_cols, H, 0.0)
        if TAIL > 0:
            tail_cols = (col + HEAD) + tl.arange(0, TAIL)
            tail_dy_sum, tail_dy_x_sum, tail_bias_sum, tail_gate_sum = _empty_sums(SUM_ROWS, TAIL)
            if HOLD:
                tail_factor, tail_gain = _gain(scale, scale_batch, None, weight, sample, first, None, tail_cols, H)

        for done in tl.range(0, count, ROWS, num_stages=STAGES):
            row = first + done
            token = sample * seq + row
            live = tl.arange(0, ROWS) < count - done
            mean = load_statistic(means, token, live)
            rstd = load_statistic(rstds, token, live)
            head_dy, head_x = _read(d_out, d_out_batch, d_out_row, x, x_batch, x_row, 1, mean,
                                    sample, row, live, head_cols, H, NORM, EVICT)
            if not HOLD:
                head_factor, head_gain = _gain(scale, scale_batch, scale_row, weight, sample, row, live, head_cols, H)
            if TAIL > 0:
                tail_dy, tail_x = _read(d_out, d_out_batch, d_out_row, x, x_batch, x_row, 1, mean,
                                        sample, row, live, tail_cols, H, NORM, EVICT)
                if not HOLD:
                    tail_factor, tail_gain = _gain(scale, scale_batch, scale_row, weight,
                                                   sample, row, live, tail_cols, H)

            head_dy_sum, head_dy_x_sum, head_bias_sum = _modulation_gradients(
                head_dy, head_x, rstd, head_factor, head_dy_sum, head_dy_x_sum, head_bias_sum, scale_row,
                weight, bias, d_scale, d_shift, d_weight, d_bias, token, live, head_cols, H, NORM, SHIFT_PER_TOKEN)
            head_direct = _scaled(head_dy, rstd, NORM) * head_gain
            level = tl.zeros((ROWS,), tl.float32)
            slope = level
            if NORM is not None:
                level = partial_sums(head_direct, x, THREADS)
                slope = partial_sums(head_direct * head_x, x, THREADS)
            if TAIL > 0:
                tail_dy_sum, tail_dy_x_sum, tail_bias_sum = _modulation_gradients(
                    tail_dy, tail_x, rstd, tail_factor, tail_dy_sum, tail_dy_x_sum, tail_bias_sum, scale_row,
                    weight, bias, d_scale, d_shift, d_weight, d_bias, token, live, tail_cols, H, NORM,
                    SHIFT_PER_TOKEN)
                tail_direct = _scaled(tail_dy, rstd, NORM) * tail_gain
                level += partial_sums(tail_direct, x, THREADS)
                slope += partial_sums(tail_direct * tail_x, x, THREADS)
            if NORM == LAYER:
                level, slope = both_finished(level, slope, THREADS)
            else:
                slope = finished(slope, THREADS)

            if TAIL > 0:
                tail_gate_sum = _stream_gradients(
                    _through_norm(tail_direct, tail_x, rstd, level, slope, H, NORM), tail_gate_sum, None,
                    d_summed, d_summed_batch, d_summed_row, branch, branch_batch, branch_row,
                    gate, gate_batch, gate_row, d_x, d_branch, d_gate, sample, row, token, live, tail_cols, H, EVICT)
            head_gate_sum = _stream_gradients(
                _through_norm(head_direct, head_x, rstd, level, slope, H, NORM), head_gate_sum, held_gate,
                d_summed, d_summed_batch, d_summed_row, branch, branch_batch, branch_row,
                gate, gate_batch, gate_row, d_x, d_branch, d_gate, sample, row, token, live, head_cols, H, EVICT)

        _store_partials(head_dy_sum, head_dy_x_sum, head_bias_sum, head_gate_sum, scale, scale_batch, scale_row,
                        gate_row, weight, bias, d_gate, d_scale, d_shift, d_weight, d_bias,
                        sample, part, head_cols, H, SHIFT_PER_TOKEN)
        if TAIL > 0:
            _store_partials(tail_dy_sum, tail_dy_x_sum, tail_bias_sum, tail_gate_sum, scale, scale_batch, scale_row,
                            gate_row, weight, bias, d_gate, d_scale, d_shift, d_weight, d_bias,
                            sample, part, tail_cols, H, SHIFT_PER_TOKEN)


@triton.jit(do_not_specialize=["chunks", "tasks"])
def looping_backward(
    d_out, d_summed, x, branch, gate, scale, weight, bias, means, rstds,
    d_x, d_branch, d_gate, d_scale, d_shift, d_weight, d_bias,
    d_out_batch, d_out_row, d_summed_batch, d_summed_row, x_batch, x_row, branch_batch, branch_row,
    gate_batch, gate_row, scale_batch, scale_row,
    x_col, seq, chunks, tasks,
    H: tl.constexpr, NORM: tl.constexpr, SHIFT_PER_TOKEN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    EVICT: tl.constexpr,
):
    """It passes over H twice. A part is one tile tall, so tall tiles keep the partial sums small."""
    for part in range(tl.program_id(0), tasks, tl.num_programs(0)):
        sample, row, count = locate(part, seq, chunks, ROWS)
        token = sample * seq + row
        live = tl.arange(0, ROWS) < count
        mean = load_statistic(means, token, live)
        rstd = load_statistic(rstds, token, live)

        level = tl.zeros((ROWS,), tl.float32)
        slope = level
        if NORM is not None:
            for col in range(0, H, BLOCK):
                cols = col + tl.arange(0, BLOCK)
                dy, centred = _read(d_out, d_out_batch, d_out_row, x, x_batch, x_row, x_col, mean,
                                    sample, row, live, cols, H, NORM, "")
                factor, gain = _gain(scale, scale_batch, scale_row, weight, sample, row, live, cols, H)
                if NORM == LAYER:
                    level += row_sums(dy * rstd * gain)
                slope += row_sums(dy * rstd * gain * centred)

        for col in range(0, H, BLOCK):
            cols = col + tl.arange(0, BLOCK)
            dy, centred = _read(d_out, d_out_batch, d_out_row, x, x_batch, x_row, x_col, mean,
                                sample, row, live, cols, H, NORM, EVICT)
            factor, gain = _gain(scale, scale_batch, scale_row, weight, sample, row, live, cols, H)
            dy_sum, dy_x_sum, bias_sum, gate_sum = _empty_sums(ROWS, BLOCK)
            dy_sum, dy_x_sum, bias_sum = _modulation_gradients(
                dy, centred, rstd, factor, dy_sum, dy_x_sum, bias_sum, scale_row, weight, bias,
                d_scale, d_shift, d_weight, d_bias, token, live, cols, H, NORM, SHIFT_PER_TOKEN)
            gate_sum = _stream_gradients(
                _through_norm(_scaled(dy, rstd, NORM) * gain, centred, rstd, level, slope, H, NORM), gate_sum, None,
                d_summed, d_summed_batch, d_summed_row, branch, branch_batch, branch_row,
                gate, gate_batch, gate_row, d_x, d_branch, d_gate, sample, row, token, live, cols, H, EVICT)
            _store_partials(dy_sum, dy_x_sum, bias_sum, gate_sum, scale, scale_batch, scale_row,
                            gate_row, weight, bias, d_gate, d_scale, d_shift, d_weight, d_bias,
                            sample, part, cols, H, SHIFT_PER_TOKEN)
