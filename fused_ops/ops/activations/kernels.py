"""activation(gate) * up, and its gradients. Each activation is gate * share(gate), for a share from 0 to 1.

With None for `up`, it is the activation alone.
"""

import triton
import triton.language as tl

from fused_ops.kernels.math import gaussian, normal_cdf, one_plus_exp, sigmoid
from fused_ops.kernels.tiles import first_column, load_operand, locate, store_strided

# The tanh form of GELU has the share sigmoid(x * (_LINEAR + _CUBIC * x * x)).
_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)
_NORMAL_DENSITY = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 * pi)


@triton.jit
def _share(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        share = sigmoid(x)
    elif ACTIVATION == "gelu":
        share = normal_cdf(x)
    else:
        # The sigmoid's minus sign is folded into the constants, which saves Ascend a pass over the tile.
        share = 1.0 / one_plus_exp(x * (-_LINEAR + -_CUBIC * (x * x)))
    return share


@triton.jit
def _slope_of_share(x, share, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        slope = share - share * share
    elif ACTIVATION == "gelu":
        slope = gaussian(x) * _NORMAL_DENSITY
    else:
        # The limit keeps a zero from meeting an x * x that has overflowed.
        squares = tl.minimum(x * x, 1e30, propagate_nan=tl.PropagateNan.ALL)
        slope = (share - share * share) * (_LINEAR + (3 * _CUBIC) * squares)
    return slope


@triton.jit(do_not_specialize=["seq", "chunks", "chunk_rows", "tasks"])
def gated_forward(
    gate, up, out, gate_batch, gate_row, up_batch, up_row, seq, chunks, chunk_rows, tasks, origin,
    ACTIVATION: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, HEAD: tl.constexpr, COLUMN_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr, EVICT: tl.constexpr, ONE_TILE: tl.constexpr, WRITTEN_ROW: tl.constexpr,
):
    """WRITTEN_ROW is the result's row stride: H, or more if it is the last part of a wider tensor."""
    program = tl.program_id(0)
    for task in range(program, program + 1 if ONE_TILE else tasks, 1 if ONE_TILE else tl.num_programs(0)):
        sample, first, count = locate(task // COLUMN_BLOCKS, seq, chunks, chunk_rows)
        cols = first_column(task, origin, COLUMN_BLOCKS, HEAD) + tl.arange(0, HEAD)
        for done in tl.range(0, ROWS if ONE_TILE else count, ROWS, num_stages=STAGES):
            row = first + done
            live = tl.arange(0, ROWS) < count - done
            x = load_operand(gate, gate_batch, gate_row, sample, row, live, cols, H, EVICT)
            factor = 1.0 if up is None else load_operand(up, up_batch, up_row, sample, row, live, cols, H, EVICT)
            store_strided(out, WRITTEN_ROW, x * _share(x, ACTIVATION) * factor, sample * seq + row, live, cols, H)


@triton.jit(do_not_specialize=["seq", "chunks", "chunk_rows", "tasks"])
def gated_backward(
    d_out, gate, up, d_gate, d_up, d_out_batch, d_out_row, gate_batch, gate_row, up_batch, up_row,
    seq, chunks, chunk_rows, tasks, origin,
    ACTIVATION: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, HEAD: tl.constexpr, COLUMN_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr, EVICT: tl.constexpr, ONE_TILE: tl.constexpr, WRITTEN_ROW: tl.constexpr,
):
    """WRITTEN_ROW is the gradients' row stride: H, or twice that if they are the halves of a packed one."""
    program = tl.program_id(0)
    for task in range(program, program + 1 if ONE_TILE else tasks, 1 if ONE_TILE else tl.num_programs(0)):
        sample, first, count = locate(task // COLUMN_BLOCKS, seq, chunks, chunk_rows)
        cols = first_column(task, origin, COLUMN_BLOCKS, HEAD) + tl.arange(0, HEAD)
        for done in tl.range(0, ROWS if ONE_TILE else count, ROWS, num_stages=STAGES):
            row = first + done
            token = sample * seq + row
            live = tl.arange(0, ROWS) < count - done
            dy = load_operand(d_out, d_out_batch, d_out_row, sample, row, live, cols, H, EVICT)
            x = load_operand(gate, gate_batch, gate_row, sample, row, live, cols, H, EVICT)
            share = _share(x, ACTIVATION)
            if d_gate is not None:
                factor = 1.0 if up is None else load_operand(up, up_batch, up_row, sample, row, live, cols, H, EVICT)
                slope = share + x * _slope_of_share(x, share, ACTIVATION)
                store_strided(d_gate, WRITTEN_ROW, dy * slope * factor, token, live, cols, H)
            store_strided(d_up, WRITTEN_ROW, dy * (x * share), token, live, cols, H)
