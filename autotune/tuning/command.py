"""`fused-ops tune`: tunes ahead of time, on scratch tensors, into the user's table."""

import collections
import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.cases import shape_files, sizing, workloads
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import covered_by
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers import pool
from fused_ops_autotune.compilers.jobs import MissingCompiler, jobs_of
from fused_ops_autotune.terminal import progress, say
from fused_ops_autotune.timing import Clock, rotation
from fused_ops_autotune.tuning import absent_chip, report
from fused_ops_autotune.tuning.contest import BadDefault, Contest, NoContest, OutOfTime, Tuned
from fused_ops_autotune.tuning.fitting import Fitted

from fused_ops import ArgumentError
from fused_ops.backends.base import Target
from fused_ops.checks import check_number
from fused_ops.rows.reductions import COLUMN_SUMS
from fused_ops.runtime import lookup, scope, tuned_tables

DEFAULT_BUDGET = 440.0  # with start-up, under eight minutes
_COMPILE_AHEAD = 8  # contests


def _cases(
    op: str | None,
    shape: str | Sequence[int] | None,
    dtype: str | None,
    workload: str | None,
    shapes: str | os.PathLike[str] | None,
) -> list[Case]:
    if shapes is None:
        return workloads.most_valuable_first(workloads.select(op, workload, dtype, shape))
    return shape_files.select(Path(shapes), op, workload, dtype, shape)


def _contests(cases: Sequence[Case], target: Target) -> list[Contest]:
    contests: dict[tuned_tables.Key, Contest] = {}
    for case in cases:
        for plan, _ in jobs_of(case, target):
            kernel = plan.kernel
            if kernel.is_tunable and kernel in covered_by(case):
                contest = Contest(case, plan)
                contests.setdefault(contest.key, contest)
    if not contests:
        raise ArgumentError("the selection launches no kernel that can be tuned")
    # Should the budget run out, it is the small second launches that are left.
    return sorted(contests.values(), key=lambda contest: contest.kernel is COLUMN_SUMS)


def _compilers(context: scope.LaunchContext) -> contextlib.AbstractContextManager[pool.Pool | None]:
    if context.device.type != "cpu":  # where compilers would take the cores that are being timed
        try:
            pool.require(context.target)
            return pool.Pool()
        except MissingCompiler as missing:
            say(f"Candidates will compile one at a time: {missing}")
    return contextlib.nullcontext()


def _run(contest: Contest, clock: Clock, compilers: pool.Pool | None, deadline: float) -> Tuned:
    """A default that came from a table may no longer work. The next source's then takes its place."""
    trials = rotation(contest.case, clock.device)
    while True:
        try:
            return contest.run(trials, clock, compilers, deadline)
        except BadDefault:
            if contest.default.source not in lookup.STORED_SOURCES:
                raise
        lookup.reject(contest.default)
        contest = next(one for one in _contests([contest.case], contest.target) if one.key == contest.key)
        contest.start_compiling(compilers)


def tune(
    op: str | None = None,
    shape: str | Sequence[int] | None = None,
    dtype: str | torch.dtype | None = None,
    workload: str | None = None,
    shapes: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    retune: bool = False,
    verbose: bool = False,
    target: str | None = None,
) -> list[Tuned] | list[Fitted]:
    """Tune block configs for this machine's device, and save each to the user's table as it is found.

    A case that is too large, or whose candidates cannot run, is skipped and reported. If the table cannot be written,
    that is a warning, and nothing is tuned.

    Args:
        op: Only this operator, such as `"ada_layer_norm"` or `"adam"`.
        shape: `"BxSxH"`, or those three sizes. For a list operator, B tensors of S x H.
        dtype: Another dtype than the workload's own.
        workload: Only this model's shapes, such as `"flux1"`.
        shapes: A file of calls that `FUSED_OPS_RECORD` noted, in place of `shape` and `workload`.
        budget: Seconds after which nothing new is started. By default 440.
        retune: Also tune what is already tuned and up to date.
        verbose: Print every dropped candidate, with the reason.
        target: An Ascend that need not be here, such as `"Ascend910B2"`. Its table is then fitted by compiling, and by
            the estimates of Huawei's timing model. Nothing runs, and no entry that was timed is replaced.

    Returns:
        A record for each kernel and case that was tuned, with `kernel`, `case`, the `default` and `best` configs,
        `default_seconds`, `best_seconds` and the `dropped` candidates. With a `target`, it has `default_estimate` and
        `best_estimate` in place of the two times.

    Raises:
        ArgumentError: If the options select nothing, the shapes file is faulty, or every case was skipped.
    """
    budget = DEFAULT_BUDGET if budget is None else budget
    check_number("budget", budget)
    deadline = time.monotonic() + budget
    dtype = None if dtype is None else str(dtype).removeprefix("torch.")
    cases = _cases(op, shape, dtype, workload, shapes)
    if target is not None:
        return absent_chip.fit_table(cases, chip(target), deadline, retune, verbose)
    if shape is None and shapes is None:
        cases = sizing.sized_for_machine(cases)
    return _time_on_device(cases, deadline, retune, verbose)


def _time_on_device(cases: Sequence[Case], deadline: float, retune: bool, verbose: bool) -> list[Tuned]:
    context = scope.context_for(machine.device())
    if not context.backend.has_kernels:
        raise ArgumentError(f"the torch backend has nothing to tune: {machine.missing_kernels() or 'it was asked for'}")
    path = lookup.tables_for(context)["user"].path
    tuned_tables.forget()
    scope.forget_plans()
    stored = tuned_tables.load(path, context.target)
    timed = {tuned_tables.key(entry) for entry in stored if not tuned_tables.is_fitted(entry)}
    known = set() if retune else timed - tuned_tables.outdated(path, context.target)
    contests = _contests(cases, context.target)
    pending = [contest for contest in contests if contest.key not in known]
    if not tuned_tables.merge(path, context.target, []):  # find out now, not after minutes of work
        return []

    finished: list[Tuned] = []
    skipped: list[str] = []
    try:
        with _compilers(context) as compilers, progress() as bar, contextlib.suppress(OutOfTime):
            clock, waiting = Clock(context.device), collections.deque(pending)
            for index, contest in enumerate(bar.track(pending, description="tuning")):
                while waiting and len(pending) - len(waiting) <= index + (_COMPILE_AHEAD if compilers else 0):
                    waiting.popleft().start_compiling(compilers)
                if time.monotonic() > deadline:
                    break
                try:
                    with sizing.fitting(contest.case, context.device):
                        tuned = _run(contest, clock, compilers, deadline)
                except (sizing.TooLarge, NoContest) as cause:
                    skipped.append(f"{contest.kernel.name} on {contest.case} {cause}")
                    continue
                entry = tuned_tables.new_entry(contest.default, tuned.best, method="timed")
                entry["seconds"], entry["default_seconds"] = tuned.best_seconds, tuned.default_seconds
                tuned_tables.merge(path, context.target, [entry])
                finished.append(tuned)
    finally:
        scope.forget_plans()
        report.print_totals(path, len(finished), len(contests) - len(pending), skipped, len(pending))
        for tuned in finished:
            report.print_timed(tuned, verbose)
    if skipped and len(skipped) == len(contests):
        raise ArgumentError(f"nothing was tuned: {skipped[0]}")
    return finished
