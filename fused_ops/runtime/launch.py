"""The one function through which every kernel runs."""

import dataclasses
import functools
import importlib
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fused_ops.errors import warn_once
from fused_ops.runtime import scope, tiling
from fused_ops.runtime.scope import Site
from fused_ops.runtime.tiling import Config, Problem

_LARGE_FOR_INTERPRETER = 2**24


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
    backend = site.target.backend
    options: dict[str, Any] = {}
    if backend == "gpu":
        # Without contraction, optimizer results cannot depend on the block config, so replicas stay identical.
        contract = tiling.FAMILIES[problem.kernel] in ("norm", "pointwise")
        options = {"num_warps": config["num_warps"], "num_stages": 1, "enable_fp_fusion": contract}
        if not site.target.is_amd:
            # What lets a core hold all its programs at once. Given no limit, ptxas guesses one, and spills to meet it.
            resident_warps = config["num_warps"] * max(1, config["programs_per_core"])
            options["maxnreg"] = max(64, min(255, 2048 // resident_warps))
    elif backend == "ascend":
        options = {"multibuffer": bool(config["multibuffer"])}
    grid = (tiling.grid_size(units, config, site.target),)
    frozen = types.MappingProxyType(dict(arguments))
    return Launch(
        problem.kernel, backend, grid, dict(config), source, workspace_bytes, site, problem, function, frozen, options
    )


def _announce(plan: Launch, pointers: Sequence[torch.Tensor | None]) -> bool:
    """Tell the observers, and say whether the work is to be done."""
    current = scope.current()
    for observer in current.observers:
        observer(plan, pointers)
    return not current.dry_run


def launch(plan: Launch, *pointers: torch.Tensor | None) -> None:
    if not _announce(plan, pointers):
        return
    kernel, arguments = plan._bound
    device = plan._site.device
    if device.type == "cpu":
        from fused_ops.runtime import interpreter

        shape = plan._problem.shape
        if (math.prod(shape) if len(shape) == 3 else shape[-1]) > _LARGE_FOR_INTERPRETER:
            warn_once(
                "large work is running in Triton's interpreter, which is for checking and is slow. "
                'For speed on a CPU, set FUSED_OPS_BACKEND=torch or use fused_ops.use_backend("torch").'
            )
        interpreter.run(kernel, plan.grid, pointers, arguments)
    else:
        # Triton launches on the current device, and on that device's current stream.
        with torch.get_device_module(device).device(device.index):
            kernel[plan.grid](*pointers, **arguments, **plan._options)


def announce_torch(site: Site, kernel: str) -> bool:
    """Record that the torch backend stands in for a kernel, and say whether it should compute."""
    return _announce(Launch(kernel, "torch", (), {}, "heuristic", 0, site, Problem(kernel, "", ()), "", {}, {}), ())
