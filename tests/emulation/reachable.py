"""The memory that a launch may touch."""

import contextlib
import gc
import weakref
from typing import NamedTuple

import numpy as np
import torch

_TENSOR_TYPES = {torch.Tensor, torch.nn.Parameter}
_found_before = weakref.WeakValueDictionary()  # tensors, by their ids


class Extent(NamedTuple):
    start: int
    end: int


def _extent_of(tensor):
    """Returns a tensor's memory from its first element to its last, and within its storage."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, storage = tensor.data_ptr(), tensor.untyped_storage()
    return Extent(start, min(start + (last + 1) * tensor.element_size(), storage.data_ptr() + storage.nbytes()))


def _tensors_at(addresses, objects):
    found = []
    for tensor in [value for value in objects if type(value) in _TENSOR_TYPES]:
        tensor._fix_weakref()  # torch 2.7 needs this of one that was reached through a weak reference
        with contextlib.suppress(RuntimeError):  # it has no storage
            if tensor.data_ptr() in addresses:
                found.append(tensor)
    _found_before.update({id(tensor): tensor for tensor in found})
    return found


class Reachable:
    """Covers the arguments' memory, and that of every live tensor whose address an int64 argument holds."""

    def __init__(self, arguments):
        self._arguments = arguments
        tables = [tensor for tensor in arguments if tensor.dtype == torch.int64]
        self._listed = {word for table in tables for word in table.flatten().tolist()}
        # To look through every object takes longer than most launches, so that waits until an access misses.
        self._find_listed_among([*_found_before.values(), *gc.get_objects(generation=0), *gc.get_objects(generation=1)])

    def _find_listed_among(self, objects):
        tensors = self._arguments + _tensors_at(self._listed, objects)
        extents = [_extent_of(tensor) for tensor in tensors if tensor.is_cpu and tensor.numel() and tensor.data_ptr()]
        # The empty extent is the one that an address below all the others falls in.
        extents = sorted([Extent(-(2**63), 0), *extents])
        self._starts = np.array([extent.start for extent in extents], np.int64)
        self._furthest_ends = np.maximum.accumulate(np.array([extent.end for extent in extents], np.int64))

    def _is_inside(self, addresses, width):
        ends = self._furthest_ends[np.searchsorted(self._starts, addresses, "right") - 1]
        return (addresses > 0) & (addresses <= ends - width)

    def holds(self, addresses, width):
        """Returns, for each address, whether that many bytes from it lie in one tensor."""
        inside = self._is_inside(addresses, width)
        if inside.all():
            return inside
        self._find_listed_among(gc.get_objects())
        return self._is_inside(addresses, width)
