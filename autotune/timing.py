"""How everything is timed, by `bench`, `tune` and the benchmark suites."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from fused_ops_autotune.cases.base import Case, Trial
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.machine import CpuWork, cpu_work

_COLD_BYTES = 512 * 2**20  # more than twice the largest L2 cache
_COLD_BYTES_ON_A_CPU = 64 * 2**20
_MOST_COPIES = 32
_FEWEST_CALLS = 3  # behind a figure
_TURNS = 15  # of each contender, on a CPU
_QUICK_TURNS = 7
_MOST_BUSY_COPIES = 256  # they take places in the launch queue too
_EVENT_SECONDS = 5e-5  # of the host's, for a call's two events


class Timing(NamedTuple):
    wall: float  # seconds a call, back to back, host work included
    device: float | None  # the median between device events; None on a CPU, or if the host could not stay ahead

    @property
    def seconds(self) -> float:
        return self.wall if self.device is None else self.device


def rotation(case: Case, device: torch.device) -> list[Trial]:
    """Returns enough trials that each one's tensors have left the cache before its next turn."""
    first = build(case, device)
    cold_bytes = {None: _COLD_BYTES, CpuWork.REAL: _COLD_BYTES_ON_A_CPU, CpuWork.TINY: 1}[cpu_work()]
    copies = min(_MOST_COPIES, math.ceil(cold_bytes / first.bytes_moved))
    return [first, *(build(case, device) for _ in range(copies - 1))]


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._source = torch.randn((2**27 if device.type == "cpu" else 2**30) // 4, device=device)
        self._destination = torch.empty_like(self._source)
        self._copy_seconds = math.inf
        self._copy_seconds = self.time([self._copy], 0.05).seconds
        self.copy_bandwidth = 2 * self._source.nbytes / self._copy_seconds  # bytes read plus written

    def _copy(self) -> None:
        self._destination.copy_(self._source)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize()

    def wall(self, calls: Sequence[Callable[[], object]]) -> float:
        """Makes each call once, and returns their mean time."""
        self.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        self.synchronize()
        return (time.perf_counter() - start) / len(calls)

    def _intervals(self, calls: Sequence[Callable[[], object]], busy_seconds: float) -> list[float]:
        """Returns the device's time for each call that was queued whole before the device came to it.

        Copies keep the device busy meanwhile. But the launch queue is finite and a call may wait for the device, so
        the device can catch up. It then idles between a call's launches, and that interval is the host's time.
        """
        module = torch.get_device_module(self.device)
        events = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in calls]
        for _ in range(min(_MOST_BUSY_COPIES, math.ceil(busy_seconds / self._copy_seconds))):
            self._copy()
        ahead = []
        for call, (start, end) in zip(calls, events, strict=True):
            start.record()
            call()
            end.record()
            if not start.query():
                ahead.append((start, end))
        self.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in ahead]

    def _between_events(self, calls: Sequence[Callable[[], object]], wall: float) -> float | None:
        intervals = self._intervals(calls, len(calls) * (wall + _EVENT_SECONDS))
        if len(intervals) < _FEWEST_CALLS:  # one call may fit the queue where several do not
            for call in itertools.islice(itertools.cycle(calls), _FEWEST_CALLS + 1):
                intervals += self._intervals([call], 2 * (wall + _EVENT_SECONDS))
        return statistics.median(intervals) if len(intervals) >= _FEWEST_CALLS else None

    def time(self, runs: Sequence[Callable[[], object]], seconds: float) -> Timing:
        """`runs` do the same work on different tensors, and take turns. About `seconds` are spent on each figure."""
        self.wall(runs)
        count = max(_FEWEST_CALLS, min(64, int(seconds / self.wall(runs))))
        calls = list(itertools.islice(itertools.cycle(runs), count))
        if self.device.type == "cpu":
            return Timing(statistics.median(self.wall([call]) for call in calls), None)
        wall = self.wall(calls)
        return Timing(wall, self._between_events(calls, wall))

    def time_in_turns(
        self, contenders: Mapping[str, Sequence[Callable[[], object]]], seconds: float, quick: bool = False
    ) -> dict[str, Timing]:
        """A CPU's speed changes with its neighbours' load. There the turns are short, so that all share each change."""
        if cpu_work() is not CpuWork.REAL:
            return {name: self.time(runs, seconds) for name, runs in contenders.items()}
        walls: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(_QUICK_TURNS if quick else _TURNS):
            for name, runs in contenders.items():
                self.wall(runs)  # or it would pay for the memory that the last contender gave back to the system
                walls[name] += [self.wall([run]) for run in runs]
        return {name: Timing(statistics.median(times), None) for name, times in walls.items()}
