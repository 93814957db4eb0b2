"""What a shape and its strides say about a tensor's memory."""

import math
from collections.abc import Sequence


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the number of elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Returns whether the elements fill their span exactly once, in any order."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True
