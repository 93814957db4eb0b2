"""Asks Linux to back a large new tensor with huge pages, as numpy does for its arrays.

Large allocations come fresh from the operating system, and faulting them in 4 KB at a time takes longer than a kernel.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable

from torch import Tensor

_HUGE_PAGE = 2**21


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def advise(tensor: Tensor) -> None:
    """The tensor is dense. Only pages that lie wholly inside it are advised, so it takes no more memory."""
    size = tensor.nbytes
    if size >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE") and os.environ.get("FUSED_OPS_HUGE_PAGES") != "0":
        address = tensor.data_ptr()
        skipped = -address % _HUGE_PAGE
        _madvise()(address + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
