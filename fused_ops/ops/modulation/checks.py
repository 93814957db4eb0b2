"""The operands that these operators accept."""

from collections.abc import Sequence

import torch

from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape
from fused_ops.errors import ArgumentError
from fused_ops.ops.modulation.records import AFFINE, BACKWARD_STREAMS, MODULATION, STATISTICS, BackwardInputs, Operands
from fused_ops.rows.operator import RowOperator
from fused_ops.rows.records import Meta, Outputs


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
