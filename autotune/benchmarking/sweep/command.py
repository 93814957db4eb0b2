"""Chooses the sweep's matchups, times them, and prints the worst ratios first."""

import collections
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import operators, report, results
from fused_ops_autotune.benchmarking.results import Document, Times
from fused_ops_autotune.benchmarking.sweep import lists, models, rows
from fused_ops_autotune.benchmarking.sweep.matchups import INTERFACES, SIZES, Matchup
from fused_ops_autotune.terminal import print_table, progress, say
from fused_ops_autotune.timing import Clock

import fused_ops
from fused_ops import ArgumentError

DEFAULT_WORST = 40
_TURN_SECONDS = 1e-3  # a quick call is repeated for about this long, so that it is timed warm
_MOST_CALLS_IN_A_TURN = 24
_DEVICE_SECONDS = 0.02


class Line(Times):
    """Holds a timed matchup, as the file has it."""

    name: str
    interface: str
    size: str
    shape: str
    dtype: str
    accurate: bool
    launches: int
    peers: dict[str, Times]
    unavailable_peers: dict[str, str]
    fastest_peer: str | None
    speedup: float | None  # over that peer, by wall clock, since the host's time is much of what the sweep looks for


def all_matchups() -> list[Matchup]:
    return [*rows.all_matchups(), *lists.all_matchups(), *models.all_matchups()]


def _names_in(option: str, text: str | None, allowed: Sequence[str]) -> Sequence[str]:
    if text is None:
        return allowed
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in allowed:
            raise ArgumentError(f"{option} is {name!r}; expected some of {', '.join(allowed)}")
    return names


def _op_of(matchup: Matchup) -> str:
    return matchup.function.rpartition(".")[2].lower()


def select(op: str | None, interface: str | None, size: str | None, with_compile: bool) -> list[Matchup]:
    """Each of the first three is a list with commas, or None for all. The interpreter is too slow for most sizes."""
    every = all_matchups()
    if size is None and machine.cpu_work() is machine.CpuWork.TINY:
        size = "tiny"
    ops = _names_in("op", op, list(dict.fromkeys(map(_op_of, every))))
    interfaces, sizes = _names_in("interface", interface, INTERFACES), _names_in("size", size, SIZES)
    interfaces = [name for name in interfaces if with_compile or name != "compiled"]
    chosen = [one for one in every if _op_of(one) in ops and one.interface in interfaces and one.size in sizes]
    if not chosen:
        raise ArgumentError("no call of the sweep has that op, interface and size together")
    return chosen


def _measure(matchup: Matchup, clock: Clock) -> Line:
    sides = matchup.set_up(clock.device)
    with fused_ops.record_launches() as launches:
        sides.ours()
    peers, unavailable = operators.working_peers(sides.peers, lambda name: [sides.peers[name]()])
    contenders = {"ours": [sides.ours], **peers}
    repeats = {name: int(_TURN_SECONDS / clock.wall(runs)) for name, runs in contenders.items()}
    turns = {name: runs * max(1, min(_MOST_CALLS_IN_A_TURN, repeats[name])) for name, runs in contenders.items()}
    timings = clock.time_in_turns(turns, _DEVICE_SECONDS, quick=True)
    ours = timings.pop("ours")
    fastest = min(timings, key=lambda name: timings[name].wall, default=None)
    if matchup.interface in ("compiled", "patched"):
        torch.compiler.reset()  # or later calls would check these guards too, and then meet the limit on graphs
    return {
        "name": matchup.name,
        "interface": matchup.interface,
        "size": matchup.size,
        "shape": matchup.shape,
        "dtype": matchup.dtype,
        "accurate": sides.is_accurate,
        "launches": len(launches),
        "wall_seconds": ours.wall,
        "device_seconds": ours.device,
        "peers": {name: operators.figures(timing) for name, timing in timings.items()},
        "unavailable_peers": unavailable,
        "fastest_peer": fastest,
        "speedup": None if fastest is None else timings[fastest].wall / ours.wall,
    }


def _print_means(lines: Sequence[Line]) -> None:
    ratios = collections.defaultdict(list)
    for line in lines:
        if line["speedup"] is not None:
            ratios[line["interface"], line["size"]].append(line["speedup"])
    means = {key: f"{statistics.geometric_mean(values):.2f}" for key, values in ratios.items()}
    interfaces = [name for name in INTERFACES if any((name, size) in means for size in SIZES)]
    table = [(interface, *(means.get((interface, size)) for size in SIZES)) for interface in interfaces]
    print_table("Geometric means", ["through", *SIZES], table)


def _print(document: Document, worst: int) -> None:
    lines: list[Line] = document["results"]
    say(results.caption(document))
    for line in lines:
        if not line["accurate"]:
            say(f"INACCURATE: {line['name']}, {line['interface']}, {line['size']}")
    compared = [line for line in lines if line["speedup"] is not None]
    table = [
        (line["name"], line["interface"], line["size"], line["fastest_peer"], f"{line['speedup']:.2f}")
        for line in compared[:worst]
    ]
    title = f"The worst {len(table)} of {len(compared)} speed-ups over the fastest peer. Above 1, fused_ops is faster."
    print_table(title, ["call", "through", "size", "peer", "ratio"], table)
    _print_means(lines)
    report.print_unavailable_peers(document["results"])


def sweep(matchups: Sequence[Matchup], *, worst: int, budget: float, json_path: Path | None) -> bool:
    """Returns whether every timed result was accurate. An interrupted run prints and saves what it has."""
    clock = Clock(machine.device())
    document = results.new_document(clock.device)
    lines: list[Line] = document["results"]
    deadline = time.monotonic() + budget
    if json_path is not None:
        results.save(document, json_path)  # a path that cannot be written fails now, and not after the run
    try:
        with progress() as bar:
            for matchup in bar.track(matchups, description="sweeping"):
                if time.monotonic() > deadline:
                    say(f"The budget is spent; {len(matchups) - len(lines)} calls were not timed.")
                    break
                lines.append(_measure(matchup, clock))
    finally:
        lines.sort(key=lambda line: line["speedup"] or float("inf"))
        if json_path is not None:
            results.save(document, json_path)
        if lines:
            _print(document, worst)
    return all(line["accurate"] for line in lines)
