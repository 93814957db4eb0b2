"""The kernels' formulas in plain PyTorch, for what the kernels cannot serve. They compute in float32 too."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fused_ops.ops.modulation.records import BackwardInputs, Operands
from fused_ops.rows.records import Outputs
from fused_ops.rows.views import at_rank_of


def _widened(tensor: Tensor | None, x_shape: Sequence[int], absent: float) -> Tensor | float:
    """Returns the operand in a form that broadcasts against x."""
    return absent if tensor is None else tensor.float().reshape(at_rank_of(x_shape, tensor.shape))


def _statistics(norm: str | None, eps: float, x: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Returns the mean and the reciprocal standard deviation of each row, or None for one that the norm lacks."""
    if norm is None or x is None:
        return None, None
    mean = x.float().mean(-1, keepdim=True) if norm == "layer" else None
    centred = x.float() - _widened(mean, x.shape, 0)
    return mean, torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)


def forward(norm: str | None, eps: float, operands: Operands[Tensor]) -> dict[str, Tensor]:
    x, shape = operands.x, operands.x.shape
    summed = x
    if operands.branch is not None:
        summed = (x.float() + _widened(operands.gate, shape, 1) * operands.branch.float()).to(x.dtype)
    mean, rstd = _statistics(norm, eps, summed)
    x_hat = (summed.float() - _widened(mean, shape, 0)) * _widened(rstd, shape, 1)
    if operands.weight is not None or operands.bias is not None:
        x_hat = x_hat * _widened(operands.weight, shape, 1) + _widened(operands.bias, shape, 0)
    out = x_hat * (1 + _widened(operands.scale, shape, 0)) + _widened(operands.shift, shape, 0)
    results = {"out": out, "summed": summed, "mean": mean, "rstd": rstd}
    return {name: result for name, result in results.items() if result is not None}


def backward(norm: str | None, eps: float, inputs: BackwardInputs[Tensor], wanted: Outputs) -> dict[str, Tensor]:
    """Returns the gradients of the wanted operands."""
    shape = inputs.incoming().shape
    mean, rstd = _statistics(norm, eps, inputs.x)  # the saved ones do not lead back to x
    dy = torch.zeros_like(inputs.incoming(), dtype=torch.float32) if inputs.d_out is None else inputs.d_out.float()
    weight = _widened(inputs.weight, shape, 1)
    x_hat = (_widened(inputs.x, shape, 0) - _widened(mean, shape, 0)) * _widened(rstd, shape, 1)
    d_affine = dy * (1 + _widened(inputs.scale, shape, 0))
    dx = d_affine * weight
    if norm:
        level = dx.mean(-1, keepdim=True) if norm == "layer" else 0
        dx = (dx - level - x_hat * (dx * x_hat).mean(-1, keepdim=True)) * _widened(rstd, shape, 1)
    dx = dx + _widened(inputs.d_summed, shape, 0)
    before_summing: dict[str, Callable[[], Tensor]] = {
        "x": lambda: dx,
        "branch": lambda: dx * _widened(inputs.gate, shape, 1),
        "gate": lambda: dx * _widened(inputs.branch, shape, 0),
        "scale": lambda: dy * (x_hat * weight + _widened(inputs.bias, shape, 0)),
        "shift": lambda: dy,
        "weight": lambda: d_affine * x_hat,
        "bias": lambda: d_affine,
    }
    return {
        name: before_summing[name]().sum_to_size(at_rank_of(shape, output.shape)).reshape(output.shape)
        for name, output in wanted.items()
    }
