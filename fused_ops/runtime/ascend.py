"""Every call into torch_npu and Triton-Ascend, apart from the device module that `torch.npu` shares with CUDA."""

import importlib.util

import torch

from fused_ops.runtime.targets import Target

INSTALL_HELP = (
    "Triton-Ascend is not installed. Run `pip uninstall -y triton && pip install triton-ascend==3.2.0`, "
    "with CANN 8.5.0 and torch_npu 2.7.1"
)
_NCHW, _ND = 0, 2


def has_triton_ascend() -> bool:
    return all(importlib.util.find_spec(name) for name in ("triton", "triton.backends.ascend"))


def describe(device: torch.device) -> Target:
    from triton.runtime import driver

    with torch.get_device_module("npu").device(device):
        arch = driver.active.get_current_target().arch
        cores = driver.active.utils.get_device_properties(device.index)["num_vectorcore"]
    return Target("ascend", arch, arch, cores)


def has_private_format(tensor: torch.Tensor) -> bool:
    """Formats such as FRACTAL_NZ reorder memory behind ordinary-looking strides."""
    import torch_npu

    return int(torch_npu.get_npu_format(tensor)) not in (_NCHW, _ND)


def in_plain_format(tensor: torch.Tensor) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_format_cast(tensor, _ND) if has_private_format(tensor) else tensor
