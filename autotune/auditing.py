"""`fused-ops audit`: compiles the library's real launches for a chip that need not be there."""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fused_ops_autotune import machine
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import FAMILIES
from fused_ops_autotune.compilers import counts, pool, timing_model
from fused_ops_autotune.compilers.jobs import Job, Outcome, jobs_of
from fused_ops_autotune.terminal import print_table, progress, say

from fused_ops import ArgumentError, backends
from fused_ops.backends.base import Target
from fused_ops.runtime import json_files
from fused_ops.runtime.lookup import STORED_SOURCES
from fused_ops.runtime.plans import Plan
from fused_ops.runtime.specs import KERNELS

FORMAT_VERSION = 1

Result = dict[str, Any]  # one compilation, as the JSON file has it


@dataclasses.dataclass
class Item:
    """Holds one distinct compilation, and the cases that lead to it."""

    plan: Plan  # of those that lead to it, the one with the largest grid
    job: Job
    cases: list[Case] = dataclasses.field(default_factory=list)
    workloads: list[tuple[Case, Plan]] = dataclasses.field(default_factory=list)  # those of the cases that are real

    @property
    def is_workload(self) -> bool:
        """A workload's compilation is held to the speed checks too."""
        return bool(self.workloads)

    def misses(self, outcome: Outcome) -> list[str]:
        max_grid = backends.of(self.job.target).max_grid(self.job.target)
        (programs,) = self.plan.call.grid
        misses = [f"has a grid of {programs}"] if programs > max_grid else []
        # A GPU's tables are timed, and a timing overrules what the code suggests.
        was_timed = self.job.target.backend == "gpu" and self.plan.source in STORED_SOURCES
        return [*misses, *outcome.errors, *(outcome.slowdowns if self.is_workload and not was_timed else ())]


def items_for(target: Target, op: str | None = None, workload: str | None = None) -> list[Item]:
    real = workloads.select(op if workload else None, workload, whole_flux=True)
    others = [] if workload else [case for family in FAMILIES for case in family.audited]
    items: dict[Job, Item] = {}
    for case in workloads.only_op([*real, *others], op):
        for plan, job in jobs_of(case, target):
            item = items.setdefault(job, Item(plan, job))
            item.cases.append(case)
            item.plan = max(item.plan, plan, key=lambda one: one.call.grid)
            if case in real:
                item.workloads.append((case, plan))
    return list(items.values())


def unreached(items: list[Item], target: Target) -> list[str]:
    """Returns the kernels, and the jit functions that may serve the target, that none of the items compiles."""
    kernels = {item.plan.kernel for item in items}
    functions = {item.job.function for item in items}
    names = [name for name, kernel in KERNELS.items() if kernel not in kernels]
    serving = {function for kernel in KERNELS.values() for function in kernel.functions_for(backends.of(target))}
    return names + sorted(function.name for function in serving - functions)


def _part_of(items: list[Item], part: str) -> list[Item]:
    found = re.fullmatch(r"(\d+)/(\d+)", part)
    if found is None or not 1 <= int(found[1]) <= int(found[2]):
        raise ArgumentError(f"part is {part!r}; expected K/N with 1 <= K <= N")
    # Sorted, so that every part has some of each kernel.
    return sorted(items, key=lambda item: item.job.function)[int(found[1]) - 1 :: int(found[2])]


def _estimates_of(item: Item, compilers: pool.Pool) -> Result:
    """Returns what Huawei's timing model says of each workload, or else a miss that says why it cannot."""
    estimates = []
    for case, plan in item.workloads:
        if question := timing_model.question_about(plan, item.job):
            try:
                seconds = compilers.estimate(question).result()
            except timing_model.NoEstimate as cause:
                return {"misses": [f"has no estimate: {cause}"]}
            floor = timing_model.floor_seconds(plan)
            estimates.append({"case": str(case), "estimated_seconds": seconds, "floor_seconds": floor})
    return {"estimates": estimates}


def _result_of(item: Item, outcome: Outcome) -> Result:
    launch = item.plan.report
    figures = outcome.figures | counts.residency(item.plan, outcome)
    if item.is_workload:
        if vector_counts := counts.vector_counts(item.plan, outcome):
            figures |= vector_counts._asdict()
        else:
            figures["extra_traffic"] = max(counts.extra_traffic(case, plan) for case, plan in item.workloads)
    return {
        "kernel": launch.kernel,
        "function": item.job.function.name,
        "grid": launch.grid[0],
        "config": launch.config,
        "config_source": launch.config_source,
        "is_workload": item.is_workload,
        "cases": list(dict.fromkeys(map(str, item.cases))),
        **figures,
        "misses": item.misses(outcome),
    }


class _Figure(NamedTuple):
    """Describes one column of the printed table."""

    key: str
    heading: str
    worst: Callable[[list[Any]], Any]
    text: Callable[[Any], str] = str


_FIGURES = (
    _Figure("registers", "registers", max),
    _Figure("resident_programs", "resident programs", min),
    _Figure("barriers", "barriers", max),
    _Figure("vector_loops", "vector loops", min),
    _Figure("buffer_bytes", "buffer KB", max, lambda size: f"{size / 1024:.0f}"),
    _Figure("double_buffered", "double buffered", min, lambda is_so: "yes" if is_so else "no"),
    _Figure("passes", "passes", max, "{:.0f}".format),
    _Figure("budget", "budget", min, "{:.0f}".format),
    _Figure("full_barriers", "full barriers", max),
    _Figure("burst_bytes", "burst bytes", min),
    _Figure("traffic", "traffic", max, "{:.2f} x".format),
    _Figure("extra_traffic", "extra traffic", max, "+{:.1%}".format),
)


def _worst_figures(results: Sequence[Result]) -> list[str | None]:
    cells: list[str | None] = []
    for figure in _FIGURES:
        values = [result[figure.key] for result in results if figure.key in result]
        cells.append(figure.text(figure.worst(values)) if values else None)
    return cells


def _first_case(result: Result) -> str:
    first, *others = result["cases"]
    return f"{first} (and {len(others)} more)" if others else first


def _print_results(results: Sequence[Result], tiles: Sequence[str], verbose: bool) -> None:
    for result in results:
        for miss in result["misses"]:
            say(f"MISS: {result['kernel']} on {_first_case(result)} {miss}")
    headings = [figure.heading for figure in _FIGURES]
    kernels = collections.defaultdict(list)
    for result, tile in zip(results, tiles, strict=True):
        kernels[result["kernel"]].append(result | {"tile": tile})
    if verbose:
        for kernel, own in kernels.items():
            rows = [(_first_case(one), one["tile"], one["config_source"], *_worst_figures([one])) for one in own]
            print_table(kernel, ["case", "tile", "config", *headings], rows)
        return
    summary = [(kernel, *_worst_figures([one for one in own if one["is_workload"]])) for kernel, own in kernels.items()]
    title = "Each kernel's worst figures on the workloads. --verbose has every compilation."
    print_table(title, ["kernel", *headings], [row for row in summary if any(row[1:])])


def _times_the_floor(estimate: Result) -> float:
    return estimate["estimated_seconds"] / estimate["floor_seconds"]


def _print_estimates(results: Sequence[Result], verbose: bool) -> None:
    kernels = collections.defaultdict(list)
    for result in results:
        for estimate in result.get("estimates", ()):
            kernels[result["kernel"]].append(estimate)
    rows = []
    for kernel, own in kernels.items():
        for one in own if verbose else [max(own, key=_times_the_floor)]:
            times = [f"{one[name] * 1e6:,.1f}" for name in ("estimated_seconds", "floor_seconds")]
            rows.append((f"{kernel} on {one['case']}", *times, f"{_times_the_floor(one):.2f} x"))
    title = "Estimates by Huawei's timing model, which are not speeds."
    if not verbose:
        title += " This is each kernel's worst workload, and --verbose has them all."
    print_table(title, ["launch", "estimate, µs", "floor, µs", "of the floor"], rows)


def audit_with(
    compilers: pool.Pool,
    target: Target,
    op: str | None = None,
    workload: str | None = None,
    part: str = "1/1",
    json_path: Path | None = None,
    verbose: bool = False,
) -> bool:
    """Audits one target, and returns whether it passed. Several audits can share the compilers' processes."""
    compiler = pool.require(target)
    selected = items_for(target, op, workload)
    escaped = unreached(selected, target) if op is None and workload is None else []
    items = _part_of(selected, part)
    if not items:
        raise ArgumentError("no launch has that op, workload and part together")
    futures = [compilers.submit(item.job) for item in items]
    with progress() as bar:
        compiling = bar.track(zip(items, futures, strict=True), len(items), description="compiling")
        results = [_result_of(item, future.result()) for item, future in compiling]
    if timing_model.describes(target) and timing_model.is_installed():
        for item, result in zip(items, results, strict=True):
            if not result["misses"]:
                result |= _estimates_of(item, compilers)
    missed = sum(bool(result["misses"]) for result in results)
    say(f"{target.arch}, {compiler}: {len(results) - missed} of {len(results)} compilations pass.")
    say("Nothing was run: these are counts, not speeds.")
    if escaped:
        say(f"No case launches {', '.join(escaped)}. Every kernel needs one.")
    _print_results(results, [item.plan.config.describe_tile() for item in items], verbose)
    _print_estimates(results, verbose)
    if json_path is not None:
        header = {"format_version": FORMAT_VERSION, "target": target.arch, "compiler": compiler}
        json_files.write(json_path, header | {"versions": machine.versions(), "results": results}, "results")
    return not missed and not escaped


def audit(
    target: Target, op: str | None, workload: str | None, part: str, json_path: Path | None, verbose: bool = False
) -> bool:
    with pool.Pool() as compilers:
        return audit_with(compilers, target, op, workload, part, json_path, verbose)
