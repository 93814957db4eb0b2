"""`fused-ops info`: versions, devices, backends, tuned tables, and the software that is known not to work together."""

import os
import re
from collections.abc import Mapping

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.terminal import say

import fused_ops
from fused_ops import backends
from fused_ops.backends.ascend import has_triton_ascend, is_950
from fused_ops.backends.base import Target
from fused_ops.runtime import lookup, scope, tuned_tables


def _release(version: str) -> tuple[int, ...]:
    """Returns the first two numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def ascend_faults_of(installed: Mapping[str, str], chip: str, is_overwritten: bool) -> list[str]:
    """`installed` has the version of each package that is there, and of "CANN"."""
    faults = []
    if is_overwritten:
        faults.append("triton was installed over triton-ascend. Uninstall both, and then install triton-ascend.")
    if installed.get("triton-ascend", "").startswith("3.2.0"):
        if _release(installed.get("CANN", "")) >= (9, 1):
            faults.append(f"triton-ascend 3.2.0 is reported to fail on CANN {installed['CANN']}. Install a later one.")
        if is_950(Target("ascend", chip, chip)):
            faults.append(f"triton-ascend 3.2.0 cannot compile for {chip}. Install a later one.")
    if "torch_npu" in installed and _release(installed["torch_npu"]) != _release(installed["torch"]):
        faults.append(f"torch_npu {installed['torch_npu']} was not built for torch {installed['torch']}.")
    return faults


def _ascend_faults() -> list[str]:
    installed, chip = machine.installed(), ""
    accelerator = backends.accelerator()
    if accelerator is not None and accelerator.type == "npu":
        from torch_npu.npu.utils import get_cann_version

        installed["CANN"], chip = get_cann_version("CANN"), torch.get_device_module("npu").get_device_name(0)
    return ascend_faults_of(installed, chip, is_overwritten="triton-ascend" in installed and not has_triton_ascend())


def print_info() -> None:
    devices = [torch.device("cpu")]
    if accelerator := backends.accelerator():
        devices += [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
    tables, advice = {}, {}
    for where in devices:
        try:
            choice = backends.choose(where, machine.requested_backend())
        except (fused_ops.ArgumentError, RuntimeError) as error:
            say(f"{where} ({machine.device_name(where)}) has no backend:\n  {error}")
            continue
        say(f"{where} ({machine.device_name(where)}) uses the {choice.backend.name} backend:\n  {choice.reason}")
        if choice.backend.has_kernels:
            context = scope.context_for(where)
            for source, (path, target) in lookup.tables_for(context).items():
                entries = len(tuned_tables.load(path, target))
                tables[path] = f"{source}, " + (f"{entries} usable entries" if os.path.exists(path) else "absent")
                if outdated := len(tuned_tables.outdated(path, target)):
                    advice[path] = (
                        f"{outdated} entries of {path} were tuned with other kernels or another Triton. "
                        "They are used, but tuning again may help: run `fused-ops tune`."
                    )
    if tables:
        say("\nTuned tables, in look-up order")
    for path, state in tables.items():
        say(f"{state}: {path}")
    for line in advice.values():
        say(line)
    say("\nInstalled: " + ", ".join(f"{package} {version}" for package, version in machine.installed().items()))
    for fault in _ascend_faults():
        say(f"Known not to work: {fault} docs/ascend.md has the versions that go together.")
