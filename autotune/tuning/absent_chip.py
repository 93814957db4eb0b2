"""`fused-ops tune --target`: fits the user's table for an Ascend that need not be there."""

import concurrent.futures
import threading
import time
from collections.abc import Sequence

from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.compilers import pool
from fused_ops_autotune.terminal import progress, say
from fused_ops_autotune.tuning import fitting, report

from fused_ops import ArgumentError
from fused_ops.backends.base import Target
from fused_ops.runtime import lookup, scope, tuned_tables


def fit_table(
    cases: Sequence[Case], target: Target, deadline: float, retune: bool, verbose: bool
) -> list[fitting.Fitted]:
    """Saves each entry as it is found. An entry that was timed is never replaced."""
    if target.backend != "ascend":
        raise ArgumentError(f"target is {target.arch!r}; expected an Ascend. Any other device is tuned by timing it")
    pool.require(target)
    tuned_tables.forget()
    scope.forget_plans()
    wanted = fitting.wanted_by(cases, target)
    if not wanted:
        raise ArgumentError("the selection launches no kernel that can be tuned without a chip")
    path = lookup.tables_for(next(iter(wanted.values())).plan.context)["user"].path
    stored, outdated = tuned_tables.load(path, target), tuned_tables.outdated(path, target)
    known = {tuned_tables.key(entry) for entry in stored if not tuned_tables.is_fitted(entry)}
    if not retune:
        known |= set(map(tuned_tables.key, stored)) - outdated
    pending = [one for key, one in wanted.items() if key not in known]
    if not tuned_tables.merge(path, target, []):  # find out now, not after minutes of work
        return []

    finished: list[fitting.Fitted] = []
    skipped: list[str] = []
    try:
        with fitting.fitting(pending, target) as futures, progress() as bar:
            for one, future in bar.track(zip(pending, futures, strict=True), len(pending), description="fitting"):
                seconds_left = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
                if not concurrent.futures.wait([future], seconds_left).done:
                    break
                try:
                    fitted = future.result()
                except fitting.NothingFits as cause:
                    skipped.append(f"{one.plan.kernel.name} on {one.cases[0]} {cause}")
                    continue
                tuned_tables.merge(path, target, [fitting.entry_for(one, fitted)])
                finished.append(fitted)
    finally:
        scope.forget_plans()
        report.print_totals(path, len(finished), len(wanted) - len(pending), skipped, len(pending))
        if finished:
            say("Nothing was run: these are estimates, not speeds. Timings on a chip will overrule them.")
        for fitted in finished:
            report.print_fitted(fitted, verbose)
    if len(skipped) == len(wanted):
        raise ArgumentError(f"nothing was tuned: {skipped[0]}")
    return finished
