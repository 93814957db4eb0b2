"""Means and variances of rows that arrive in pieces."""

import triton
import triton.language as tl


@triton.jit
def row_sums(tile):
    if tile.shape[0] == 1:
        # Through a scalar, which has no layout. Otherwise a GPU moves one piece of a row into the other's layout.
        sums = tl.zeros((1,), tl.float32) + tl.sum(tl.sum(tile, 1), 0)
    else:
        sums = tl.sum(tile, 1)
    return sums


@triton.jit
def average(total, count):
    """A GPU's division is approximate. One correction gives a constant row exactly its own value as mean."""
    estimate = total / count
    return estimate + (total - estimate * count) / count


@triton.jit
def squares_about(piece, mean, width):
    """Per row, the sum of (piece - mean)^2 over the first `width` columns."""
    # Compared as floats: an integer comparison becomes a scalar loop on Ascend.
    real = tl.arange(0, piece.shape[1]).to(tl.float32)[None, :] < tl.cast(width, tl.float32)
    deviation = tl.where(real, piece - mean[:, None], 0.0)
    return row_sums(deviation * deviation)


@triton.jit
def merge_piece(mean, squares, seen, piece, width):
    """Extend the mean and squared deviations of `seen` columns by `width` more (Chan's update)."""
    count = tl.cast(width, tl.float32)
    before = tl.cast(seen, tl.float32)
    piece_mean = average(row_sums(piece), count)
    step = piece_mean - mean
    moved = step * (1.0 - before / (before + count))
    return mean + moved, squares + squares_about(piece, piece_mean, width) + (moved * before) * step
