"""Step counts that a caller keeps, and that the kernel only reads."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fused_ops.abi.steps import STEP_DTYPES
from fused_ops.checks import check_dtype, check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.upload import refuse_capture, upload
from fused_ops.runtime import memory


def check_steps(steps: Sequence[Tensor], count: int) -> None:
    if len(steps) != count:
        raise ArgumentError(f"steps has {len(steps)} tensors; expected {count}")
    for index, step in enumerate(steps):
        name = f"steps[{index}]"
        check_tensor(name, step)
        check_dtype(name, step.dtype, (*STEP_DTYPES, torch.float64, torch.int32))
        if step.numel() != 1:
            raise ArgumentError(f"{name} has shape {list(step.shape)}; expected one element")


def steps_beside(params: Sequence[Tensor], steps: Sequence[Tensor]) -> list[Tensor]:
    """Returns each step on its parameter's device, in a dtype that the kernel reads. Those on the CPU are checked."""
    check_steps(steps, len(params))
    steps = [memory.readable(f"steps[{index}]", step) for index, step in enumerate(steps)]
    placed = list(steps)
    to_upload: dict[torch.device, dict[int, float]] = {}
    for index, (param, step) in enumerate(zip(params, steps, strict=True)):
        if step.is_cpu and not (t := step.item()) >= 1:
            raise ArgumentError(f"steps[{index}] is {t}; expected 1 or more, the number of the step being taken")
        if step.device != param.device or step.dtype not in STEP_DTYPES:
            if step.is_cpu:
                to_upload.setdefault(param.device, {})[index] = t
            else:
                placed[index] = step.to(param.device, torch.float32)
    for device, values in to_upload.items():
        refuse_capture(f"steps[{next(iter(values))}]", device)
        uploaded = upload(np.array(list(values.values()), np.float32).tobytes(), torch.float32, device)
        for index, step in zip(values, uploaded.unbind(), strict=True):
            placed[index] = step
    return placed
