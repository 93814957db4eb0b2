"""Finds the best config for one kernel on one case.

On an accelerator, the candidates compile in parallel. The default goes through the same steps, as a control. On a CPU,
candidates are checked at a small size, and the winner again at full size.
"""

import contextlib
import dataclasses
import enum
import itertools
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from fused_ops_autotune.cases import sizing
from fused_ops_autotune.cases.base import Case, Trial
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.compilers.jobs import Outcome, jobs_of
from fused_ops_autotune.compilers.pool import Pool
from fused_ops_autotune.terminal import say
from fused_ops_autotune.timing import Clock

import fused_ops
from fused_ops.runtime import tuned_tables
from fused_ops.runtime.plans import Configured
from fused_ops.runtime.specs import ChangeGroup

_GLANCE_SECONDS, _TIMING_SECONDS = 0.001, 0.01
_TOO_SLOW = 1.25  # times the best so far, at a glance
_LARGE_FOR_A_CPU_ORACLE = 2**20  # elements. Above it, only the winner is checked at full size
_MARGIN = 0.99  # a winner must be this much of the default, or less


class OutOfTime(Exception):
    pass


class NoContest(Exception):
    """The default could not be compared with anything, so nothing may be saved as timed."""


class BadDefault(NoContest):
    pass


class Cause(enum.Enum):
    IMPOSSIBLE = enum.auto()
    DOES_NOT_COMPILE = enum.auto()
    WORSE = enum.auto()  # inaccurate, or slow


class Objection(NamedTuple):
    cause: Cause
    text: str  # completes a sentence that starts with the config


@dataclasses.dataclass
class Candidate:
    changes: dict[str, int]
    compiled: "Future[Outcome] | None" = None
    seconds: float = float("inf")
    dropped: Objection | None = None


@dataclasses.dataclass(frozen=True)
class Tuned:
    kernel: str
    case: str
    default: dict[str, int]
    best: dict[str, int]
    default_seconds: float
    best_seconds: float
    dropped: list[tuple[dict[str, int], str]]  # (changes to the default, reason)


def space(default: Configured) -> list[ChangeGroup]:
    return default.kernel.tiling.search_space(default.problem, default.context.target, default.config)


class Contest:
    def __init__(self, case: Case, default: Configured) -> None:
        self.case, self.default, self.kernel, self.target = case, default, default.kernel, default.context.target
        self.default_values = default.config.values(self.target.backend)
        self.key = tuned_tables.key_of(default)
        self.groups = [[Candidate(changes) for changes in group] for group in space(default)]
        self._control = Candidate({})  # the default, through the same compiler and checks as the others

    def _using(self, changes: dict[str, int]) -> contextlib.AbstractContextManager[None]:
        return fused_ops.use_config(self.kernel.name, **self.default_values | changes)

    def _submit(self, candidate: Candidate, compilers: Pool | None) -> None:
        try:
            with self._using(candidate.changes):
                jobs = [job for plan, job in jobs_of(self.case, self.target) if plan.kernel is self.kernel]
        except fused_ops.ArgumentError as error:
            candidate.dropped = Objection(Cause.IMPOSSIBLE, f"is impossible: {error}")
        else:
            candidate.compiled = None if compilers is None else compilers.submit(jobs[0])

    def start_compiling(self, compilers: Pool | None) -> None:
        self._submit(self._control, compilers)
        for group in self.groups:
            for candidate in group:
                self._submit(candidate, compilers)

    def _trusts_compilers(self) -> bool:
        """If the compilers fail on the default too, their failures say nothing about the candidates."""
        errors = [] if self._control.compiled is None else self._control.compiled.result().errors
        if errors:
            say(
                f"The offline compiler fails on the default of {self.kernel.name} too ({errors[0]}). "
                "Its candidates will compile on the device, one at a time."
            )
        return not errors

    def _time(self, changes: dict[str, int], trials: Sequence[Trial], clock: Clock, seconds: float) -> float:
        with self._using(changes):
            return clock.time([trial.run for trial in trials], seconds).seconds

    def _inaccuracy(self, candidate: Candidate, trial: Trial) -> Objection | None:
        try:
            with self._using(candidate.changes):
                missed = [verdict.name for verdict in trial.verdicts() if not verdict.passed]
        except Exception as error:  # the device's compiler has limits that the offline one does not know
            if sizing.is_out_of_memory(error) and candidate is self._control:
                raise
            last_line = str(error).strip().splitlines()[-1:]
            return Objection(Cause.DOES_NOT_COMPILE, f"does not compile or launch: {last_line}")
        return Objection(Cause.WORSE, f"misses the accuracy standard in {', '.join(missed)}") if missed else None

    def _objection(
        self, candidate: Candidate, screen: Trial, trials: Sequence[Trial], clock: Clock, best: float
    ) -> Objection | None:
        if candidate.compiled is not None:
            outcome = candidate.compiled.result()
            if outcome.errors:
                return Objection(Cause.DOES_NOT_COMPILE, outcome.errors[0])
            if spilled := outcome.figures.get("spilled_bytes"):
                return Objection(Cause.WORSE, f"spills {spilled} bytes")
        if inaccuracy := self._inaccuracy(candidate, screen):
            return inaccuracy
        if self._time(candidate.changes, trials, clock, _GLANCE_SECONDS) > _TOO_SLOW * best:
            return Objection(Cause.WORSE, "is too slow")
        return None

    def run(self, trials: Sequence[Trial], clock: Clock, compilers: Pool | None, deadline: float) -> Tuned:
        is_large = trials[0].device.type == "cpu" and self.case.elements > _LARGE_FOR_A_CPU_ORACLE
        screen = build(sizing.scaled_down(self.case), trials[0].device) if is_large else trials[0]
        if not self._trusts_compilers():
            compilers = None
            for candidate in itertools.chain(*self.groups):
                candidate.compiled = None
        default = self._control
        if fault := self._inaccuracy(default, screen):
            raise BadDefault(f"has a default config that {fault.text}")
        default.seconds = self._time({}, trials, clock, _TIMING_SECONDS)
        tried = [default]

        def attempt(candidate: Candidate) -> None:
            if time.monotonic() > deadline:
                raise OutOfTime
            best = min(other.seconds for other in tried)
            candidate.dropped = candidate.dropped or self._objection(candidate, screen, trials, clock, best)
            if not candidate.dropped:
                candidate.seconds = self._time(candidate.changes, trials, clock, _TIMING_SECONDS)
            tried.append(candidate)

        combined = Candidate({})
        for group in self.groups:
            for candidate in group:
                attempt(candidate)
            fastest = min([default, *group], key=lambda candidate: candidate.seconds)
            if fastest.seconds <= _MARGIN * default.seconds:  # The device idles while a combination compiles.
                combined.changes |= fastest.changes
        if all(combined.changes != candidate.changes for candidate in tried):
            self._submit(combined, compilers)
            attempt(combined)
        objections = [candidate.dropped for candidate in tried if candidate.dropped]
        uncompiled = [one for one in objections if one.cause is Cause.DOES_NOT_COMPILE]
        impossible = [one for one in objections if one.cause is Cause.IMPOSSIBLE]
        if uncompiled and len(uncompiled) + len(impossible) == len(tried) - 1:  # all but the default
            raise NoContest(f"has no candidate that compiles. The first {uncompiled[0].text}")

        # The least of many noisy times flatters the winner, so it meets the default again, in turns.
        winner = min(tried, key=lambda candidate: candidate.seconds)
        before = after = default.seconds
        if winner is not default:
            rounds = [
                [self._time(c.changes, trials, clock, _TIMING_SECONDS) for c in (default, winner)] for _ in range(3)
            ]
            before, after = map(statistics.median, zip(*rounds, strict=True))
            if after > _MARGIN * before:
                winner.dropped = Objection(Cause.WORSE, "did not win when timed again")
            elif is_large:
                winner.dropped = self._inaccuracy(winner, trials[0])
            if winner.dropped:
                winner, after = default, before
        dropped = [(candidate.changes, candidate.dropped.text) for candidate in tried if candidate.dropped]
        return Tuned(
            kernel=self.kernel.name,
            case=str(self.case),
            default=self.default_values,
            best=self.default_values | winner.changes,
            default_seconds=before,
            best_seconds=after,
            dropped=dropped,
        )
