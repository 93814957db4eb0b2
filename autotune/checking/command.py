"""`fused-ops check`: every operator against float64."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import build, covered_by, small_cases
from fused_ops_autotune.cases.workloads import only_op
from fused_ops_autotune.terminal import print_table, progress, say

import fused_ops
from fused_ops.runtime import scope

_ROWS = (2, 37, 1152)
_LISTS = [(96, 130), (0,), (1031,), (7,), (3, 5, 2, 2)]


class _Checked(NamedTuple):
    case: Case
    worst: accuracy.Verdict
    miss: str | None


def all_cases() -> list[Case]:
    return small_cases(_ROWS, _LISTS)


def _check(case: Case, device: torch.device) -> _Checked:
    with fused_ops.record_launches() as launches:
        worst = accuracy.worst(build(case, device).verdicts(with_eager=True))
    idle = {kernel.name for kernel in covered_by(case)} - {launch.kernel for launch in launches}
    miss = None if worst.passed else "MISS"
    if idle and scope.site_for(device).backend.has_kernels:
        miss = f"MISS: {', '.join(sorted(idle))} did not run"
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


def check(op: str | None = None) -> bool:
    device = machine.device()
    checked = _check_all(only_op(all_cases(), op), device)
    rows, misses = [], sum(one.miss is not None for one in checked)
    for case, worst, miss in checked:
        errors = (f"{error:.1e}" for error in (worst.error, worst.eager_error, worst.limit))
        rows.append((case.name, case.dtype, worst.name, *errors, miss or "ok"))
    backend = scope.site_for(device).backend.name
    title = f"Relative error against float64, on {machine.device_name(device)} (backend: {backend})"
    print_table(title, ["operator", "dtype", "worst result", "ours", "eager", "limit", ""], rows)
    say(f"{len(rows) - misses} of {len(rows)} cases meet the accuracy standard.")
    if reason := machine.missing_kernels():
        say(f"No kernel ran: {reason}. To check the plain PyTorch formulas instead, set FUSED_OPS_BACKEND=torch.")
    return not misses and not reason
