"""The bandwidth that a CPU's memory gives to the cheapest work, which no operator should beat.

A copy is no such ceiling: it reads each line of its destination before it writes it, which in-place work does not.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from fused_ops_autotune.timing import Timing

import fused_ops

_MOST_BYTES = 2**28
_TENSORS = 8


class Ceiling:
    """Scales a buffer in place, with torch's operator and with ours, which follows two runs of addresses at once."""

    def __init__(self, working_bytes: int) -> None:
        elements = max(1, min(working_bytes, _MOST_BYTES) // 4 // _TENSORS)
        self._tensors = [torch.ones(elements, device="cpu") for _ in range(_TENSORS)]

    def contenders(self) -> dict[str, Sequence[Callable[[], object]]]:
        return {
            "ceiling, torch's": [lambda: torch._foreach_mul_(self._tensors, -1.0)],
            "ceiling, ours": [lambda: fused_ops.foreach_mul_(self._tensors, -1.0)],
        }

    def bandwidth(self, timings: Mapping[str, Timing]) -> float:
        """Returns the bytes a second, read plus written, of the faster of the two."""
        seconds = min(timings[name].seconds for name in self.contenders())
        return 2 * sum(tensor.nbytes for tensor in self._tensors) / seconds


def cache_bytes() -> int | None:
    """Returns the size of the processor's largest cache, if the system says."""
    with contextlib.suppress(OSError, ValueError):
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(path.read_text().strip().removesuffix("K")) for path in sizes) * 1024
    return None
