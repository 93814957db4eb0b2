"""The order of a parameter's dimensions that its 8-bit codes follow, from slowest to fastest in memory.

It is one integer, with a digit for each dimension, counted from 1, because torch cannot flatten a state dict with a
tuple.
"""

from collections.abc import Sequence

MOST_DIMENSIONS = 9  # for which there are digits


def from_dims(dims: Sequence[int]) -> int:
    return int("".join(str(dim + 1) for dim in dims))


def to_dims(order: int) -> list[int]:
    return [int(digit) - 1 for digit in str(order)]


CONTIGUOUS = tuple(from_dims(range(rank)) for rank in range(1, MOST_DIMENSIONS + 1))
