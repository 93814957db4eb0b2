"""A launch in a form that can be sent to a compiler process, and what comes back."""

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fused_ops import record_launches
from fused_ops.backends.gpu import is_amd
from fused_ops.backends.targets import Target
from fused_ops.runtime import scope
from fused_ops.runtime.launch import Launch, bind
from fused_ops.runtime.tiling import power_of_two_below


class MissingCompiler(RuntimeError):
    """The message says what to install."""


class Pointer(NamedTuple):
    dtype: torch.dtype
    aligned: bool = True
    huge: bool = False  # AMD's backend compiles differently for a storage past 2 GB

    def stand_in(self) -> torch.Tensor:
        return torch.empty(2**31 if self.huge else 16, dtype=self.dtype, device="meta")[0 if self.aligned else 1 :]


@dataclasses.dataclass(frozen=True)
class Job:
    function: str
    pointers: tuple[Pointer | None, ...]
    arguments: tuple[tuple[str, Any], ...]
    options: tuple[tuple[str, Any], ...]
    target: Target
    # What one tile of the main path must move. If zero, vector accesses are not asked of it.
    read_bytes: int = 0
    written_bytes: int = 0

    def bound(self) -> tuple[Any, list[Any], dict[str, Any]]:
        kernel, arguments = bind(self.function, dict(self.arguments))
        return kernel, [pointer and pointer.stand_in() for pointer in self.pointers], arguments | dict(self.options)


@dataclasses.dataclass
class Outcome:
    errors: list[str] = dataclasses.field(default_factory=list)  # it would fail, or give wrong results
    slowdowns: list[str] = dataclasses.field(default_factory=list)  # misses only on the workloads
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)


def _as_triton_sees(value: Any, specialised: bool) -> Any:
    """The smallest value that compiles to the same code, so that equal jobs are compiled once."""
    if type(value) is float:
        return 0.5
    if type(value) is not int:
        return value
    base = 2**31 if value >= 2**31 else 0
    return base + (3 if not specialised else 1 if value == 1 else 16 if value % 16 == 0 else 3)


def job_of(launch: Launch, pointers: Sequence[torch.Tensor | None], target: Target) -> Job:
    parameters = {parameter.name: parameter for parameter in launch._bound[0].params}
    arguments = {
        name: value if parameters[name].is_constexpr else _as_triton_sees(value, not parameters[name].do_not_specialize)
        for name, value in launch._arguments.items()
    }
    config, problem = launch.config, launch._problem
    tile = 0
    if "HEAD" in arguments or "x_col" in arguments:
        tile = arguments["ROWS"] * power_of_two_below(config["block_h"])
    elif "PATHS" in arguments:
        tile = config["block"]
    described = tuple(
        None
        if tensor is None
        else Pointer(
            tensor.dtype, tensor.data_ptr() % 16 == 0, is_amd(target) and tensor.untyped_storage().nbytes() >= 2**31
        )
        for tensor in pointers
    )
    options = tuple(launch._options.items())
    return Job(
        launch._function,
        described,
        tuple(arguments.items()),
        options,
        target,
        tile * problem.reads,
        tile * problem.writes,
    )


def record_jobs(run: Callable[[], Any], target: Target) -> list[tuple[Launch, Job]]:
    """The launches that `run` would make on the target. Its tensors may be on the meta device."""
    found = []

    def observe(launch: Launch, pointers: Sequence[torch.Tensor | None]) -> None:
        found.append((launch, job_of(launch, pointers, target)))

    with scope.planning_for(target), record_launches(dry_run=True), scope.changed(observers=(observe,)):
        run()
    return found


def use_stand_in_driver(triton_backend: str, arch: str | int, warp_size: int) -> None:
    """Enough of a driver for Triton's front end. For compiler processes only: the real one is not put back."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: arch,  # Triton keeps a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(triton_backend, arch, warp_size),
    )
    triton.runtime.driver.set_active(driver)
