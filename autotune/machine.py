"""This machine: its device, its backend and its versions. `fused-ops info` prints them."""

import enum
import importlib.metadata
import os
import platform

import torch
from fused_ops_autotune.terminal import print_table, say

import fused_ops
from fused_ops import backends
from fused_ops.backends.cpu.toolchain import processor_name
from fused_ops.runtime import lookup, scope, tuned_tables


class CpuWork(enum.Enum):
    TINY = enum.auto()  # for the interpreter and the torch backend
    REAL = enum.auto()


def _requested() -> str | None:
    return scope.current().backend or os.environ.get("FUSED_OPS_BACKEND")


def device() -> torch.device:
    """Where the commands work: on the accelerator, unless a backend for CPU tensors was asked for."""
    requested = _requested()
    if requested and backends.named(requested, "FUSED_OPS_BACKEND").device_type == "cpu":
        return torch.device("cpu")
    return backends.accelerator() or torch.device("cpu")


def cpu_work() -> CpuWork | None:
    """How large the commands' work may be. None on an accelerator, which takes the workloads whole."""
    site = scope.site_for(device())
    if site.device.type != "cpu":
        return None
    return CpuWork.REAL if site.backend is backends.CPU else CpuWork.TINY


def missing_kernels() -> str | None:
    """Why no kernel can run here, unless that is what was asked for."""
    choice = backends.choose(device(), _requested())
    return None if choice.backend.has_kernels or _requested() else choice.reason


def device_name(where: torch.device) -> str:
    if backends.has_streams(where):
        return torch.get_device_module(where).get_device_name(where.index)
    return f"{processor_name()}, {os.cpu_count()} cores" if where.type == "cpu" else where.type


def versions() -> dict[str, str]:
    found = {"fused_ops": fused_ops.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "triton-ascend", "torch_npu", "ascendnpu-ir", "numpy"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def print_info() -> None:
    print_table("Versions", ["package", "version"], versions().items())
    devices = [torch.device("cpu")]
    if accelerator := backends.accelerator():
        devices += [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
    rows, tables, advice = [], {}, {}
    for where in devices:
        try:
            choice = backends.choose(where, _requested())
        except (fused_ops.ArgumentError, RuntimeError) as error:
            rows.append((where, device_name(where), "none", str(error)))
            continue
        rows.append((where, device_name(where), choice.backend.name, choice.reason))
        if choice.backend.has_kernels:
            site = scope.site_for(where)
            for source, path in lookup.table_paths(site).items():
                entries = len(tuned_tables.load(path, site.target))
                tables[path] = (source, path, f"{entries} usable entries" if os.path.exists(path) else "absent")
                if outdated := len(tuned_tables.outdated(path, site.target)):
                    advice[path] = (
                        f"{outdated} entries of {path} were tuned with other kernels or another Triton. "
                        "They are used, but tuning again may help: run `fused-ops tune`."
                    )
    print_table("Devices", ["device", "name", "backend", "why"], rows)
    print_table("Tuned tables, in look-up order", ["source", "file", "state"], tables.values())
    for line in advice.values():
        say(line)
