"""A launch that is ready but for its pointers. Plans are cached, so nothing here refers to a tensor."""

import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any, Generic

import torch

from fused_ops.backends.base import Backend, Target
from fused_ops.backends.calls import Argument, JitFunction, KernelCall
from fused_ops.runtime.specs import ConfigT, KernelSpec, ProblemT

Overrides = tuple[tuple[str, str, int], ...]  # (kernel, parameter, value); later ones win


@dataclasses.dataclass(frozen=True, eq=False)
class LaunchContext:
    """Holds all that a plan depends on, apart from its tensors.

    It is compared by identity, so it is a cheap cache key.
    """

    device: torch.device
    target: Target
    backend: Backend  # plans the launches
    executor: Backend  # runs them: the same, unless the plans are for a chip that is not there
    overrides: Overrides
    config_dir: str | None

    @property
    def compiler(self) -> Backend:
        """Returns the backend whose compiler gets the kernel. Meta tensors run nowhere, so they get the chip's own."""
        return self.backend if self.device.type == "meta" else self.executor


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """Describes one launch, as `record_launches` reports it."""

    kernel: str
    backend: str
    grid: tuple[int, ...]
    config: dict[str, int]
    config_source: str
    workspace_bytes: int


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Configured(Generic[ProblemT, ConfigT]):
    """Holds a kernel's problem, with the config that `look_up` gave it."""

    kernel: KernelSpec[ProblemT, ConfigT]
    problem: ProblemT
    context: LaunchContext
    config: ConfigT
    source: str  # "override", "user", "shipped" or "heuristic"

    def has_a_program_for_each(self, tasks: int) -> bool:
        """Returns whether the config asks for a program for each task, and the grid can hold that many."""
        return not self.config.programs_per_core and tasks <= self.context.backend.max_grid(self.context.target)

    def kernel_call(
        self, arguments: Mapping[str, Argument], tasks: int, function: JitFunction | None = None
    ) -> KernelCall:
        """Returns a call whose programs share that many tasks. `function` is needed if the kernel has several."""
        backend, target = self.context.backend, self.context.target
        # Kernels loop over their tasks, so any grid is right.
        programs = min(tasks, self.config.programs_per_core * target.cores or tasks, backend.max_grid(target))
        return KernelCall(
            function=function or self.kernel.functions[0],
            arguments=types.MappingProxyType(dict(arguments)),
            config=self.config,
            compiler_options=backend.compiler_options(self.config, self.kernel.may_contract, target),
            grid=(max(1, programs),),
            device=self.context.device,
            elements=self.problem.elements,
        )

    def plan(self, arguments: Mapping[str, Argument], tasks: int, workspace_bytes: int = 0) -> "Plan":
        return Plan(**vars(self), call=self.kernel_call(arguments, tasks), workspace_bytes=workspace_bytes)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Plan(Configured[Any, Any]):
    """Adds to a configured problem the call that a backend runs."""

    call: KernelCall
    workspace_bytes: int

    @functools.cached_property
    def report(self) -> Launch:
        backend = self.context.backend.name
        return Launch(
            kernel=self.kernel.name,
            backend=backend,
            grid=self.call.grid,
            config=self.config.values(backend),
            config_source=self.source,
            workspace_bytes=self.workspace_bytes,
        )
