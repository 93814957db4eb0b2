"""Forward of modulation and of the gated residual, for a result that lies in memory as [batch, H, seq].

Its tiles are transposed too: their lanes are neighbouring tokens. So a transposed stream passes straight through.
"""

import triton
import triton.language as tl

from fused_ops.kernels.rounding import narrow, widen
from fused_ops.kernels.rows.tiles import first_column, locate


@triton.jit
def _load(pointer, batch_stride, row_stride, col_stride, sample, row, cols, inside,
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
def _store(pointer, tile, seq, sample, row, cols, inside, H: tl.constexpr):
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
            tile = _load(x, x_batch, x_row, x_col, sample, row, cols, inside, H, EVICT)
            if branch is not None:
                added = _load(branch, branch_batch, branch_row, branch_col, sample, row, cols, inside, H, EVICT)
                tile += added * _load(gate, gate_batch, gate_row, 1, sample, row, cols, inside, H, EVICT)
                _store(summed, tile, seq, sample, row, cols, inside, H)
            else:
                gain = 1.0 + _load(scale, scale_batch, scale_row, 1, sample, row, cols, inside, H, EVICT)
                tile = tile * gain + _load(shift, shift_batch, shift_row, 1, sample, row, cols, inside, H, EVICT)
                _store(out, tile, seq, sample, row, cols, inside, H)
