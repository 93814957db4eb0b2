"""`fused-ops audit`: compiles the library's real launches for a chip that need not be there."""

import dataclasses
import re
from pathlib import Path

from fused_ops_autotune import machine
from fused_ops_autotune.auditing import counts, report
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import FAMILIES
from fused_ops_autotune.compilers import pool
from fused_ops_autotune.compilers.jobs import Job, Outcome, jobs_of
from fused_ops_autotune.terminal import progress, say

from fused_ops import ArgumentError, backends
from fused_ops.backends.base import Target
from fused_ops.runtime import json_files
from fused_ops.runtime.plans import Plan
from fused_ops.runtime.specs import KERNELS

FORMAT_VERSION = 1


@dataclasses.dataclass
class Item:
    """Holds one distinct compilation, and the cases that lead to it."""

    plan: Plan  # of those that lead to it, the one with the largest grid
    job: Job
    cases: list[Case]
    is_workload: bool  # and so held to the speed checks too
    extra_traffic: float = 0.0  # the most that any of its workloads has

    def misses(self, outcome: Outcome) -> list[str]:
        max_grid = backends.of(self.job.target).max_grid(self.job.target)
        (programs,) = self.plan.call.grid
        misses = [f"has a grid of {programs}"] if programs > max_grid else []
        return [*misses, *outcome.errors, *(outcome.slowdowns if self.is_workload else ())]


def items_for(target: Target, op: str | None = None, workload: str | None = None) -> list[Item]:
    real = workloads.select(op if workload else None, workload, whole_flux=True)
    others = [] if workload else [case for family in FAMILIES for case in family.audited]
    items: dict[Job, Item] = {}
    for case in workloads.only_op([*real, *others], op):
        for plan, job in jobs_of(case, target):
            item = items.setdefault(job, Item(plan, job, [], is_workload=case in real))
            item.cases.append(case)
            item.plan = max(item.plan, plan, key=lambda one: one.call.grid)
            if case in real:
                item.extra_traffic = max(item.extra_traffic, counts.extra_traffic(case, plan))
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


def audit(
    target: Target, op: str | None, workload: str | None, part: str, json_path: Path | None, verbose: bool = False
) -> bool:
    compiler = pool.require(target)
    selected = items_for(target, op, workload)
    escaped = unreached(selected, target) if op is None and workload is None else []
    items = _part_of(selected, part)
    if not items:
        raise ArgumentError("no launch has that op, workload and part together")
    results = []
    with pool.Pool() as compilers, progress() as bar:
        futures = [compilers.submit(item.job) for item in items]
        for item, future in bar.track(zip(items, futures, strict=True), len(items), description="compiling"):
            outcome, launch = future.result(), item.plan.report
            described = {"kernel": launch.kernel, "function": item.job.function.name, "grid": launch.grid[0]}
            described |= {
                "config": launch.config,
                "config_source": launch.config_source,
                "is_workload": item.is_workload,
            }
            cases = list(dict.fromkeys(map(str, item.cases)))
            figures = outcome.figures | counts.residency(item.plan, outcome)
            if item.is_workload:
                vector_counts = counts.vector_counts(item.plan, outcome)
                figures |= vector_counts._asdict() if vector_counts else {"extra_traffic": item.extra_traffic}
            results.append(described | {"cases": cases, **figures, "misses": item.misses(outcome)})
    missed = sum(bool(result["misses"]) for result in results)
    say(f"{target.arch}, {compiler}: {len(results) - missed} of {len(results)} compilations pass.")
    say("Nothing was run: these are counts, not speeds.")
    if escaped:
        say(f"No case launches {', '.join(escaped)}. Every kernel needs one.")
    report.print_results(results, [item.plan.config.describe_tile() for item in items], verbose)
    if json_path is not None:
        header = {"format_version": FORMAT_VERSION, "target": target.arch, "compiler": compiler}
        json_files.write(json_path, header | {"versions": machine.versions(), "results": results}, "results")
    return not missed and not escaped
