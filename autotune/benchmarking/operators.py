"""Times each operator beside its peers and the memory's ceiling, all in one run."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from fused_ops_autotune.benchmarking.results import Result, Times, timed_configs
from fused_ops_autotune.cases import sizing
from fused_ops_autotune.cases.base import Case, Trial
from fused_ops_autotune.cases.catalog import FAMILY_OF
from fused_ops_autotune.machine import CpuWork, cpu_work
from fused_ops_autotune.terminal import progress, say
from fused_ops_autotune.timing import Clock, Timing, rotation

import fused_ops

_MOST_CEILING_BYTES = 2**28
_CEILING_TENSORS = 8
_Runs = list[Callable[[], object]]


class Ceiling:
    """Finds the bandwidth that a CPU's memory gives to the cheapest work, which no operator should beat.

    It scales a buffer in place, with torch's operator and with ours, which follows two runs of addresses at once.
    A copy is no such ceiling, since it reads each line of its destination before it writes it.
    """

    def __init__(self, working_bytes: int) -> None:
        elements = max(1, min(working_bytes, _MOST_CEILING_BYTES) // 4 // _CEILING_TENSORS)
        self._tensors = [torch.ones(elements, device="cpu") for _ in range(_CEILING_TENSORS)]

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


def slow_peers(op: str) -> set[str]:
    """Returns those that `bench --quick` leaves out."""
    family = FAMILY_OF[op]
    if family.kind == "lists":
        return {"eager", "compile"}
    return set() if op in family.headlines else {"compile"}


def peer_runs(trials: Sequence[Trial], name: str) -> _Runs:
    """Compiling a list of hundreds of tensors takes minutes, so that is done for one trial only."""
    only_one = name == "compile" and FAMILY_OF[trials[0].case.op].kind == "lists"
    return [trial.peers()[name]() for trial in (trials[:1] if only_one else trials)]


def working_peers(names: Iterable[str], runs_of: Callable[[str], _Runs]) -> tuple[dict[str, _Runs], dict[str, str]]:
    """Sets up and tries each peer. Returns the runs of those that work, and why each of the others does not."""
    working, causes = {}, {}
    for name in names:
        try:
            runs = runs_of(name)
            runs[0]()
            working[name] = runs
        except Exception as error:  # another library's fault must not cost the rest of the run
            causes[name] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return working, causes


def _left_out(case: Case, quick: bool, with_compile: bool) -> set[str]:
    peers = slow_peers(case.op) if quick else set()
    if with_compile and "compile" not in peers:
        return peers
    return peers | {"compile", "compile-contiguous"}


def figures(timing: Timing) -> Times:
    return {"wall_seconds": timing.wall, "device_seconds": timing.device}


def _measure(case: Case, clock: Clock, quick: bool, left_out: Collection[str]) -> Result:
    trials = rotation(case, clock.device)
    accurate = all(verdict.passed for verdict in trials[0].verdicts())
    with fused_ops.record_launches() as launches:
        trials[0].run()
    names = [name for name in trials[0].peers() if name not in left_out]
    peers, unavailable = working_peers(names, functools.partial(peer_runs, trials))
    contenders = {"ours": [trial.run for trial in trials], **peers}
    # Each byte is read or written, so this is about what the trials touch between two uses of one buffer.
    working_bytes = min(trials[0].bytes_moved, trials[0].bytes_held) * len(trials)
    ceiling = Ceiling(working_bytes) if cpu_work() is CpuWork.REAL else None
    probes = {} if ceiling is None else ceiling.contenders()
    timings = clock.time_in_turns({**contenders, **probes}, 0.02 if quick else 0.05, quick)
    bandwidth = clock.copy_bandwidth if ceiling is None else ceiling.bandwidth(timings)
    ours, timings = timings["ours"], {name: timings[name] for name in contenders if name != "ours"}
    if "compile" not in left_out:
        torch.compiler.reset()
    return {
        "name": case.name,
        "workload": case.workload,
        "dtype": case.dtype,
        "shape": sizing.reported_shape(case),
        "accurate": accurate,
        "launches": len(launches),
        "configs": timed_configs(launches),
        "bytes": trials[0].bytes_moved,
        "wall_seconds": ours.wall,
        "device_seconds": ours.device,
        "share_of_copy": trials[0].bytes_moved / ours.seconds / bandwidth,
        "fits_cache": ceiling is not None and working_bytes <= (cache_bytes() or 0),
        "peers": {name: figures(timing) for name, timing in timings.items()},
        "unavailable_peers": unavailable,
    }


def measure(cases: Sequence[Case], clock: Clock, quick: bool, with_compile: bool, budget: float) -> Iterator[Result]:
    """No case starts after `budget` seconds."""
    deadline, skipped = time.monotonic() + budget, []
    with progress() as bar:
        for done, case in enumerate(bar.track(cases, description="timing")):
            if time.monotonic() > deadline:
                say(f"The budget is spent; {len(cases) - done} cases were not timed.")
                return
            try:
                with sizing.fitting(case, clock.device):
                    result = _measure(case, clock, quick, _left_out(case, quick, with_compile))
            except sizing.TooLarge as cause:
                skipped.append(f"{case} {cause}")
                say(f"Skipped: {skipped[-1]}.")
            else:
                yield result
    if len(skipped) == len(cases):
        raise fused_ops.ArgumentError(f"nothing was timed: {skipped[0]}")
