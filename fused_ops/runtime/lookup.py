"""The one place where a launch gets its block config."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fused_ops.backends.base import Target
from fused_ops.backends.config import Config
from fused_ops.errors import ArgumentError, warn_once
from fused_ops.runtime import tuned_tables
from fused_ops.runtime.plans import Configured, LaunchContext
from fused_ops.runtime.scope import forget_plans
from fused_ops.runtime.specs import AnyKernel, ConfigT, KernelSpec, ProblemT

STORED_SOURCES = ("user", "shipped")


class TableFile(NamedTuple):
    path: Path
    target: Target  # the chip that it names


class _Rejection(NamedTuple):
    kernel: AnyKernel
    variant: str
    target: Target
    config: Config


_rejected: set[_Rejection] = set()


def reject(configured: Configured) -> None:
    """The device's compiler has refused this stored config. Later plans pass over it, at any shape."""
    _rejected.add(
        _Rejection(configured.kernel, configured.problem.variant, configured.context.target, configured.config)
    )
    forget_plans()


def tables_for(context: LaunchContext) -> dict[str, TableFile]:
    """Returns the tables by source, in look-up order."""
    shipped = context.target
    if not tuned_tables.path_in(tuned_tables.SHIPPED_DIR, shipped).exists():
        shipped = context.backend.shipped_as(context.target)
    return {
        "user": TableFile(
            tuned_tables.path_in(tuned_tables.user_dir(context.config_dir), context.target), context.target
        ),
        "shipped": TableFile(tuned_tables.path_in(tuned_tables.SHIPPED_DIR, shipped), shipped),
    }


def _distance(tuned_shape: Sequence[int], shape: Sequence[int]) -> tuple[float, float]:
    """The last size counts first: it is H, or a list's number of elements."""
    gaps = [abs(math.log(tuned / max(size, 1))) for tuned, size in zip(tuned_shape, shape, strict=True)]
    return gaps[-1], sum(gaps[:-1])


def _stored_configs(
    kernel: KernelSpec[ProblemT, ConfigT], problem: ProblemT, context: LaunchContext, table: TableFile, default: ConfigT
) -> Iterator[ConfigT]:
    """Returns the stored configs that can serve: those that were timed first, and among those the nearest."""
    entries = [
        entry
        for entry in tuned_tables.load(table.path, table.target)
        if entry["kernel"] == kernel.name and entry["variant"] == problem.variant
    ]
    entries.sort(key=lambda entry: (tuned_tables.is_fitted(entry), _distance(entry["shape"], problem.shape)))
    for entry in entries:
        config = default.changed(default.completed(entry["config"]), context.backend.name)
        if not problem.can_borrow(config, entry["shape"], context.backend):
            continue
        if fault := context.backend.buffer_fault(config, problem.per_element, context.target):
            warn_once(f"the tuned table {table.path} has an impossible config for {kernel.name}: {fault}.")
        elif _Rejection(kernel, problem.variant, context.target, config) not in _rejected:
            yield config


def _without_overrides(
    kernel: KernelSpec[ProblemT, ConfigT], problem: ProblemT, context: LaunchContext
) -> tuple[ConfigT, str]:
    default = kernel.tiling.heuristic(problem, context.target)
    if kernel.is_tunable:
        for source, table in tables_for(context).items():
            for config in _stored_configs(kernel, problem, context, table, default):
                return config, source
    return default, "heuristic"


@functools.lru_cache(maxsize=4096)
def _look_up(kernel: AnyKernel, problem: ProblemT, context: LaunchContext) -> Configured:
    config, source = _without_overrides(kernel, problem, context)
    overrides = {name: value for overridden, name, value in context.overrides if overridden == kernel.name}
    if overrides:
        config, source = config.changed(overrides, context.backend.name), "override"
        fault = context.backend.config_fault(config, context.target)
        if fault := fault or context.backend.buffer_fault(config, problem.per_element, context.target):
            raise ArgumentError(f"use_config({kernel.name!r}) gives an impossible config: {fault}")
    return Configured(kernel=kernel, problem=problem, context=context, config=config, source=source)


def look_up(
    kernel: KernelSpec[ProblemT, ConfigT], problem: ProblemT, context: LaunchContext
) -> Configured[ProblemT, ConfigT]:
    """Takes the config from an override, the user's table, the shipped table or the heuristic."""
    return _look_up(kernel, problem, context)
