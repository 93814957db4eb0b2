"""The one function through which every kernel runs."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import Tensor

from fused_ops.errors import warn_once
from fused_ops.runtime import lookup, scope
from fused_ops.runtime.plans import Launch, Plan
from fused_ops.runtime.specs import AnyKernel

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Replan(Exception):
    """A stored config did not compile, so its launch wrote nothing."""


def replanning(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Runs a function again when a stored config no longer compiles.

    It must plan and launch, and be able to start over.
    """

    @functools.wraps(function)
    def until_it_compiles(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        while True:
            try:
                return function(*args, **kwargs)
            except _Replan:
                continue

    return until_it_compiles


def _reject(plan: Plan, error: Exception) -> None:
    table = lookup.tables_for(plan.context)[plan.source]
    warn_once(
        f"the config {plan.report.config} for {plan.kernel.name}, from {table.path}, does not compile "
        f"here, so the next source is used. Run `fused-ops tune --retune`. {str(error)[-300:]}"
    )
    lookup.reject(plan)


def launch(plan: Plan, *pointers: Tensor | None) -> None:
    """If the kernel is tunable, call this under `replanning`."""
    current = scope.current()
    if not current.dry_run:
        try:
            plan.context.executor.run(plan.call, pointers)
        except Exception as error:
            if plan.source not in lookup.STORED_SOURCES or not plan.context.executor.is_compile_error(error):
                raise
            _reject(plan, error)
            raise _Replan from error
    for record in current.records:
        record.append(plan.report)
    if current.observer is not None:
        current.observer(plan, pointers)


def announce_torch(kernel: AnyKernel) -> bool:
    """Records that the torch backend stands in for a kernel, and returns whether it should compute."""
    current = scope.current()
    for record in current.records:
        record.append(
            Launch(
                kernel=kernel.name, backend="torch", grid=(), config={}, config_source="heuristic", workspace_bytes=0
            )
        )
    return not current.dry_run
