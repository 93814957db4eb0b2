"""Rebuilds the shipped Ascend tables: for each workload, the largest tile that passes the audit. Nothing is timed.

    python -m fused_ops_autotune.tuning.shipped_tables TARGET[,TARGET...] BISHENGIR_BIN...

The first target is compiled for, with every compiler named. Those after it must have the same unified buffer.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from fused_ops_autotune.auditing.command import jobs_of
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers.pool import Pool
from fused_ops_autotune.terminal import say

import fused_ops
from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.targets import Target
from fused_ops.runtime import tiling, tuned_tables
from fused_ops.runtime.launch import Launch


def _candidates(launch: Launch) -> list[dict[str, int]]:
    """Best first: a row held on chip is read only once, and then the larger tile. The heuristic's comes last."""
    config, problem = launch.config, launch._problem
    if "block" in config:
        return [{"block": config["block"] * factor} for factor in (4, 2, 1)]
    width, rows = problem.shape[2], config["block_rows"]
    if tiling.FAMILIES[launch.kernel] == "pointwise" or config["block_h"] >= width:
        return [{"block_rows": rows * factor} for factor in (4, 2, 1) if rows * factor <= 64]
    on_chip = [{"block_h": tiling.cover(width), "block_rows": 1, "hold_modulation": hold} for hold in (True, False)]
    return [*on_chip, *({"block_h": config["block_h"] * factor} for factor in (2, 1))]


def _fit(cases: list[Case], launch: Launch, target: Target, compilers: Pool, folders: list[str]) -> tuned_tables.Entry:
    problem = launch._problem
    for changes in _candidates(launch):
        config = launch.config | changes
        if ASCEND.config_fault(launch.kernel, config, target) or ASCEND.buffer_fault(problem, config, target):
            continue
        with fused_ops.use_config(launch.kernel, **config):
            jobs = [job for case in cases for one, job in jobs_of(case, target) if one._problem == problem]
        outcomes = (compilers.submit(job, folder).result() for folder in folders for job in jobs)
        if not any(outcome.errors or outcome.slowdowns for outcome in outcomes):
            key = {"kernel": problem.kernel, "variant": problem.variant, "shape": list(problem.shape)}
            return key | {"config": config, "method": "fitted, not timed"}
    raise SystemExit(f"no tile passes for {problem}")


def main(names: str, *folders: str) -> None:
    targets = [chip(name) for name in names.split(",")]
    paths = [tuned_tables.path_in(tuned_tables.SHIPPED_DIR, target) for target in targets]
    for path in paths:
        path.unlink(missing_ok=True)
    problems: dict[tiling.Problem, tuple[list[Case], Launch]] = {}
    for case in workloads.select(whole_flux=True):
        for launch, _ in jobs_of(case, targets[0]):
            if tiling.FAMILIES[launch.kernel] not in ("fixed", "sums"):
                problems.setdefault(launch._problem, ([], launch))[0].append(case)
    with Pool() as compilers, ThreadPoolExecutor(8) as threads:
        entries = list(
            threads.map(lambda found: _fit(found[0], found[1], targets[0], compilers, [*folders]), problems.values())
        )
    for path, target in zip(paths, targets, strict=True):
        tuned_tables.merge(path, target, entries)
        say(f"{len(entries)} entries in {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
