"""The two ways in which a GradScaler hands its work to an optimizer that has `_step_supports_amp_scaling`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops import torch_internals


class LossScaling(NamedTuple):
    grad_scale: Tensor | None  # None if the gradients are already unscaled
    found_inf: Tensor | None


def from_attributes(optimizer: torch.optim.Optimizer) -> LossScaling:
    """torch's scaler sets these for the length of a step."""
    return LossScaling(getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None))


def from_scaler(optimizer: torch.optim.Optimizer, scaler: Any) -> LossScaling:
    """torch_npu's scaler passes itself. It must do the unscaling, since that is how it learns of an overflow."""
    if not torch_internals.has_unscaled(scaler, optimizer):
        scaler.unscale_(optimizer)
    overflowed = torch_internals.has_overflowed(scaler, optimizer)
    return LossScaling(None, torch.tensor(float(overflowed), dtype=torch.float32, device="cpu"))
