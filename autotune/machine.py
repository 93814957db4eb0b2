"""This machine: its device, its backend and its versions."""

import enum
import importlib.metadata
import os
import platform

import torch

import fused_ops
from fused_ops import backends
from fused_ops.backends.cpu.toolchain import processor_name
from fused_ops.runtime import scope


class CpuWork(enum.Enum):
    TINY = enum.auto()  # for the interpreter and the torch backend
    REAL = enum.auto()


def requested_backend() -> str | None:
    return scope.current().backend or os.environ.get("FUSED_OPS_BACKEND")


def device() -> torch.device:
    """The commands work on the accelerator, unless a backend for CPU tensors was asked for."""
    requested = requested_backend()
    if requested and backends.named(requested, "FUSED_OPS_BACKEND").device_type == "cpu":
        return torch.device("cpu")
    return backends.accelerator() or torch.device("cpu")


def cpu_work() -> CpuWork | None:
    """Returns how large the commands' work may be, or None on an accelerator, which takes the workloads whole."""
    context = scope.context_for(device())
    if context.device.type != "cpu":
        return None
    return CpuWork.REAL if context.backend is backends.CPU else CpuWork.TINY


def missing_kernels() -> str | None:
    """Returns why no kernel can run here, unless that is what was asked for."""
    choice = backends.choose(device(), requested_backend())
    return None if choice.backend.has_kernels or requested_backend() else choice.reason


def avoid_cudnn_attention() -> None:
    """Takes it from every side of a timing. `fused_ops.patching.attention` describes what it does to a plain FLUX."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def pin_triton_cache() -> None:
    """Unless the cache is named, torch.compile moves it for the whole process, away from the compiled kernels."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(home, ".triton", "cache"))


def device_name(where: torch.device) -> str:
    if backends.has_streams(where):
        return torch.get_device_module(where).get_device_name(where.index)
    return f"{processor_name()}, {os.cpu_count()} cores" if where.type == "cpu" else where.type


def versions() -> dict[str, str]:
    found = {"fused_ops": fused_ops.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "triton-windows", "triton-ascend", "torch_npu", "ascendnpu-ir", "numpy"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def installed() -> dict[str, str]:
    return {package: version for package, version in versions().items() if version != "not installed"}
