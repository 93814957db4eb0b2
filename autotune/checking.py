"""`fused-ops check`: every operator against float64."""

import collections
import contextvars
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import FAMILIES, build, covered_by
from fused_ops_autotune.cases.workloads import only_op
from fused_ops_autotune.terminal import print_table, progress, say

import fused_ops
from fused_ops.runtime import scope


class _Checked(NamedTuple):
    case: Case
    worst: accuracy.Verdict
    miss: str | None


def all_cases() -> list[Case]:
    return [case for family in FAMILIES for case in family.checked]


def _check(case: Case, device: torch.device) -> _Checked:
    with fused_ops.record_launches() as launches:
        worst = accuracy.worst(build(case, device).verdicts(with_eager=True))
    idle = {kernel.name for kernel in covered_by(case)} - {launch.kernel for launch in launches}
    miss = None if worst.passed else f"{worst.name} is inaccurate"
    if idle and scope.context_for(device).backend.has_kernels:
        miss = f"{', '.join(sorted(idle))} did not run"
    return _Checked(case, worst, miss)


def _check_all(cases: list[Case], device: torch.device) -> list[_Checked]:
    """On a CPU, much of a first run is the C compiler's time, which threads can overlap."""
    threads = ThreadPoolExecutor(2 if machine.cpu_work() is machine.CpuWork.REAL else 1)
    try:
        futures = [threads.submit(contextvars.copy_context().run, _check, case, device) for case in cases]
        with progress() as bar:
            return [future.result() for future in bar.track(futures, description="checking")]
    finally:
        threads.shutdown(cancel_futures=True)


def _print_cases(checked: list[_Checked]) -> None:
    tables = collections.defaultdict(list)
    for case, worst, miss in checked:
        errors = (f"{error:.1e}" for error in (worst.error, worst.eager_error, worst.limit))
        tables[case.op].append((" ".join([case.dtype, *case.options]), worst.name, *errors, "failed" if miss else "ok"))
    for op, rows in tables.items():
        print_table(op, ["case", "worst result", "ours", "eager", "limit", ""], rows)


def _print_operators(checked: list[_Checked]) -> None:
    rows = []
    for op in dict.fromkeys(one.case.op for one in checked):
        own = [one for one in checked if one.case.op == op]
        worst = accuracy.worst(one.worst for one in own)
        passed = sum(one.miss is None for one in own)
        rows.append((op, f"{passed} of {len(own)}", f"{worst.error:.1e}", f"{worst.limit:.1e}"))
    title = "Relative error against float64. The largest is that of the coarsest dtype."
    print_table(title, ["operator", "cases passed", "largest error", "its limit"], rows)


def check(op: str | None = None, verbose: bool = False) -> bool:
    device = machine.device()
    checked = _check_all(only_op(all_cases(), op), device)
    missed = [one for one in checked if one.miss is not None]
    say(f"{len(checked) - len(missed)} of {len(checked)} cases meet the accuracy standard.")
    say(f"On {machine.device_name(device)} (backend: {scope.context_for(device).backend.name})")
    if reason := machine.missing_kernels():
        say(f"No kernel ran: {reason}. To check the plain PyTorch formulas instead, set FUSED_OPS_BACKEND=torch.")
    for one in missed:
        say(f"MISS: {one.case}: {one.miss}")
    _print_operators(checked)
    _print_cases(checked if verbose else missed)
    return not missed and not reason
