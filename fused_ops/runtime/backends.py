"""Which backend serves a device."""

import importlib.util
import os

import torch

from fused_ops.errors import ArgumentError, warn_once
from fused_ops.runtime import ascend
from fused_ops.runtime.targets import BACKENDS, INTERPRETER, TORCH, Target

_KERNEL_BACKENDS = {"npu": "ascend", "cuda": "gpu", "cpu": "interpreter"}


def check_name(name: str, source: str) -> None:
    if name not in BACKENDS:
        raise ArgumentError(f"{source} is {name!r}; expected one of {', '.join(BACKENDS)}")


def accelerator() -> torch.device | None:
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if found is None else torch.device(found.type, torch.accelerator.current_device_index())


def _obstacle(backend: str) -> str | None:
    if backend == "ascend" and not ascend.has_triton_ascend():
        return ascend.INSTALL_HELP
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run `pip install triton`"
    if backend != "interpreter" and os.environ.get("TRITON_INTERPRET") == "1":
        return "TRITON_INTERPRET=1 is set, and the interpreter cannot follow device addresses. Unset it"
    return None


def choose(device: torch.device, requested: str | None) -> tuple[str, str]:
    """The backend's name, and the reason for it."""
    native = _KERNEL_BACKENDS.get(device.type)
    if requested:
        check_name(requested, "FUSED_OPS_BACKEND")
        if requested != "torch" and device.type != "meta":
            if requested != native:
                raise ArgumentError(f"the {requested} backend was asked for, but it cannot run tensors on {device}")
            if obstacle := _obstacle(requested):
                raise RuntimeError(f"the {requested} backend was asked for, but {obstacle}")
        return requested if native else "torch", "it was asked for"
    if native is None:
        return "torch", f"there are no kernels for {device.type} tensors"
    if native == "interpreter" and torch.accelerator.is_available():
        return "torch", "CPU tensors beside an accelerator are offloaded work, for which the interpreter is too slow"
    if obstacle := _obstacle(native):
        return "torch", obstacle
    return native, "this machine has no accelerator" if native == "interpreter" else f"the tensors are on {device.type}"


def target_for(device: torch.device, requested: str | None) -> Target:
    backend, reason = choose(device, requested)
    if backend == "ascend":
        return ascend.describe(device)
    if backend == "gpu":
        gpu = torch.cuda.get_device_properties(device)
        arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        return Target("gpu", gpu.name, arch, gpu.multi_processor_count)
    if backend == "interpreter":
        return INTERPRETER
    if not requested and device.type not in ("cpu", "meta"):
        warn_once(f"{device.type} tensors run in plain PyTorch, without fused kernels: {reason}.")
    return TORCH
