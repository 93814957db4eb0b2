"""Whether tensors share memory, decided from addresses and strides alone."""

import collections
import types
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fused_ops.errors import SharedMemory
from fused_ops.runtime.addresses import address_of, is_dense, span

_FEW = 8  # regions, which cost less to compare pair by pair
_MOST_PERIODS = 4
_LAST_ADDRESS = np.array([np.iinfo(np.int64).max])


class Region(NamedTuple):
    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Region":
        return cls(address_of(tensor), tensor.shape, tensor.stride(), tensor.element_size())

    def walk(self) -> list[tuple[int, int]]:
        """Returns the (size, stride) of the dimensions that matter."""
        return [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]

    def span_bytes(self) -> int:
        return span(self.shape, self.strides) * self.itemsize

    def same_elements(self, other: "Region") -> bool:
        return (self.address, self.itemsize, self.walk()) == (other.address, other.itemsize, other.walk())


def _phantom(region: Region) -> np.ndarray:
    """Returns an array at the region's address, for numpy's exact overlap solver. Its memory is never touched."""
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


class _Intervals:
    """Holds ranges of integers, sorted so that those which cross can be counted before they are listed."""

    def __init__(self, starts: np.ndarray, sizes: np.ndarray, written: np.ndarray) -> None:
        self.order = np.argsort(starts, kind="stable")
        self._starts, self._ends, self._written = starts[self.order], (starts + sizes)[self.order], written[self.order]
        self._stops = np.searchsorted(self._starts, self._ends)  # each crosses those after it, up to here
        written_before = np.concatenate([[0], np.cumsum(self._written)])
        following = np.arange(1, len(starts) + 1)
        crossed_and_written = written_before[self._stops] - written_before[following]
        self.crossings = np.where(self._written, self._stops - following, crossed_and_written)

    def pairs(self) -> Iterator[tuple[int, int]]:
        """Returns the pairs of ranges that cross, and of which at least one is written."""
        for first in np.flatnonzero(self.crossings):
            others = np.arange(first + 1, self._stops[first])
            for second in others if self._written[first] else others[self._written[others]]:
                yield self.order[first], self.order[second]

    def clusters(self) -> Iterator[np.ndarray]:
        """Returns the chains of crossing ranges that hold one of those pairs."""
        gaps = np.flatnonzero(self._starts[1:] >= np.maximum.accumulate(self._ends)[:-1]) + 1
        bounds = np.concatenate([[0], gaps, [len(self.order)]])
        for cluster in np.flatnonzero(np.add.reduceat(self.crossings, bounds[:-1])):
            yield self.order[bounds[cluster] : bounds[cluster + 1]]


def _folded(regions: Sequence[Region], period: int, written: np.ndarray) -> _Intervals:
    """Takes addresses modulo the period.

    Columns of a matrix cross in memory, but are apart modulo the length of a row.
    """
    origin = min(region.address for region in regions)
    starts, sizes = [], []
    for region in regions:
        start, size = (region.address - origin) % period, region.itemsize
        for count, stride in region.walk():
            size += (count - 1) * (stride * region.itemsize % period)
        if start + size > period:
            start, size = 0, period
        starts.append(start)
        sizes.append(size)
    return _Intervals(np.array(starts, np.int64), np.array(sizes, np.int64), written)


def _suspects(regions: Sequence[Region], written: np.ndarray) -> Iterator[tuple[int, int]]:
    """Returns the pairs that may overlap: by their spans or modulo a common stride, whichever leaves fewest."""
    starts, sizes = np.array([(r.address, r.span_bytes()) for r in regions], np.int64).T
    choices = [_Intervals(starts, sizes, written)]
    if len(regions) > _FEW:
        periods = collections.Counter(stride * r.itemsize for r in regions for _, stride in r.walk() if stride > 1)
        choices += [_folded(regions, period, written) for period, _ in periods.most_common(_MOST_PERIODS)]
    return min(choices, key=lambda choice: choice.crossings.sum()).pairs()


class SortedSpans:
    """Holds spans of bytes, sorted once, against which others can be tested again and again."""

    def __init__(self, starts: np.ndarray, sizes: np.ndarray) -> None:
        present = sizes > 0
        self._starts, self._ends = np.sort(starts[present]), np.sort((starts + sizes)[present])
        self.are_apart = not np.count_nonzero(self._starts[1:] < self._ends[:-1])
        self._starts = np.concatenate([self._starts, _LAST_ADDRESS])  # for a span that lies after all of ours

    def avoid(self, starts: np.ndarray, sizes: np.ndarray) -> bool:
        """Returns whether none of the given spans crosses one of these."""
        first_not_ended = self._ends.searchsorted(starts, side="right")
        return not np.count_nonzero(self._starts[first_not_ended] < starts + sizes)


def overlapping_pairs(
    starts: np.ndarray, sizes: np.ndarray, written: np.ndarray, region_at: Callable[[int], Region]
) -> Iterator[tuple[int, int]]:
    """Returns index pairs of regions that share memory, and of which at least one is written.

    `starts` and `sizes` are their spans in bytes. `region_at` is called only where spans cross.
    """
    present = np.flatnonzero(sizes)
    if len(present) < 2:
        return
    for cluster in _Intervals(starts[present], sizes[present], written[present]).clusters():
        members = np.sort(present[cluster]).tolist()
        regions = [region_at(member) for member in members]
        for first, second in _suspects(regions, written[members]):
            if overlap(regions[first], regions[second]):
                yield members[first], members[second]


class Located(NamedTuple):
    """Describes a tensor, as far as an overlap check knows it."""

    name: str
    device: torch.device
    region: Region

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Located":
        return cls(name, tensor.device, Region.of(tensor))


def refuse_overlap(
    starts: np.ndarray,
    sizes: np.ndarray,
    written: np.ndarray,
    entries: np.ndarray,
    locate: Callable[[int], Located],
) -> None:
    """The arrays have a value for each tensor. An output may replace an input of its own entry; -1 is no entry."""
    for first, second in overlapping_pairs(starts, sizes, written, lambda position: locate(position).region):
        a, b = locate(first), locate(second)
        # An element that is read and then replaced by its own result is safe.
        may_replace = entries[first] == entries[second] != -1 and written[first] != written[second]
        if a.device == b.device and not (may_replace and a.region.same_elements(b.region)):
            raise shared_memory(a.name, b.name, written=a.name if written[first] else b.name)


def shared_memory(first: str, second: str, written: str) -> SharedMemory:
    return SharedMemory(f"{first} and {second} share memory, and {written} is written; expected no overlap")
