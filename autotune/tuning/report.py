"""What `fused-ops tune` prints at its end."""

import collections
from collections.abc import Sequence
from pathlib import Path

from fused_ops_autotune.terminal import say, settings
from fused_ops_autotune.tuning.contest import Tuned
from fused_ops_autotune.tuning.fitting import Fitted


def print_totals(path: Path, finished: int, known: int, skipped: Sequence[str], pending: int) -> None:
    say(f"{finished} tuned and {known} tuned before, in {path}")
    for line in skipped:
        say(f"Skipped: {line}.")
    if left := pending - finished - len(skipped):
        say(f"{left} are left. Run the same command again to resume.")


def _changes(result: Tuned | Fitted) -> dict[str, int]:
    return {name: value for name, value in result.best.items() if value != result.default[name]}


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"


def _print_dropped(result: Tuned | Fitted, verbose: bool) -> None:
    if verbose:
        for candidate, reason in result.dropped:
            say(f"  dropped {settings(candidate)}: it {reason}")
        return
    for reason, count in collections.Counter(reason.partition(":")[0] for _, reason in result.dropped).items():
        say(f"  dropped 1 candidate: it {reason}" if count == 1 else f"  dropped {count} candidates: each {reason}")


def print_timed(tuned: Tuned, verbose: bool) -> None:
    default, best = _microseconds(tuned.default_seconds), _microseconds(tuned.best_seconds)
    say(f"\n{tuned.kernel}\n  on {tuned.case}")
    if changes := _changes(tuned):
        say(f"  {tuned.default_seconds / tuned.best_seconds:.2f} x as fast: the call took {default}, now {best}")
        say(f"  with {settings(changes)}")
    else:
        say(f"  the default is best: the call takes {default}")
    _print_dropped(tuned, verbose)


def print_fitted(fitted: Fitted, verbose: bool) -> None:
    say(f"\n{fitted.kernel}\n  on {fitted.case}")
    changes = _changes(fitted)
    say(f"  with {settings(changes)}" if changes else "  the default is best")
    if fitted.best_estimate is not None:
        say(f"  estimated at {_microseconds(fitted.best_estimate)}")
    if changes and fitted.default_estimate is not None:
        say(f"  the default was estimated at {_microseconds(fitted.default_estimate)}")
    _print_dropped(fitted, verbose)
