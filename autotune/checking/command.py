"""`fused-ops check`: every operator against float64."""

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


def all_cases() -> list[Case]:
    return small_cases(_ROWS, _LISTS)


def check(op: str | None = None) -> bool:
    device, rows, backends, misses = machine.device(), [], set(), 0
    has_kernels = scope.site_for(device).backend.has_kernels
    with progress() as bar:
        for case in bar.track(only_op(all_cases(), op), description="checking"):
            with fused_ops.record_launches() as launches:
                verdicts = build(case, device).verdicts(with_eager=True)
            backends |= {launch.backend for launch in launches}
            idle = {kernel.name for kernel in covered_by(case)} - {launch.kernel for launch in launches}
            shown = accuracy.worst(verdicts)
            outcome = "ok" if shown.passed else "MISS"
            if idle and has_kernels:
                outcome = f"MISS: {', '.join(sorted(idle))} did not run"
            misses += outcome != "ok"
            errors = (f"{error:.1e}" for error in (shown.error, shown.eager_error, shown.limit))
            rows.append((case.name, case.dtype, shown.name, *errors, outcome))
    title = f"Relative error against float64, on {machine.device_name(device)} (backend: {', '.join(sorted(backends))})"
    print_table(title, ["operator", "dtype", "worst result", "ours", "eager", "limit", ""], rows)
    say(f"{len(rows) - misses} of {len(rows)} cases meet the accuracy standard.")
    if reason := machine.missing_kernels():
        say(f"No kernel ran: {reason}. To check the plain PyTorch formulas instead, set FUSED_OPS_BACKEND=torch.")
    return not misses and not reason
