"""What these operators compute: their operands, the checks of those, and the formula in plain PyTorch.

The order of each record is that of the kernels' pointers. The formula computes in float32, as the kernels do.
"""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor
from typing_extensions import NamedTuple  # typing's cannot be generic before Python 3.11

from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape
from fused_ops.errors import ArgumentError
from fused_ops.rows.operands import Meta, Outputs, at_rank_of
from fused_ops.rows.operator import RowOperator

_Item = TypeVar("_Item")  # a tensor, or something about one


class Operands(NamedTuple, Generic[_Item]):
    x: _Item  # the first argument. With a branch, callers know it as `residual`, and the branch as `x`
    branch: _Item | None = None
    gate: _Item | None = None
    scale: _Item | None = None
    shift: _Item | None = None
    weight: _Item | None = None
    bias: _Item | None = None

    def given(self) -> dict[str, _Item]:
        return {name: item for name, item in zip(Operands._fields, self, strict=True) if item is not None}


STREAMS = ("x", "branch")  # of x's shape
MODULATION = ("gate", "scale", "shift")  # broadcast against x
AFFINE = ("weight", "bias")  # [H]


RESULTS = ("out", "summed", "mean", "rstd")  # `summed` is x + gate * branch


class BackwardInputs(NamedTuple, Generic[_Item]):
    """Holds the results' gradients, and then what forward saved."""

    d_out: _Item | None = None
    d_summed: _Item | None = None
    x: _Item | None = None  # what was normalised
    branch: _Item | None = None
    gate: _Item | None = None
    scale: _Item | None = None
    weight: _Item | None = None
    bias: _Item | None = None
    mean: _Item | None = None
    rstd: _Item | None = None

    def given(self) -> dict[str, _Item]:
        return {name: item for name, item in zip(self._fields, self, strict=True) if item is not None}

    def incoming(self) -> _Item:
        """Returns a gradient, which has x's shape, dtype and device."""
        found = self.d_summed if self.d_out is None else self.d_out
        if found is None:
            raise ArgumentError("a backward needs d_out or d_summed")
        return found


BACKWARD_STREAMS = ("d_out", "d_summed", *STREAMS)
STATISTICS = ("mean", "rstd")


def _check_modulation(name: str, shape: Sequence[int], x_shape: Sequence[int]) -> None:
    width = x_shape[-1]
    if len(shape) == len(x_shape):
        fits = all(size == 1 or size == full for size, full in zip(shape, x_shape, strict=True))
    else:
        fits = len(shape) == 1 or list(shape[:-1]) == list(x_shape[:-2])
    if not (shape and fits and shape[-1] == width):
        raise ArgumentError(
            f"{name} has shape {list(shape)}; expected {[*x_shape[:-2], width]} (per sample), [{width}] (shared), "
            f"or {list(x_shape)} with any of its leading sizes replaced by 1"
        )


def check_metas(operator: RowOperator, metas: Operands[Meta]) -> None:
    x, x_label = metas.x, operator.labels["x"]
    if len(x.shape) < 2:
        raise ArgumentError(f"{x_label} has shape {list(x.shape)}; expected [*B, S, H], of rank 2 or more")
    for name, meta in metas.given().items():
        label = operator.labels[name]
        check_dtype(label, meta.dtype, FLOATS)
        check_device(label, meta.device, x_label, x.device)
        if name in MODULATION:
            _check_modulation(label, meta.shape, x.shape)
        else:
            check_shape(label, meta.shape, x.shape[-1:] if name in AFFINE else x.shape)


def operands_of(operator: RowOperator, metas: BackwardInputs[Meta], wanted: Outputs) -> Operands[Meta]:
    """Returns the forward's, as far as its backward knows them. Their strides are not known."""
    x = metas.incoming()
    branch = (metas.branch or x) if "branch" in operator.required else None
    known = Operands(x=x, branch=branch, gate=metas.gate, scale=metas.scale, weight=metas.weight, bias=metas.bias)
    unsaved = {name: x._replace(**wanted[name]._asdict()) for name in ("branch", "shift") if name in wanted}
    return known._replace(**unsaved)


def check_backward(operator: RowOperator, metas: BackwardInputs[Meta], wanted: Outputs) -> None:
    given = metas.given()
    lead_name = "d_out" if "out" in operator.results else "d_summed"
    needed = [lead_name, *operator.statistics, *(name for name in ("gate", "scale", *AFFINE) if name in wanted)]
    if operator.statistics or "scale" in wanted:
        needed.append("x")
    if "gate" in wanted:
        needed.append("branch")
    if missing := [name for name in needed if name not in given]:
        raise ArgumentError(f"the backward of {operator.name} needs {', '.join(missing)}")
    lead = given[lead_name]
    for name, meta in given.items():
        if name in BACKWARD_STREAMS:
            check_shape(name, meta.shape, lead.shape)
            check_dtype(name, meta.dtype, FLOATS)
        elif name in STATISTICS:
            check_shape(name, meta.shape, (*lead.shape[:-1], 1))
            check_dtype(name, meta.dtype, (torch.float32,))
        check_device(name, meta.device, lead_name, lead.device)
    operands = operands_of(operator, metas, wanted)
    check_metas(operator, operands)
    for name, gradient in wanted.items():
        check_shape(f"the gradient of {name}", gradient.shape, getattr(operands, name).shape)
        check_dtype(f"the gradient of {name}", gradient.dtype, FLOATS)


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
