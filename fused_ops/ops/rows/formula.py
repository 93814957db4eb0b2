"""The row kernels' formulas in plain PyTorch, for the `torch` backend. Like them it computes in float32."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fused_ops.ops.rows.operators import at_rank_of
from fused_ops.ops.rows.records import BackwardInputs, Operands, Results


def _widened(tensor: Tensor | None, x_shape: Sequence[int], absent: float) -> Tensor | float:
    """Such that it broadcasts against x."""
    return absent if tensor is None else tensor.float().reshape(at_rank_of(x_shape, tensor.shape))


def forward(norm: str | None, eps: float, operands: Operands[Tensor]) -> Results:
    x, shape = operands.x, operands.x.shape
    summed = x
    if operands.branch is not None:
        summed = (x.float() + _widened(operands.gate, shape, 1) * operands.branch.float()).to(x.dtype)
    unit, mean, rstd = summed.float(), None, None
    if norm == "layer":
        mean = unit.mean(-1, keepdim=True)
        unit = unit - mean
    if norm:
        rstd = torch.rsqrt(unit.square().mean(-1, keepdim=True) + eps)
        unit = unit * rstd
    if operands.weight is not None or operands.bias is not None:
        unit = unit * _widened(operands.weight, shape, 1) + _widened(operands.bias, shape, 0)
    out = unit * (1 + _widened(operands.scale, shape, 0)) + _widened(operands.shift, shape, 0)
    return Results(out=out, summed=summed, mean=mean, rstd=rstd)


def backward(norm: str | None, inputs: BackwardInputs[Tensor]) -> dict[str, Callable[[], Tensor]]:
    """For each operand, a function that gives its gradient at x's shape, before any summing."""
    shape = inputs.incoming().shape
    dy = torch.zeros_like(inputs.incoming(), dtype=torch.float32) if inputs.d_out is None else inputs.d_out.float()
    weight = _widened(inputs.weight, shape, 1)
    unit = (_widened(inputs.x, shape, 0) - _widened(inputs.mean, shape, 0)) * _widened(inputs.rstd, shape, 1)
    d_affine = dy * (1 + _widened(inputs.scale, shape, 0))
    dx = d_affine * weight
    if norm:
        level = dx.mean(-1, keepdim=True) if norm == "layer" else 0
        dx = (dx - level - unit * (dx * unit).mean(-1, keepdim=True)) * _widened(inputs.rstd, shape, 1)
    dx = dx + _widened(inputs.d_summed, shape, 0)
    return {
        "x": lambda: dx,
        "branch": lambda: dx * _widened(inputs.gate, shape, 1),
        "gate": lambda: dx * _widened(inputs.branch, shape, 0),
        "scale": lambda: dy * (unit * weight + _widened(inputs.bias, shape, 0)),
        "shift": lambda: dy,
        "weight": lambda: d_affine * unit,
        "bias": lambda: d_affine,
    }
