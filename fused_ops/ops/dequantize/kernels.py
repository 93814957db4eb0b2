"""Decodes the bytes of a weight, and multiplies them by their scales. It needs no float8 type.

The rows are cut into bands of `seq`, which take the place of samples. The last band may be short. Either a band has
one row of scales, or there is one band, and each of its rows has its own.
"""

import triton
import triton.language as tl

from fused_ops.kernels.rounding import widen
from fused_ops.kernels.tiles import first_column, load_statistic, load_stored, load_vector, locate, store_tile


@triton.jit
def _int16(VALUE: tl.constexpr):
    return tl.full((), VALUE, tl.int16)


@triton.jit
def _values_of(codes, FORMAT: tl.constexpr):
    """Moves a float8's bits into a float16, which holds it exactly. No value is then subnormal in float32."""
    if FORMAT == "int8":
        values = codes.to(tl.float32)
    elif FORMAT == "float8_e5m2":  # the upper byte of a float16
        values = (codes.to(tl.int16) << _int16(8)).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        # The sign fills the two top bits. With the second cleared, this is the value divided by 256.
        bits = (codes.to(tl.int16) << _int16(7)) & _int16(~0x4000)
        # Only NaN's seven ones carry into that bit, and so fill the exponent.
        bits = bits | ((bits + _int16(0x80)) & _int16(0x4000))
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def _row_of_scales(scale, start, col, H: tl.constexpr, HEAD: tl.constexpr, SPAN: tl.constexpr):
    """Returns the scales of the HEAD columns from `col` on, in a form that broadcasts to a tile."""
    if SPAN >= HEAD:
        scales = widen(tl.load(scale + start + col // SPAN))
    elif SPAN == 1:
        scales = load_vector(scale, start, col + tl.arange(0, HEAD), H, 1.0)
    else:
        spans = col // SPAN + tl.arange(0, HEAD // SPAN)
        of_spans = widen(tl.load(scale + start + spans, spans < (H + SPAN - 1) // SPAN, other=0.0))
        scales = tl.reshape(tl.broadcast_to(of_spans[:, None], (HEAD // SPAN, SPAN)), (HEAD,))[None, :]
    return scales


@triton.jit
def _times_groups(values, scale, row, live, col, SPAN: tl.constexpr, SCALE_ROW: tl.constexpr):
    """Scales a tile of several rows, each of which holds several spans."""
    ROWS: tl.constexpr = values.shape[0]
    SPANS: tl.constexpr = values.shape[1] // SPAN
    scales = load_stored(scale + row * SCALE_ROW, SCALE_ROW, 1, live, col // SPAN + tl.arange(0, SPANS), SCALE_ROW, "")
    return tl.reshape(tl.reshape(values, (ROWS, SPANS, SPAN)) * widen(scales)[:, :, None], (ROWS, SPANS * SPAN))


@triton.jit(do_not_specialize=["height", "seq", "chunks", "chunk_rows", "tasks"])
def decode_weight(
    codes, scale, out, codes_row, height, seq, chunks, chunk_rows, tasks, origin,
    FORMAT: tl.constexpr, SCALES: tl.constexpr, SPAN: tl.constexpr, SCALE_ROW: tl.constexpr,
    H: tl.constexpr, ROWS: tl.constexpr, HEAD: tl.constexpr, COLUMN_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr, EVICT: tl.constexpr, ONE_TILE: tl.constexpr,
):
    """SCALES is a `plans.Layout`'s kind. Each scale serves SPAN columns, and a row of them has SCALE_ROW."""
    program = tl.program_id(0)
    for task in range(program, program + 1 if ONE_TILE else tasks, 1 if ONE_TILE else tl.num_programs(0)):
        band, first, count = locate(task // COLUMN_BLOCKS, seq, chunks, chunk_rows)
        first += band * seq
        count = tl.minimum(height - first, count).to(tl.int32)
        col = first_column(task, origin, COLUMN_BLOCKS, HEAD)
        cols = col + tl.arange(0, HEAD)
        if SCALES == "bands":
            of_band = _row_of_scales(scale, band * SCALE_ROW, col, H, HEAD, SPAN)
        for done in tl.range(0, ROWS if ONE_TILE else count, ROWS, num_stages=STAGES):
            row = first + done
            live = tl.arange(0, ROWS) < count - done
            values = _values_of(load_stored(codes + row * codes_row, codes_row, 1, live, cols, H, EVICT), FORMAT)
            if SCALES == "bands":
                values *= of_band
            elif SCALES == "rows":
                values *= widen(load_statistic(scale, row, live))
            elif SCALES == "groups" and ROWS > 1:
                values = _times_groups(values, scale, row, live, col, SPAN, SCALE_ROW)
            elif SCALES == "groups":
                values *= _row_of_scales(scale, row * SCALE_ROW, col, H, HEAD, SPAN)
            store_tile(out, values, row, live, cols, H)
