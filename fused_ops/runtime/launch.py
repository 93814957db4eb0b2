"""The one function through which every kernel runs."""

import dataclasses
import functools
import importlib
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from fused_ops.errors import warn_once
from fused_ops.runtime import lookup, scope
from fused_ops.runtime.scope import Site
from fused_ops.runtime.tiling import Config, Problem

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """A planned launch, as `record_launches` reports it. Plans are cached, so it refers to no tensor."""

    kernel: str
    backend: str
    grid: tuple[int, ...]
    config: dict[str, int]
    config_source: str
    workspace_bytes: int
    _site: Site = dataclasses.field(repr=False)
    _problem: Problem = dataclasses.field(repr=False)
    _function: str = dataclasses.field(repr=False)  # "module.name", under fused_ops.kernels
    _arguments: Mapping[str, Any] = dataclasses.field(repr=False)  # all but the pointers
    _options: Mapping[str, Any] = dataclasses.field(repr=False)  # for the compiler

    @functools.cached_property
    def _bound(self) -> tuple[Any, dict[str, Any]]:
        return bind(self._function, self._arguments)


def bind(function: str, arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The jit function, and its arguments with Triton's dtypes in place of torch's."""
    import triton.language as tl

    module, name = function.rsplit(".", 1)
    converted = {
        key: getattr(tl, dtype_name(value)) if isinstance(value, torch.dtype) else value
        for key, value in arguments.items()
    }
    return getattr(importlib.import_module(f"fused_ops.kernels.{module}"), name), converted


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def eviction_policy(config: Config) -> str:
    return "evict_first" if config.get("evict_first") else ""


def plan_launch(
    site: Site,
    problem: Problem,
    choice: tuple[Config, str],
    function: str,
    units: int,
    arguments: Mapping[str, Any],
    workspace_bytes: int = 0,
) -> Launch:
    """`choice` is what `look_up` gave. `units` is the number of pieces of work that the programs share."""
    config, source = choice
    backend, target = site.backend, site.target
    # Kernels loop over their units of work, so any grid is right. `programs_per_core` 0 means one program a unit.
    programs = min(units, config["programs_per_core"] * target.cores or units, backend.max_grid(target))
    return Launch(
        kernel=problem.kernel,
        backend=backend.name,
        grid=(max(1, programs),),
        config=dict(config),
        config_source=source,
        workspace_bytes=workspace_bytes,
        _site=site,
        _problem=problem,
        _function=function,
        _arguments=types.MappingProxyType(dict(arguments)),
        _options=backend.compiler_options(problem, config, target),
    )


class _Replan(Exception):
    """A stored config did not compile, so its launch wrote nothing."""


def replanning(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For a function that plans and launches, and can start over: it does when a stored config no longer compiles."""

    @functools.wraps(function)
    def until_it_compiles(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        while True:
            try:
                return function(*args, **kwargs)
            except _Replan:
                continue

    return until_it_compiles


def _run(plan: Launch, pointers: Sequence[torch.Tensor | None]) -> None:
    site = plan._site
    try:
        site.runner.run(plan, pointers)
    except Exception as error:
        if plan.config_source not in lookup.STORED_SOURCES or not site.runner.is_compile_error(error):
            raise
        warn_once(
            f"the config {plan.config} for {plan.kernel}, from {lookup.table_paths(site)[plan.config_source]}, does "
            f"not compile here, so the next source is used. Run `fused-ops tune --retune`. {str(error)[-300:]}"
        )
        lookup.reject(plan._problem, site.target, plan.config)
        raise _Replan from error


def launch(plan: Launch, *pointers: torch.Tensor | None) -> None:
    """If the kernel has tuned configs, call this under `replanning`."""
    current = scope.current()
    if not current.dry_run:
        _run(plan, pointers)
    for observer in current.observers:
        observer(plan, pointers)


def announce_torch(site: Site, kernel: str) -> bool:
    """Record that the torch backend stands in for a kernel, and say whether it should compute."""
    current = scope.current()
    for observer in current.observers:
        observer(Launch(kernel, "torch", (), {}, "heuristic", 0, site, Problem(kernel, "", ()), "", {}, {}), ())
    return not current.dry_run
