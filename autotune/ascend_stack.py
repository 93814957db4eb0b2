"""The combinations of Ascend's software that are known not to work."""

import re
from collections.abc import Mapping

import torch
from fused_ops_autotune import machine

from fused_ops import backends
from fused_ops.backends.ascend import has_triton_ascend, is_950
from fused_ops.backends.base import Target


def _release(version: str) -> tuple[int, ...]:
    """Returns the first two numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def faults_of(installed: Mapping[str, str], chip: str, is_overwritten: bool) -> list[str]:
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


def faults() -> list[str]:
    installed, chip = machine.installed(), ""
    accelerator = backends.accelerator()
    if accelerator is not None and accelerator.type == "npu":
        from torch_npu.npu.utils import get_cann_version

        installed["CANN"], chip = get_cann_version("CANN"), torch.get_device_module("npu").get_device_name(0)
    return faults_of(installed, chip, is_overwritten="triton-ascend" in installed and not has_triton_ascend())
