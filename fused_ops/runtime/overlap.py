"""Whether tensors share memory, decided from addresses and strides alone."""

import math
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch


class Region(NamedTuple):
    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Region":
        return cls(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.element_size())

    def walk(self) -> list[tuple[int, int]]:
        """(size, stride) of the dimensions that matter."""
        return [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]

    def same_elements(self, other: "Region") -> bool:
        return (self.address, self.itemsize, self.walk()) == (other.address, other.itemsize, other.walk())


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill their span exactly once, in any order."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def _phantom(region: Region) -> np.ndarray:
    """An array at the region's address, for numpy's exact overlap solver. Its memory is never touched."""
    walk = region.walk()
    interface = {
        "version": 3,
        "data": (region.address + 64, True),  # numpy refuses a null address
        "typestr": f"|V{region.itemsize}",
        "shape": tuple(size for size, _ in walk),
        "strides": tuple(stride * region.itemsize for _, stride in walk),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def overlap(first: Region, second: Region) -> bool:
    return bool(np.shares_memory(_phantom(first), _phantom(second)))


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    if is_dense(shape, strides):
        return False
    array = _phantom(Region(0, shape, strides, 1))
    # If two indices meet, they still do with their common prefix set to zero, and the first that differs shifted.
    while array.ndim:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def crossing_spans(starts: np.ndarray, sizes: np.ndarray, written: np.ndarray) -> Iterator[tuple[int, int]]:
    """Index pairs whose byte ranges cross, and of which at least one is written."""
    order = np.flatnonzero(sizes)
    order = order[np.argsort(starts[order], kind="stable")]
    starts, ends, written = starts[order], (starts + sizes)[order], written[order]
    stops = np.searchsorted(starts, ends)
    written_before = np.concatenate([[0], np.cumsum(written)])
    following = np.arange(1, len(order) + 1)
    suspects = np.where(written, stops > following, written_before[stops] > written_before[following])
    for first in np.flatnonzero(suspects):
        for second in range(first + 1, stops[first]):
            if written[first] or written[second]:
                yield int(order[first]), int(order[second])
