"""Four operators of aclnn, the C interface of Ascend's toolkit CANN, with its rules and status codes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.checks import (
    FLOATS,
    check_device,
    check_dtype,
    check_list,
    check_shape,
    check_tensor,
    check_tensors,
    is_number,
)
from fused_ops.errors import INVALID_PARAMETER, TILING_ERROR, ArgumentError
from fused_ops.ops import outputs
from fused_ops.ops.foreach import functions as foreach
from fused_ops.ops.modulation import operators
from fused_ops.ops.modulation.formula import Operands
from fused_ops.optim.adam.functions import name_lists, step_one_group
from fused_ops.optim.groups import group_of
from fused_ops.optim.rule import STEP_DTYPES
from fused_ops.runtime.recognition import once_for_metadata

__all__ = ["ada_layer_norm_v2", "apply_adam_w_v2", "foreach_addcmul_scalar_list", "modulate"]

_MAX_RANK = 8


def _check_given(required: dict[str, Any], optional: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors that were given. As in aclnn, a null pointer is reported before any other fault."""
    # torch 2.7 cannot compile `|` on dicts.
    given = {**required, **{name: value for name, value in optional.items() if value is not None}}
    for name in [name for name, value in required.items() if value is None] + list(given):
        check_tensor(name, given[name])
    return given


def _check_rank(name: str, tensor: Tensor, least: int, most: int, code: int = INVALID_PARAMETER) -> None:
    if not least <= tensor.dim() <= most:
        expected = least if least == most else f"{least} to {most}"
        raise ArgumentError(f"{name} has {tensor.dim()} dimensions; expected {expected}", code)


def _check_like(name: str, tensor: Tensor | None, lead_name: str, lead: Tensor, *shapes: Sequence[int]) -> None:
    if tensor is not None:
        check_dtype(name, tensor.dtype, (lead.dtype,))
        check_device(name, tensor.device, lead_name, lead.device)
        check_shape(name, tensor.shape, *shapes)


def _check_numbers(**values: object) -> None:
    for name, value in values.items():
        if not is_number(value):
            raise ArgumentError(f"{name} is {value!r}; expected a number")


@once_for_metadata
def _check_adam(
    var: Tensor, m: Tensor, v: Tensor, max_grad_norm: Tensor | None, grad: Tensor, step: Tensor, amsgrad: bool
) -> None:
    required = {"var": var, "m": m, "v": v, "grad": grad, "step": step}
    maximum = {"max_grad_norm": max_grad_norm}
    given = _check_given({**required, **maximum}, {}) if amsgrad else _check_given(required, maximum)
    check_dtype("var", var.dtype, FLOATS)
    _check_rank("var", var, 1, _MAX_RANK)
    for name in ("m", "v", "grad"):
        _check_like(name, given[name], "var", var, var.shape)
    if max_grad_norm is not None:
        _check_like("max_grad_norm", max_grad_norm, "var", var, var.shape if amsgrad else max_grad_norm.shape)
    check_dtype("step", step.dtype, STEP_DTYPES)
    if step.numel() != 1:
        raise ArgumentError(f"step has shape {list(step.shape)}; expected one element")


def apply_adam_w_v2(
    var: Tensor,
    m: Tensor,
    v: Tensor,
    max_grad_norm: Tensor | None,
    grad: Tensor,
    step: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
) -> None:
    """Takes one AdamW step in place, as `aclnnApplyAdamWV2` is specified to.

    Args:
        var: The parameter: float32, float16 or bfloat16, of rank 1 to 8.
        m: The first moment, with the shape and dtype of `var`.
        v: The second moment, likewise.
        max_grad_norm: AMSGrad's maximum of `v`, likewise. It clips nothing, and without `amsgrad` it may be None.
        grad: The gradient, likewise.
        step: One int64 or float32 element that holds t >= 1. CANN's own kernels add 1 to it; this does not.
        lr: The learning rate.
        beta1: The decay of `m`.
        beta2: The decay of `v`.
        weight_decay: `var` is first multiplied by `1 - lr * weight_decay`.
        eps: Added to the root of the second moment.
        amsgrad: Update and use `max_grad_norm`.
        maximize: Step along the gradient, not against it.

    Raises:
        ArgumentError: With the `code` 161001 for a missing tensor, and 161002 for any other fault.
    """
    _check_adam(var, m, v, max_grad_norm, grad, step, bool(amsgrad))
    _check_numbers(lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay, eps=eps)
    maxima = [max_grad_norm] if amsgrad and max_grad_norm is not None else []
    lists = name_lists([var], [grad], [m], [v], [step], maxima)
    group = group_of(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay, sign=-1 if maximize else 1)
    step_one_group(lists, group, bool(amsgrad))


@once_for_metadata
def _check_norm(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, *results: Tensor | None
) -> None:
    outs = dict(zip(("out", "mean_out", "rstd_out"), results, strict=True))
    given = _check_given({"x": x, "scale": scale, "shift": shift}, {"weight": weight, "bias": bias, **outs})
    check_dtype("x", x.dtype, FLOATS)
    _check_rank("x", x, 2, _MAX_RANK)
    if x.numel() == 0:
        raise ArgumentError(f"x has shape {list(x.shape)}; expected no size of zero")
    *batch, seq, width = x.shape
    for name in ("scale", "shift"):
        _check_like(name, given[name], "x", x, (*batch, width), (*batch, 1, width))
    for name, tensor in outs.items():
        _check_like(name, tensor, "x", x, (*batch, seq, width if name == "out" else 1))
    if weight is not None:
        check_dtype("weight", weight.dtype, (x.dtype, torch.float32))
    if bias is not None:
        check_dtype("bias", bias.dtype, (x.dtype, torch.float32) if weight is None else (weight.dtype,))


def ada_layer_norm_v2(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    *,
    out: Tensor | None = None,
    mean_out: Tensor | None = None,
    rstd_out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes `(layer_norm(x) * weight + bias) * (1 + scale) + shift`, as `aclnnAdaLayerNormV2` does.

    Args:
        x: `[*B, S, H]` of rank 2 to 8, not empty, in float32, float16 or bfloat16.
        scale: `[*B, H]` or `[*B, 1, H]`, in x's dtype.
        shift: As `scale`.
        weight: `[H]` in x's dtype or float32, or None.
        bias: `[H]` in the dtype of `weight`, or None.
        epsilon: Added to the biased variance.
        out: Where to store the result, with x's shape and dtype. It may be `x`.
        mean_out: Where to store the means: `[*B, S, 1]` in x's dtype.
        rstd_out: Where to store the reciprocal standard deviations, likewise.

    Returns:
        `(out, mean, rstd)`. Those that were not given are allocated.

    Raises:
        ArgumentError: With the `code` 161001 for a missing tensor, and 161002 for any other fault.
    """
    _check_norm(x, scale, shift, weight, bias, out, mean_out, rstd_out)
    _check_numbers(epsilon=epsilon)
    operands = Operands(x=x, scale=scale, shift=shift, weight=weight, bias=bias)
    outs = {"out": out, "mean_out": mean_out, "rstd_out": rstd_out}
    result, mean, rstd = outputs.rows_into(operators.ADA_LAYER_NORM, operands, (float(epsilon),), outs)
    return result, mean, rstd


@once_for_metadata
def _check_modulate(x: Tensor, scale: Tensor | None, shift: Tensor | None, out: Tensor | None) -> None:
    _check_given({"x": x}, {"scale": scale, "shift": shift, "out": out})
    check_dtype("x", x.dtype, FLOATS)
    _check_rank("x", x, 3, 3)
    batch, _, width = x.shape
    for name, tensor in (("scale", scale), ("shift", shift)):
        _check_like(name, tensor, "x", x, (batch, width), (batch, 1, width))
        if tensor is not None and x.numel() == 0 and tensor.numel() != 0:
            raise ArgumentError(f"x is empty, but {name} has shape {list(tensor.shape)}; expected it to be empty too")
    _check_like("out", out, "x", x, x.shape)


def modulate(
    x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Computes `x * (1 + scale) + shift`, as `aclnnModulate` does.

    Args:
        x: `[B, L, D]`, in float32, float16 or bfloat16.
        scale: `[B, D]` or `[B, 1, D]` in x's dtype, or None.
        shift: As `scale`.
        out: Where to store the result, with x's shape and dtype. It may be `x`.

    Returns:
        `out`, which is allocated if it was not given.

    Raises:
        ArgumentError: With the `code` 161001 for a missing tensor, and 161002 for any other fault.
    """
    _check_modulate(x, scale, shift, out)
    (result,) = outputs.rows_into(operators.MODULATE, Operands(x=x, scale=scale, shift=shift), (), {"out": out})
    return result


def _check_foreach_dtypes(lists: dict[str, Sequence[Tensor]], scalars: Tensor) -> None:
    """A list's first tensor gives the list's dtype. A later one that differs is a tiling error."""
    leads = {f"{name}[0]": tensors[0] for name, tensors in lists.items() if tensors}
    leads["scalars"] = scalars
    for name, tensor in leads.items():
        check_dtype(name, tensor.dtype, foreach.DTYPES)
    for name, tensor in leads.items():
        check_dtype(name, tensor.dtype, (next(iter(leads.values())).dtype,))
    for name, tensors in lists.items():
        for index, tensor in enumerate(tensors):
            check_dtype(f"{name}[{index}]", tensor.dtype, foreach.DTYPES)
            check_dtype(f"{name}[{index}]", tensor.dtype, (scalars.dtype,), TILING_ERROR)


def _check_foreach_shapes(lists: dict[str, Sequence[Tensor]], scalars: Tensor) -> None:
    x1 = lists["x1"]
    for name, tensors in lists.items():
        if len(tensors) != len(x1):
            raise ArgumentError(f"{name} has {len(tensors)} tensors; expected {len(x1)}", TILING_ERROR)
        for index, (tensor, lead) in enumerate(zip(tensors, x1, strict=True)):
            label = f"{name}[{index}]"
            _check_rank(label, tensor, 0, _MAX_RANK, TILING_ERROR)
            check_device(label, tensor.device, f"x1[{index}]", lead.device)
            if name != "out":
                check_shape(label, tensor.shape, lead.shape, code=TILING_ERROR)
            elif tensor.numel() < lead.numel():
                raise ArgumentError(
                    f"{label} has {tensor.numel()} elements; expected {lead.numel()} or more", TILING_ERROR
                )
    _check_rank("scalars", scalars, 0, _MAX_RANK, TILING_ERROR)
    if scalars.numel() == 0 or scalars.numel() != len(x1):
        message = f"scalars has {scalars.numel()} elements; expected one for each of x1's {len(x1)} tensors, and not 0"
        raise ArgumentError(message, TILING_ERROR)


@once_for_metadata
def _check_foreach(
    x1: Sequence[Tensor], x2: Sequence[Tensor], x3: Sequence[Tensor], scalars: Tensor, out: Sequence[Tensor] | None
) -> None:
    lists = {"x1": x1, "x2": x2, "x3": x3}
    if out is not None:
        lists["out"] = out
    for name, tensors in lists.items():
        check_list(name, tensors)
    check_tensor("scalars", scalars)
    for name, tensors in lists.items():
        check_tensors(name, tensors)
    _check_foreach_dtypes(lists, scalars)
    _check_foreach_shapes(lists, scalars)


def foreach_addcmul_scalar_list(
    x1: Sequence[Tensor],
    x2: Sequence[Tensor],
    x3: Sequence[Tensor],
    scalars: Tensor,
    *,
    out: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """Computes `x1[i] + scalars[i] * x2[i] * x3[i]`, as `aclnnForeachAddcmulScalarList` does.

    Args:
        x1: Tensors of rank 8 or less, all of one dtype: float32, float16, bfloat16 or int32.
        x2: As many tensors, with the same shapes and dtype.
        x3: As `x2`.
        scalars: A tensor of that dtype, with an element for each of `x1`.
        out: Where to store the results. An `out[i]` larger than `x1[i]` gets the result in its first elements.

    Returns:
        The tensors of `out`, which are allocated if they were not given.

    Raises:
        ArgumentError: With the `code` 161001 for a missing tensor; 561002 for wrong lengths, shapes or ranks, or mixed
            dtypes within a list; and 161002 for any other fault.
    """
    _check_foreach(x1, x2, x3, scalars, out)
    if out is None:
        return foreach.foreach_addcmul(x1, x2, x3, scalars)
    outputs.addcmul_into(x1, x2, x3, scalars, out)
    return list(out)
