"""The context managers, and the settings that they put in force for the calling thread."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fused_ops import backends
from fused_ops.backends.base import Target
from fused_ops.backends.calls import Pointers
from fused_ops.errors import ArgumentError, warn_once
from fused_ops.runtime import environment
from fused_ops.runtime.plans import Launch, LaunchContext, Overrides, Plan
from fused_ops.runtime.specs import KERNELS


@dataclasses.dataclass(frozen=True)
class Scope:
    backend: str | None = None
    overrides: Overrides = ()
    target: Target | None = None
    records: tuple[list[Launch], ...] = ()  # one for each `record_launches`
    observer: Callable[[Plan, Pointers], None] | None = None
    dry_run: bool = False


_scope = contextvars.ContextVar("fused_ops_scope", default=Scope())  # noqa: B039 (it is frozen)
current = _scope.get
_backend_variable = environment.reader_of("FUSED_OPS_BACKEND")
_config_dir_variable = environment.reader_of("FUSED_OPS_CONFIG_DIR")


def is_dry_run() -> bool:
    return not torch.compiler.is_compiling() and current().dry_run


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    token = _scope.set(dataclasses.replace(current(), **changes))
    try:
        # Keeps backward on this thread, where the scope is. A process-wide dry run would skip other threads' work.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _scope.reset(token)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's calls on one backend inside a `with` block, whatever `FUSED_OPS_BACKEND` says.

    Args:
        name: `"ascend"`, `"gpu"`, `"cpu"`, `"interpreter"` or `"torch"`.

    Raises:
        ArgumentError: If there is no backend of that name.
    """
    backends.named(name, "the backend")
    with changed(backend=name):
        yield


@contextlib.contextmanager
def use_config(kernel: str, **values: int) -> Iterator[None]:
    """Overrides values of one kernel's block config inside a `with` block, for this thread.

    Args:
        kernel: The kernel's name, as `record_launches` shows it.
        **values: The parameters to change, such as `block_rows=4`.

    Raises:
        ArgumentError: If the kernel has no block config, or a parameter is unknown or out of range.
    """
    tunable = [name for name, spec in KERNELS.items() if spec.is_tunable]
    if kernel not in tunable:
        raise ArgumentError(f"{kernel!r} is not a kernel with a block config; expected one of {', '.join(tunable)}")
    if fault := KERNELS[kernel].tiling.config_type.values_fault(values):
        raise ArgumentError(f"{kernel}: {fault}")
    with changed(overrides=current().overrides + tuple((kernel, name, value) for name, value in values.items())):
        yield


@contextlib.contextmanager
def record_launches(dry_run: bool = False) -> Iterator[list[Launch]]:
    """Collects the launches that this thread makes inside a `with` block.

    Args:
        dry_run: Check and plan each call, but run no kernel. Outputs then hold no values.

    Yields:
        A list that grows by one record a launch, with `kernel`, `backend`, `grid`, `config`, `config_source` and
        `workspace_bytes`.
    """
    launches: list[Launch] = []
    scope = current()
    with changed(records=(*scope.records, launches), dry_run=dry_run or scope.dry_run):
        yield launches


def planning_for(target: Target) -> contextlib.AbstractContextManager[None]:
    """Plan for another chip. CPU tensors then run its tiles in the interpreter; meta tensors suit a dry run."""
    return changed(target=target)


@functools.lru_cache(maxsize=256)
def _context(
    device: torch.device, backend: str | None, target: Target | None, overrides: Overrides, config_dir: str | None
) -> LaunchContext:
    if target is not None:
        planner = backends.of(target)
        executor = planner if planner.device_type == device.type else backends.INTERPRETER
        return LaunchContext(device, target, planner, executor, overrides, config_dir)
    choice = backends.choose(device, backend)
    if choice.is_slower:
        warn_once(f"{device.type} tensors get the slower {choice.backend.name} backend: {choice.reason}.")
    return LaunchContext(device, choice.backend.describe(device), choice.backend, choice.backend, overrides, config_dir)


def requested_backend() -> str | None:
    return current().backend or _backend_variable()


def context_for(device: torch.device) -> LaunchContext:
    scope = current()
    return _context(device, requested_backend(), scope.target, scope.overrides, _config_dir_variable())


def forget_plans() -> None:
    """Makes every later call plan afresh."""
    _context.cache_clear()
