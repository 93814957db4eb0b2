"""The public row operators.

For `x` of [*B, S, H], each of `scale`, `shift` and `gate` is [*B, H] (per sample), [H] (shared), or of x's rank
with each leading size equal to x's or 1. `weight` and `bias` are [H]. Each operand may be float32, float16 or
bfloat16. Outputs are contiguous, have the first argument's dtype, and are computed in float32 and rounded once.
A `scale` or `shift` that is None is left out of the formula.
"""

from typing import Literal, overload

from torch import Tensor

from fused_ops.checks import check_number
from fused_ops.ops.rows import operators
from fused_ops.ops.rows.dispatch import call
from fused_ops.ops.rows.records import Operands


def _checked(eps: float) -> float:
    check_number("eps", eps)
    return float(eps)


@overload
def ada_layer_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    return_stats: Literal[False] = False,
) -> Tensor: ...


@overload
def ada_layer_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    return_stats: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...


@overload
def ada_layer_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    return_stats: bool,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...


def ada_layer_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """(layer_norm(x) * weight + bias) * (1 + scale) + shift.

    With `return_stats`, returns (out, mean, rstd). The statistics are [*B, S, 1], and are not differentiable.
    """
    operands = Operands(x=x, scale=scale, shift=shift, weight=weight, bias=bias)
    out, *statistics = call(operators.ADA_LAYER_NORM, operands, _checked(eps), with_stats=return_stats)
    if not return_stats:
        return out
    mean, rstd = statistics
    return out, mean.to(x.dtype), rstd.to(x.dtype)


def ada_rms_norm(
    x: Tensor, scale: Tensor | None, shift: Tensor | None = None, weight: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    """rms_norm(x) * weight * (1 + scale) + shift."""
    out, *_ = call(operators.ADA_RMS_NORM, Operands(x=x, scale=scale, shift=shift, weight=weight), _checked(eps))
    return out


def modulate(x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    """x * (1 + scale) + shift."""
    (out,) = call(operators.MODULATE, Operands(x=x, scale=scale, shift=shift))
    return out


def gated_residual(residual: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    """residual + gate * x."""
    (new_residual,) = call(operators.GATED_RESIDUAL, Operands(x=residual, branch=x, gate=gate))
    return new_residual


def gated_residual_ada_layer_norm(
    residual: Tensor,
    x: Tensor,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`gated_residual`, then `ada_layer_norm` of its rounded result, in one launch. Returns (out, new_residual)."""
    operands = Operands(x=residual, branch=x, gate=gate, scale=scale, shift=shift, weight=weight, bias=bias)
    out, new_residual, *_ = call(operators.GATED_LAYER_NORM, operands, _checked(eps))
    return out, new_residual


def gated_residual_ada_rms_norm(
    residual: Tensor,
    x: Tensor,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """`gated_residual`, then `ada_rms_norm` of its rounded result, in one launch. Returns (out, new_residual)."""
    operands = Operands(x=residual, branch=x, gate=gate, scale=scale, shift=shift, weight=weight)
    out, new_residual, *_ = call(operators.GATED_RMS_NORM, operands, _checked(eps))
    return out, new_residual
