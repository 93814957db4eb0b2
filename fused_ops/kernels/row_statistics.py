"""Means and variances of rows that arrive in pieces."""

import triton
import triton.language as tl


@triton.jit
def average(total, count):
    # Correctly rounded, so that a constant row has exactly its own value as mean.
    return tl.div_rn(total, tl.zeros_like(total) + count)


@triton.jit
def squares_about(piece, mean, width):
    """Per row, the sum of (piece - mean)^2 over the first `width` columns."""
    # Compared as floats: an integer comparison becomes a scalar loop on Ascend.
    real = tl.arange(0, piece.shape[1]).to(tl.float32)[None, :] < tl.cast(width, tl.float32)
    deviation = tl.where(real, piece - mean[:, None], 0.0)
    return tl.sum(deviation * deviation, 1)


@triton.jit
def merge_piece(mean, squares, seen, piece, width):
    """Extend the mean and squared deviations of `seen` columns by `width` more (Chan's update)."""
    count = tl.cast(width, tl.float32)
    before = tl.cast(seen, tl.float32)
    piece_mean = average(tl.sum(piece, 1), count)
    step = piece_mean - mean
    moved = step * (1.0 - before / (before + count))
    return mean + moved, squares + squares_about(piece, piece_mean, width) + (moved * before) * step
