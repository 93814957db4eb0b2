"""Global memory, and its checks. An access comes as a flat array, with an address for each thread that makes it."""

import ctypes

import numpy as np
from emulation.errors import require
from emulation.reachable import Reachable

_FIRST_PAGE = 4096
# The process's own address space. Only addresses that have passed the bounds check are touched.
_HOST = np.frombuffer((ctypes.c_uint8 * 2**48).from_address(_FIRST_PAGE), np.uint8)


class GlobalMemory:
    def __init__(self, arguments):
        self._reachable = Reachable(arguments)

    def _checked_rows(self, action, addresses, width):
        """Returns the accessed rows of the address space, seen as rows of that width."""
        require(addresses % width == 0, f"misaligned global {action} of {width} bytes", addresses)
        require(self._reachable.holds(addresses, width), f"global {action} out of bounds", addresses)
        return (addresses - _FIRST_PAGE) // width

    def read(self, addresses, width):
        """Returns a row of bytes for each address."""
        return _HOST.reshape(-1, width)[self._checked_rows("read", addresses, width)]

    def write(self, addresses, data):
        width = data.shape[1]
        memory, rows = _HOST.reshape(-1, width), self._checked_rows("write", addresses, width)
        memory[rows] = data
        require(memory[rows] == data, "threads write different values to one place", addresses[:, None])
