"""The settings of the CPU's allocator under which `bench` runs, so that no ratio depends on page faults."""

import os
import platform
import sys

_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"  # our outputs ask for huge pages, and this gives them to the peers' too
# glibc then takes every block from its heap, and never gives that heap back to the system.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def missing_variables() -> dict[str, str]:
    """Returns the variables that are still to be set. A user who turns huge pages off gets the default allocator."""
    if sys.platform != "linux" or os.environ.get(_HUGE_PAGES) == "0":
        return {}
    return {name: value for name, value in {_HUGE_PAGES: "1", **_KEEP_FREED_MEMORY}.items() if name not in os.environ}


def described() -> dict[str, bool]:
    """Returns what a results file records of the allocator."""
    is_asked = all(os.environ.get(name) == value for name, value in _KEEP_FREED_MEMORY.items())
    return {
        "huge_pages_for_all": os.environ.get(_HUGE_PAGES) == "1",
        "freed_memory_kept": is_asked and platform.libc_ver()[0] == "glibc",
    }
