"""Where a tensor's elements lie: what its shape and strides say, and its address."""

import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops import backends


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


# On a device that has no kernels, `data_ptr()` need not be an address: Apple's is a handle, and Intel's does not fit
# an int64. There each storage is given a range of numbers of its own, which no kernel ever sees.


_RANGE = "fused_ops_range"  # an attribute of the storage, which lives as long as its memory does
_GAP = 64


class _Ranges:
    def __init__(self) -> None:
        self._lock, self._end = threading.Lock(), _GAP

    def of(self, storage: torch.UntypedStorage) -> range:
        with self._lock:
            found = getattr(storage, _RANGE, None)
            if found is None or len(found) < storage.nbytes():
                found = range(self._end, self._end + storage.nbytes())
                self._end = found.stop + _GAP
                setattr(storage, _RANGE, found)
            return found


_RANGES = _Ranges()


def has_real_addresses(device: torch.device) -> bool:
    return device.type in ("cpu", "meta") or backends.has_streams(device)


def address_of(tensor: Tensor) -> int:
    """For a storage that starts at null, the address is the offset alone, as `data_ptr()` is."""
    address, offset = tensor.data_ptr(), int(tensor.storage_offset()) * tensor.element_size()
    if has_real_addresses(tensor.device) or address in (0, offset):
        return address
    return _RANGES.of(tensor.untyped_storage()).start + offset
