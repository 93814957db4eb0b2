"""Shared memory, and its checks for races.

Threads run in lock step here, so a race would not show in the results. Instead, each cell remembers who last read and
wrote it, and when. The clock ticks at every barrier, be it for a warp or for the whole block.
"""

import copy
from typing import NamedTuple

import numpy as np
from emulation.errors import require

WARP = 32
_IN_FLIGHT = 2**30  # the time of an asynchronous copy that has not been waited for


class Access(NamedTuple):
    """Holds flat arrays, with an item for each thread that takes part."""

    blocks: np.ndarray
    threads: np.ndarray
    addresses: np.ndarray


class _History:
    """Holds, for each cell, a mark of its latest access, and the range of the threads that made an access with that
    mark.
    """

    def __init__(self, cells):
        self.marks = np.zeros(cells, np.int32)
        self.lowest_threads = np.zeros(cells, np.int32)
        self.highest_threads = np.zeros(cells, np.int32)

    def record(self, cells, threads, mark):
        cells, threads = cells.ravel(), np.repeat(threads, cells.shape[1])
        is_new = self.marks[cells] != mark
        self.lowest_threads[cells[is_new]] = self.highest_threads[cells[is_new]] = threads[is_new]
        self.marks[cells] = mark
        np.minimum.at(self.lowest_threads, cells, threads)
        np.maximum.at(self.highest_threads, cells, threads)


class SharedMemory:
    def __init__(self, blocks, size, cell_bytes):
        """`size` is a block's. No access is narrower than `cell_bytes`."""
        self._size, self._cell_bytes = size, cell_bytes
        self._block_stride = -(-size // 16) * 16
        self._bytes = np.full(blocks * self._block_stride, 0xFF, np.uint8)  # NaN, until written
        self._reads = _History(self._bytes.size // cell_bytes)  # marked with their time
        self._writes = _History(self._bytes.size // cell_bytes)  # marked with their number
        self._landing_times = [0]  # by a write's number: when its own thread could first see it
        self._open_copies = []  # the numbers of asynchronous writes
        self._committed_copies = []  # groups of those, the oldest first
        self._clock = self._last_block_barrier = 1

    def fork(self):
        """Serves blocks that go their own way. They have their own cells in the same arrays, but another clock."""
        other = copy.copy(self)
        other._landing_times = list(self._landing_times)
        other._open_copies = list(self._open_copies)
        other._committed_copies = list(self._committed_copies)
        return other

    def warp_barrier(self):
        self._clock += 1

    def block_barrier(self):
        self._clock += 1
        self._last_block_barrier = self._clock

    def commit_copies(self):
        self._committed_copies.append(self._open_copies)
        self._open_copies = []

    def wait_for_copies(self, groups_left):
        while len(self._committed_copies) > groups_left:
            for number in self._committed_copies.pop(0):
                self._landing_times[number] = self._clock

    def _checked_offsets(self, access, width):
        addresses = access.addresses
        require(addresses % width == 0, f"misaligned shared access of {width} bytes", addresses)
        require((addresses >= 0) & (addresses + width <= self._size), "shared access out of bounds", addresses)
        return access.blocks * self._block_stride + addresses

    def _cells(self, offsets, width):
        return offsets[:, None] // self._cell_bytes + np.arange(width // self._cell_bytes)

    def _comes_after(self, threads, earlier_threads, times):
        """Returns whether those accesses are ordered before these threads' present one."""
        threads = threads[:, None]
        by_warp_barrier = (earlier_threads // WARP == threads // WARP) & (times < self._clock)
        by_program_order = (earlier_threads == threads) & (times != _IN_FLIGHT)
        return (times < self._last_block_barrier) | by_warp_barrier | by_program_order

    def _follows_the_reads(self, cells, threads):
        times = self._reads.marks[cells]
        if (times < self._last_block_barrier).all():
            return np.ones(cells.shape, bool)
        after_lowest = self._comes_after(threads, self._reads.lowest_threads[cells], times)
        return after_lowest & self._comes_after(threads, self._reads.highest_threads[cells], times)

    def _follows_the_write(self, cells, threads):
        """Several threads may have written the one value. To follow any of them will do."""
        times = np.array(self._landing_times)[self._writes.marks[cells]]
        if (times < self._last_block_barrier).all():
            return np.ones(cells.shape, bool)
        after_lowest = self._comes_after(threads, self._writes.lowest_threads[cells], times)
        return after_lowest | self._comes_after(threads, self._writes.highest_threads[cells], times)

    def read(self, access, width):
        """Returns a row of bytes for each thread."""
        offsets = self._checked_offsets(access, width)
        cells = self._cells(offsets, width)
        is_ordered = self._follows_the_write(cells, access.threads)
        require(is_ordered, "shared read of data that no barrier or wait has ordered", access.addresses[:, None])
        self._reads.record(cells, access.threads, self._clock)
        return self._bytes.reshape(-1, width)[offsets // width]

    def write(self, access, data, is_asynchronous=False):
        width, places = data.shape[1], access.addresses[:, None]
        offsets = self._checked_offsets(access, width)
        cells = self._cells(offsets, width)
        memory, rows = self._bytes.reshape(-1, width), offsets // width
        is_ordered = self._follows_the_reads(cells, access.threads)
        require(is_ordered, "shared write over data that another thread may still be reading", places)
        is_ordered = self._follows_the_write(cells, access.threads)
        changes_nothing = (memory[rows] == data).all(axis=1, keepdims=True)
        require(is_ordered | changes_nothing, "shared write that races with an earlier one", places)

        memory[rows] = data
        number = len(self._landing_times)
        self._writes.record(cells, access.threads, number)
        # One warp's lanes may disagree: Triton 3.9 lets all of them store its sum, which can differ by a rounding.
        is_one_warp = self._writes.lowest_threads[cells] // WARP == self._writes.highest_threads[cells] // WARP
        is_kept = (memory[rows] == data).all(axis=1, keepdims=True)
        require(is_kept | is_one_warp, "warps write different values to one shared place", places)
        if is_asynchronous:
            self._open_copies.append(number)
            self._landing_times.append(_IN_FLIGHT)
        else:
            self._landing_times.append(self._clock)
