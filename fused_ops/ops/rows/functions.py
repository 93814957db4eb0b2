"""The public row operators.

For `x` of [*B, S, H], each of `scale`, `shift` and `gate` is [*B, H] (per sample), [H] (shared), or of x's rank
with each leading size equal to x's or 1. `weight` and `bias` are [H]. Each operand may be float32, float16 or
bfloat16. Outputs are contiguous, have the first argument's dtype, and are computed in float32 and rounded once.
"""

from typing import Any

from torch import Tensor

from fused_ops.checks import check_number
from fused_ops.ops.rows import operators
from fused_ops.ops.rows.dispatch import call


def _checked(eps: float) -> float:
    check_number("eps", eps)
    return float(eps)


def ada_layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    return_stats: bool = False,
) -> Any:
    """(layer_norm(x) * weight + bias) * (1 + scale) + shift.

    With `return_stats`, returns (out, mean, rstd). The statistics are [*B, S, 1], and are not differentiable.
    """
    results = call(operators.ADA_LAYER_NORM, (x, None, None, scale, shift, weight, bias), _checked(eps), return_stats)
    return (results[0], results[1].to(x.dtype), results[2].to(x.dtype)) if return_stats else results[0]


def ada_rms_norm(
    x: Tensor, scale: Tensor, shift: Tensor | None = None, weight: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    """rms_norm(x) * weight * (1 + scale) + shift."""
    return call(operators.ADA_RMS_NORM, (x, None, None, scale, shift, weight, None), _checked(eps))[0]


def modulate(x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    """x * (1 + scale) + shift."""
    return call(operators.MODULATE, (x, None, None, scale, shift, None, None))[0]


def gated_residual(residual: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    """residual + gate * x."""
    return call(operators.GATED_RESIDUAL, (residual, x, gate, None, None, None, None))[0]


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
    results = call(operators.GATED_LAYER_NORM, (residual, x, gate, scale, shift, weight, bias), _checked(eps))
    return results[0], results[1]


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
    results = call(operators.GATED_RMS_NORM, (residual, x, gate, scale, shift, weight, None), _checked(eps))
    return results[0], results[1]
