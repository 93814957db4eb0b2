"""Sums, means and variances of rows that arrive in pieces.

On a GPU, each sum across threads costs three barriers. So a row's pieces are first added up within each thread
(`partial_sums`), and cross the threads once (`finished`). THREADS is 0 where that does not apply.
"""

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
def add_rows(sums, tile):
    """Adds a tile to the sums of its columns, which have a row for each of the tile's, or one for all."""
    if sums.shape[0] < tile.shape[0]:
        tile = tl.sum(tile, 0)[None, :]
    return sums + tile


@triton.jit
def partial_sums(piece, stream, THREADS: tl.constexpr):
    """Returns a sum for each row, or for each thread of a lone row.

    `stream` is the pointer whose loads laid the piece out.
    """
    if THREADS == 0:
        sums = row_sums(piece)
    else:
        # Threads take turns to hold runs of up to 128 bits. Any other layout gives the same sum, with more barriers.
        EACH: tl.constexpr = piece.shape[1] // THREADS
        VECTOR: tl.constexpr = 128 // stream.dtype.element_ty.primitive_bitwidth
        RUN: tl.constexpr = VECTOR if EACH > VECTOR else EACH
        sums = tl.sum(tl.sum(tl.reshape(piece, (EACH // RUN, THREADS, RUN)), 2), 0)
    return sums


@triton.jit
def finished(sums, THREADS: tl.constexpr):
    if THREADS > 0:
        sums = tl.zeros((1,), tl.float32) + tl.sum(sums, 0)
    return sums


@triton.jit
def _add_pairs(first, second, other_first, other_second):
    return first + other_first, second + other_second


@triton.jit
def both_finished(first, second, THREADS: tl.constexpr):
    """Finishes two sums together, so that a GPU's threads wait for each other only once."""
    if THREADS > 0:
        first_total, second_total = tl.reduce((first, second), 0, _add_pairs)
        first = tl.zeros((1,), tl.float32) + first_total
        second = tl.zeros((1,), tl.float32) + second_total
    return first, second


@triton.jit
def average(total, COUNT: tl.constexpr):
    """Gives a constant row exactly its own value as mean, which a GPU's or an Ascend's division would not.

    1 / COUNT is split into its first four bits, whose product with such a row's total is exact, and a small rest.
    """
    SHIFTED: tl.constexpr = (2.0**49 + 1.0) / COUNT
    FIRST_BITS: tl.constexpr = SHIFTED - (SHIFTED - 1.0 / COUNT)
    return total * FIRST_BITS + total * (1.0 / COUNT - FIRST_BITS)


@triton.jit
def _average_of_piece(total, count):
    """The count is known only at run time, so here one correction makes up for the division's error."""
    estimate = total / count
    return estimate + (total - estimate * count) / count


@triton.jit
def squares_about(piece, mean, width, IS_PADDED: tl.constexpr):
    """Returns (piece - mean)^2 in the first `width` columns, and zero in the rest."""
    deviation = piece - mean[:, None]
    if IS_PADDED:
        # Compared as floats: an integer comparison becomes a scalar loop on Ascend.
        real = tl.arange(0, piece.shape[1]).to(tl.float32)[None, :] < tl.cast(width, tl.float32)
        deviation = tl.where(real, deviation, 0.0)
    return deviation * deviation


@triton.jit
def merge_piece(mean, squares, seen, piece, width, IS_PADDED: tl.constexpr):
    """Extends the mean and squared deviations of `seen` columns by `width` more (Chan's update)."""
    count = tl.cast(width, tl.float32)
    before = tl.cast(seen, tl.float32)
    piece_mean = _average_of_piece(row_sums(piece), count)
    step = piece_mean - mean
    moved = step * (1.0 - before / (before + count))
    squares += row_sums(squares_about(piece, piece_mean, width, IS_PADDED))
    return mean + moved, squares + (moved * before) * step
