"""Addressing for the row kernels, which see every operand as [batch, seq, H].

A tile is some rows of one sample. It is named by `sample` and `row` (int64 scalars), `live` (which of its rows
exist) and `cols`. An operand comes as a pointer, a batch stride and a row stride; the row stride is None when
one row serves the whole sample. Outputs are contiguous, so `token = sample * seq + row` places them.
"""

import triton
import triton.language as tl

from fused_ops.kernels.rounding import narrow, widen

LAYER = tl.constexpr("layer")


@triton.jit
def locate(part, seq, chunks, chunk_rows):
    """Each sample is cut into `chunks` parts. Returns this part's sample, first row and number of rows."""
    sample = tl.cast(part // chunks, tl.int64)
    first = tl.cast(part % chunks, tl.int64) * chunk_rows
    return sample, first, tl.minimum(seq - first, chunk_rows).to(tl.int32)


@triton.jit
def first_column(task, origin, COLUMN_BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    """`origin` is None, or a run-time zero: Ascend 950's compiler fails on a partial row whose length it knows."""
    col = tl.cast(task % COLUMN_BLOCKS, tl.int32) * BLOCK
    if origin is not None:
        col += origin
    return col


@triton.jit
def _inside(live, cols, H: tl.constexpr):
    mask = cols[None, :] < H
    # A lone row always exists. Its mask would fold to a scalar, which Ascend does not treat as a range.
    if live.shape[0] > 1:
        mask = mask & live[:, None]
    return mask


@triton.jit
def load_stored(start, row_stride, col_stride, live, cols, H: tl.constexpr, EVICT: tl.constexpr):
    """Returns the tile whose first row is at `start`, in the dtype that it has in memory."""
    offsets = tl.arange(0, live.shape[0])[:, None] * row_stride + cols[None, :] * col_stride
    return tl.load(start + offsets, _inside(live, cols, H), other=0.0, eviction_policy=EVICT)


@triton.jit
def load_strided(pointer, batch_stride, row_stride, col_stride, sample, row, live, cols,
                 H: tl.constexpr, EVICT: tl.constexpr):
    start = pointer + (sample * batch_stride + row * row_stride)
    return widen(load_stored(start, row_stride, col_stride, live, cols, H, EVICT))


@triton.jit
def load_vector(pointer, offset, cols, H: tl.constexpr, ABSENT: tl.constexpr):
    if pointer is None:
        vector = tl.full((), ABSENT, tl.float32)
    else:
        # Loaded in the shape of a row, so that a GPU gives it the row's layout whatever its dtype.
        vector = widen(tl.load(pointer + offset + cols[None, :], cols[None, :] < H, other=0.0))
    return vector


@triton.jit
def load_operand(pointer, batch_stride, row_stride, sample, row, live, cols, H: tl.constexpr, EVICT: tl.constexpr):
    """Returns a float32 tile, or something that broadcasts to one. Padding and absent operands read as zero."""
    if row_stride is None:
        tile = load_vector(pointer, sample * batch_stride, cols, H, 0.0)
    else:
        tile = load_strided(pointer, batch_stride, row_stride, 1, sample, row, live, cols, H, EVICT)
    return tile


@triton.jit
def store_strided(pointer, ROW_STRIDE: tl.constexpr, tile, token, live, cols, H: tl.constexpr):
    if pointer is not None:
        start = pointer + token * ROW_STRIDE
        offsets = tl.arange(0, live.shape[0])[:, None] * ROW_STRIDE + cols[None, :]
        tl.store(start + offsets, narrow(tile, pointer.dtype.element_ty), _inside(live, cols, H))


@triton.jit
def store_tile(pointer, tile, token, live, cols, H: tl.constexpr):
    store_strided(pointer, H, tile, token, live, cols, H)


@triton.jit
def load_statistic(pointer, token, live):
    if pointer is None:
        column = tl.full((), 0.0, tl.float32)
    elif live.shape[0] == 1:
        column = tl.load(pointer + token)
    else:
        column = tl.load(pointer + token + tl.arange(0, live.shape[0]), live, other=0.0)[:, None]
    return column


@triton.jit
def store_statistic(pointer, values, token, live):
    if pointer is not None:
        if live.shape[0] == 1:
            tl.store(pointer + token + tl.arange(0, 1), values)
        else:
            tl.store(pointer + token + tl.arange(0, live.shape[0]), values, live)
