"""Rebuilds a shipped Ascend table: for each workload, the tile with the best counts. Nothing is timed.

    python -m fused_ops_autotune.tuning.shipped_tables TARGET [OLD_PYTHON BISHENGIR_BIN...]

A tile must pass the audit with this Triton-Ascend, and with that of OLD_PYTHON and each compiler named. It gets its
worst counts. An entry of its kernel's current revision is kept as it is. The table is replaced only once every other
entry has been found.
"""

import itertools
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers.counts import Shortfall, vector_counts
from fused_ops_autotune.compilers.jobs import jobs_of
from fused_ops_autotune.compilers.old_ascend import OldStack
from fused_ops_autotune.compilers.pool import Pool
from fused_ops_autotune.terminal import say

import fused_ops
from fused_ops.backends.base import Target
from fused_ops.backends.config import Values
from fused_ops.runtime import tuned_tables
from fused_ops.runtime.plans import Configured

# ascendnpu-ir 1.0.0 plans the buffer differently from run to run, and overflows it with these tiles about once in 100.
_UNRELIABLE_TILES = {("Ascend910B2", "gated_residual_ada_layer_norm_backward"): ["4x1536"]}


class _Wanted(NamedTuple):
    configured: Configured
    cases: list[Case]  # that lead to it


def _wanted(target: Target) -> dict[tuned_tables.Key, _Wanted]:
    wanted: dict[tuned_tables.Key, _Wanted] = {}
    for case in workloads.select(whole_flux=True):
        for plan, _ in jobs_of(case, target):
            if plan.kernel.tiling.tiles_to_fit(plan.problem, plan.config):
                wanted.setdefault(tuned_tables.key_of(plan), _Wanted(plan, [])).cases.append(case)
    return wanted


def _shortfall(wanted: _Wanted, values: Values, compilers: Pool, stacks: Sequence[OldStack | None]) -> Shortfall | None:
    """Returns None if the config does not pass."""
    kernel, target = wanted.configured.kernel, wanted.configured.context.target
    try:
        with fused_ops.use_config(kernel.name, **values):
            planned = [pair for case in wanted.cases for pair in jobs_of(case, target)]
    except fused_ops.ArgumentError:  # it cannot fit
        return None
    worst = Shortfall()
    for stack, (plan, job) in itertools.product(stacks, planned):
        if plan.kernel is not kernel:
            continue
        if plan.config.describe_tile() in _UNRELIABLE_TILES.get((target.name, kernel.name), []):
            return None
        outcome = compilers.submit(job, stack).result()
        if outcome.errors or outcome.slowdowns:
            return None
        if counts := vector_counts(plan, outcome):
            worst = max(worst, counts.shortfall())
    return worst


def _fit(wanted: _Wanted, compilers: Pool, stacks: Sequence[OldStack | None]) -> tuned_tables.TunedEntry:
    kernel, problem, target = wanted.configured.kernel, wanted.configured.problem, wanted.configured.context.target
    default = kernel.tiling.heuristic(problem, target)
    passing: list[tuple[Shortfall, Values]] = []
    for changes in [*kernel.tiling.tiles_to_fit(problem, default), {}]:
        values = default.values(target.backend) | changes
        shortfall = _shortfall(wanted, values, compilers, stacks)
        if shortfall is not None:
            passing.append((shortfall, values))
        if shortfall == Shortfall():
            break
    if not passing:
        raise SystemExit(f"no tile passes for {kernel.name} on {wanted.cases[0]}")
    _, best = min(passing, key=lambda pair: pair[0])
    return tuned_tables.new_entry(wanted.configured, best, method="fitted, not timed")


def main(name: str, old_python: str = "", *folders: str) -> None:
    stacks = [None, *(OldStack(old_python, folder) for folder in folders)]
    target = chip(name)
    path = tuned_tables.path_in(tuned_tables.SHIPPED_DIR, target)
    wanted = _wanted(target)
    current = wanted.keys() - tuned_tables.outdated(path, target)
    kept = {
        tuned_tables.key(entry): entry
        for entry in tuned_tables.load(path, target)
        if tuned_tables.key(entry) in current
    }
    with Pool() as compilers, ThreadPoolExecutor(8) as threads:
        fitted = list(threads.map(lambda key: _fit(wanted[key], compilers, stacks), wanted.keys() - kept.keys()))
    tuned_tables.write(path, target, [*kept.values(), *fitted])
    say(f"{len(kept)} entries kept and {len(fitted)} fitted, in {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
