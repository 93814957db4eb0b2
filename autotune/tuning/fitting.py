"""Chooses an Ascend's tiles with no chip, for the shipped tables and for `fused-ops tune --target`. Nothing is timed.

A tile must compile and pass the audit, and should meet the limits on its counts. Of those that do, the one with the
best estimate wins. Estimates cost far less than compilations, so tiles are compiled in that order, until one passes.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.compilers import timing_model
from fused_ops_autotune.compilers.counts import Shortfall, vector_counts
from fused_ops_autotune.compilers.jobs import Job, jobs_of
from fused_ops_autotune.compilers.old_ascend import OldStack
from fused_ops_autotune.compilers.pool import Pool
from joblib import cpu_count

import fused_ops
from fused_ops.backends.base import Target
from fused_ops.runtime import tuned_tables
from fused_ops.runtime.plans import Plan

_TIE = 1.01  # An estimate within this factor of the best is as good, and the smaller tile then wins.
# ascendnpu-ir 1.0.0 plans the buffer differently from run to run, and overflows it with these tiles about once in 100.
_UNRELIABLE_TILES = {"gated_residual_ada_layer_norm_backward": ["4x1536"]}


class Wanted(NamedTuple):
    """Describes an entry that a table should have."""

    plan: Plan  # with the config that is now in force
    cases: list[Case]  # that lead to it


@dataclasses.dataclass(frozen=True)
class Fitted:
    """Says which config one kernel got for one case. An estimate is None where the model describes no such chip."""

    kernel: str
    case: str
    default: dict[str, int]
    best: dict[str, int]
    default_estimate: float | None  # in seconds
    best_estimate: float | None
    dropped: list[tuple[dict[str, int], str]]  # (changes to the heuristic's config, reason)


class NothingFits(Exception):
    """The message completes a sentence that starts with the kernel and its case."""


class _Refused(Exception):
    """The message completes a sentence that starts with the config."""


@dataclasses.dataclass
class _Candidate:
    changes: dict[str, int]
    launches: list[tuple[Plan, Job]]  # one for each case
    estimate: float | None  # in seconds, of the first

    @property
    def plan(self) -> Plan:
        return self.launches[0][0]


def wanted_by(cases: Iterable[Case], target: Target) -> dict[tuned_tables.Key, Wanted]:
    wanted: dict[tuned_tables.Key, Wanted] = {}
    for case in cases:
        for plan, _ in jobs_of(case, target):
            if plan.kernel.tiling.tiles_to_fit(plan.problem, target, plan.config):
                wanted.setdefault(tuned_tables.key_of(plan), Wanted(plan, [])).cases.append(case)
    return wanted


def _best_first(candidates: Sequence[_Candidate]) -> Iterator[_Candidate]:
    """The model takes for granted that loads overlap arithmetic, so any tile with two buffers beats one without.

    With no estimates, the order stays the tiling's own.
    """
    waiting = list(candidates)
    while waiting:
        rivals = [one for one in waiting if one.plan.config.multibuffer] or waiting
        estimated = [(one, one.estimate) for one in rivals if one.estimate is not None]
        least = min((estimate for _, estimate in estimated), default=math.inf)
        tied = [one for one, estimate in estimated if estimate <= _TIE * least]
        best = min(tied, key=lambda one: one.plan.config.tile_elements, default=rivals[0])
        waiting.remove(best)
        yield best


class Fitter:
    """A tile must pass with this environment's compiler and with each of `old_stacks`, and gets its worst counts."""

    def __init__(self, compilers: Pool, target: Target, old_stacks: Sequence[OldStack] = ()) -> None:
        self._compilers, self._target, self._stacks = compilers, target, [None, *old_stacks]

    def _estimate(self, plan: Plan, job: Job) -> float | None:
        question = timing_model.question_about(plan, job) if timing_model.describes(self._target) else None
        try:
            return None if question is None else self._compilers.estimate(question).result()
        except timing_model.NoEstimate as cause:
            raise _Refused(f"has no estimate: {cause}") from None

    def _candidate(self, wanted: Wanted, base: dict[str, int], changes: dict[str, int]) -> _Candidate:
        kernel, key = wanted.plan.kernel, tuned_tables.key_of(wanted.plan)
        try:
            with fused_ops.use_config(kernel.name, **base | changes):
                planned = [pair for case in wanted.cases for pair in jobs_of(case, self._target)]
        except fused_ops.ArgumentError as error:
            raise _Refused(f"is impossible: {error}") from None
        launches = [(plan, job) for plan, job in planned if tuned_tables.key_of(plan) == key]
        return _Candidate(changes, launches, self._estimate(*launches[0]))

    def _shortfall(self, candidate: _Candidate) -> Shortfall:
        if candidate.plan.config.describe_tile() in _UNRELIABLE_TILES.get(candidate.plan.kernel.name, []):
            raise _Refused("does not always compile")
        worst = Shortfall()
        for stack, (plan, job) in itertools.product(self._stacks, candidate.launches):
            outcome = self._compilers.submit(job, stack).result()
            if faults := outcome.errors + outcome.slowdowns:
                raise _Refused(faults[0])
            if counts := vector_counts(plan, outcome):
                worst = max(worst, counts.shortfall())
        return worst

    def fit(self, wanted: Wanted) -> Fitted:
        """If no tile meets the limits, the one that is nearest to them wins."""
        tiling, problem, backend = wanted.plan.kernel.tiling, wanted.plan.problem, self._target.backend
        heuristic = tiling.heuristic(problem, self._target)
        base = heuristic.values(backend)
        candidates, dropped = [], []
        for changes in [*tiling.tiles_to_fit(problem, self._target, heuristic), {}]:
            try:
                candidates.append(self._candidate(wanted, base, changes))
            except _Refused as reason:
                dropped.append((changes, str(reason)))

        passing: list[tuple[Shortfall, _Candidate]] = []
        for candidate in _best_first(candidates):
            try:
                passing.append((self._shortfall(candidate), candidate))
            except _Refused as reason:
                dropped.append((candidate.changes, str(reason)))
                continue
            if passing[-1][0] == Shortfall():
                break
        if not passing:
            raise NothingFits(f"has no tile that passes. The last {dropped[-1][1]}")
        _, best = min(passing, key=lambda pair: pair[0])
        dropped += [(one.changes, f"misses a limit: {short}") for short, one in passing if one is not best]

        default, default_estimate = wanted.plan.config.values(backend), None
        with contextlib.suppress(_Refused):
            default_estimate = self._candidate(wanted, default, {}).estimate
        return Fitted(
            kernel=wanted.plan.kernel.name,
            case=str(wanted.cases[0]),
            default=default,
            best=base | best.changes,
            default_estimate=default_estimate,
            best_estimate=best.estimate,
            dropped=dropped,
        )


@contextlib.contextmanager
def fitting(
    wanted: Sequence[Wanted], target: Target, old_stacks: Sequence[OldStack] = ()
) -> Iterator[list["Future[Fitted]"]]:
    """Gives a future for each entry, and fits them in that order. Leaving the block abandons those that remain."""
    if timing_model.describes(target):
        timing_model.require()
    with Pool() as compilers:
        threads = ThreadPoolExecutor(2 * cpu_count())  # each mostly waits for a compiler
        try:
            fitter = Fitter(compilers, target, old_stacks)
            yield [threads.submit(fitter.fit, one) for one in wanted]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def entry_for(wanted: Wanted, fitted: Fitted) -> tuned_tables.TunedEntry:
    return tuned_tables.new_entry(wanted.plan, fitted.best, method=tuned_tables.FITTED)
