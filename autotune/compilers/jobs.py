"""A launch in a form that can be sent to a compiler process, and what comes back."""

import dataclasses
import types
from typing import Any, NamedTuple

import torch
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.compilers.hivm import Work

from fused_ops.backends.base import Target
from fused_ops.backends.calls import Argument, JitFunction, Pointers, for_triton
from fused_ops.backends.gpu import is_amd
from fused_ops.runtime import scope
from fused_ops.runtime.plans import Plan


class MissingCompiler(RuntimeError):
    """The message says what to install."""


class Pointer(NamedTuple):
    dtype: torch.dtype
    aligned: bool = True
    huge: bool = False  # AMD's backend compiles differently for a storage past 2 GB

    def stand_in(self) -> torch.Tensor:
        return torch.empty(2**31 if self.huge else 16, dtype=self.dtype, device="meta")[0 if self.aligned else 1 :]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    function: JitFunction
    pointers: tuple[Pointer | None, ...]
    arguments: tuple[tuple[str, Argument], ...]
    options: tuple[tuple[str, Any], ...]  # for the compiler, each of its own type
    target: Target
    # What one tile of the main path must move, by the kernel's spec. If zero, vector accesses are not asked of it.
    read_bytes: int
    written_bytes: int

    def stand_ins(self) -> list[torch.Tensor | None]:
        return [None if pointer is None else pointer.stand_in() for pointer in self.pointers]

    def keywords(self) -> dict[str, Any]:
        return for_triton(dict(self.arguments)) | dict(self.options)

    def compile(self) -> Any:
        """Returns Triton's compiled kernel, for the active driver. `warmup` would treat every pointer as aligned."""
        return self.function.load().run(*self.stand_ins(), **self.keywords(), grid=(1,), warmup=True)


@dataclasses.dataclass
class Outcome:
    errors: list[str] = dataclasses.field(default_factory=list)  # it would fail, or give wrong results
    slowdowns: list[str] = dataclasses.field(default_factory=list)  # misses only on the workloads
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    main_loops: list[Work] = dataclasses.field(default_factory=list)  # only on Ascend


def _as_triton_sees(value: Argument, specialised: bool) -> Argument:
    """Returns the smallest value that compiles to the same code, so that equal jobs are compiled once."""
    if type(value) is float:
        return 0.5
    if type(value) is not int:
        return value
    base = 2**31 if value >= 2**31 else 0
    return base + (3 if not specialised else 1 if value == 1 else 16 if value % 16 == 0 else 3)


def _described(tensor: torch.Tensor, target: Target) -> Pointer:
    huge = is_amd(target) and tensor.untyped_storage().nbytes() >= 2**31
    return Pointer(tensor.dtype, aligned=tensor.data_ptr() % 16 == 0, huge=huge)


def _job_of(plan: Plan, pointers: Pointers) -> Job:
    call, target = plan.call, plan.context.target
    parameters = {parameter.name: parameter for parameter in call.kernel.params}
    arguments = {
        name: value if parameters[name].is_constexpr else _as_triton_sees(value, not parameters[name].do_not_specialize)
        for name, value in call.arguments.items()
    }
    tile = plan.kernel.tiling.bytes_moved(plan.problem, plan.config)
    return Job(
        function=call.function,
        pointers=tuple(None if tensor is None else _described(tensor, target) for tensor in pointers),
        arguments=tuple(arguments.items()),
        options=tuple(call.compiler_options.items()),
        target=target,
        read_bytes=tile.read,
        written_bytes=tile.written,
    )


def jobs_of(case: Case, target: Target) -> list[tuple[Plan, Job]]:
    """Returns the launches that the case would make on the target, found on meta tensors."""
    found = []

    def observe(plan: Plan, pointers: Pointers) -> None:
        found.append((plan, _job_of(plan, pointers)))

    with scope.planning_for(target), scope.changed(observer=observe, dry_run=True):
        build(case, torch.device("meta")).run()
    return found


def use_stand_in_driver(triton_backend: str, arch: str | int, warp_size: int, device: str | None = None) -> None:
    """Installs enough of a driver for Triton's front end.

    Only compiler processes call it: nothing restores the real one.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: device or arch,  # Triton keeps a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(triton_backend, arch, warp_size),
    )
    triton.runtime.driver.set_active(driver)
