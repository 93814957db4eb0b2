"""The backends, and which of them serves a device."""

import sys
from typing import NamedTuple

import torch

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.base import TORCH, Accelerator, Backend, Target, is_triton_broken, triton_obstacle
from fused_ops.backends.cpu import CPU
from fused_ops.backends.gpu import GPU
from fused_ops.backends.interpreter import INTERPRETER
from fused_ops.errors import ArgumentError

BACKENDS = {backend.name: backend for backend in (ASCEND, GPU, CPU, INTERPRETER, TORCH)}
_ACCELERATORS = {backend.device_type: backend for backend in BACKENDS.values() if isinstance(backend, Accelerator)}


class Choice(NamedTuple):
    backend: Backend
    reason: str
    is_slower: bool = False  # than the user would expect, so that it deserves a warning


def of(target: Target) -> Backend:
    return BACKENDS[target.backend]


def named(name: str, source: str) -> Backend:
    if name not in BACKENDS:
        raise ArgumentError(f"{source} is {name!r}; expected one of {', '.join(BACKENDS)}")
    return BACKENDS[name]


def accelerator() -> torch.device | None:
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if found is None else torch.device(found.type, torch.accelerator.current_device_index())


def has_streams(device: torch.device) -> bool:
    return device.type in _ACCELERATORS


def _requested(device: torch.device, name: str) -> Choice:
    backend = named(name, "FUSED_OPS_BACKEND")
    if device.type == "meta":
        return Choice(TORCH, "meta tensors have no values")
    if backend.device_type not in (None, device.type):
        raise ArgumentError(f"the {name} backend was asked for, but it cannot run tensors on {device}")
    if obstacle := backend.obstacle() or backend.device_obstacle(device):
        raise RuntimeError(f"the {name} backend was asked for, but {obstacle}")
    return Choice(backend, "it was asked for")


def _for_cpu_tensors() -> Choice:
    obstacle = CPU.obstacle()
    if obstacle is None:
        return Choice(CPU, f"the kernels are compiled by {CPU.compiler()}")
    if sys.platform == "win32":  # where there is nothing to install
        return Choice(TORCH, obstacle)
    # Beside an accelerator, CPU tensors are offloaded work, for which the interpreter is too slow.
    interprets = INTERPRETER.obstacle() is None and not torch.accelerator.is_available()
    lacks_only_a_compiler = triton_obstacle(compiles=True) is None
    return Choice(INTERPRETER if interprets else TORCH, obstacle, is_slower=lacks_only_a_compiler or is_triton_broken())


def choose(device: torch.device, requested: str | None) -> Choice:
    if requested:
        return _requested(device, requested)
    if device.type == "cpu":
        return _for_cpu_tensors()
    if device.type not in _ACCELERATORS:
        return Choice(TORCH, f"there are no kernels for {device.type} tensors", is_slower=device.type != "meta")
    backend = _ACCELERATORS[device.type]
    if obstacle := backend.obstacle() or backend.device_obstacle(device):
        return Choice(TORCH, obstacle, is_slower=True)
    return Choice(backend, f"the tensors are on {device.type}")
