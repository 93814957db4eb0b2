"""The public functions."""

from typing import Literal, overload

from torch import Tensor

from fused_ops.checks import check_number
from fused_ops.ops.modulation import operators
from fused_ops.ops.modulation.formula import Operands
from fused_ops.rows.dispatch import call


def _checked(eps: float) -> tuple[float]:
    check_number("eps", eps)
    return (float(eps),)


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
    """Computes `(layer_norm(x) * weight + bias) * (1 + scale) + shift` over the last dimension.

    Args:
        x: `[*B, S, H]`. Each operand may be float32, float16 or bfloat16, with any strides.
        scale: `[*B, H]` for each sample, `[H]` for all, or of x's rank with each leading size equal to x's or 1. None
            leaves it out.
        shift: Shaped as `scale` may be. None leaves it out.
        weight: `[H]`, or None.
        bias: `[H]`, or None.
        eps: Added to the biased variance.
        return_stats: Also return each row's mean and reciprocal standard deviation.

    Returns:
        A contiguous tensor with x's shape and dtype, computed in float32 and rounded once. With `return_stats`, `(out,
        mean, rstd)`, where the statistics are `[*B, S, 1]` in x's dtype and are not differentiable.

    Raises:
        ArgumentError: If an operand has another shape, dtype or device than these, or `eps` is negative or not finite.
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
    """Computes `rms_norm(x) * weight * (1 + scale) + shift` over the last dimension.

    Args:
        x: `[*B, S, H]`. Each operand may be float32, float16 or bfloat16, with any strides.
        scale: `[*B, H]` for each sample, `[H]` for all, or of x's rank with each leading size equal to x's or 1. None
            leaves it out.
        shift: Shaped as `scale` may be. None leaves it out.
        weight: `[H]`, or None.
        eps: Added to the mean square.

    Returns:
        A contiguous tensor with x's shape and dtype, computed in float32 and rounded once.

    Raises:
        ArgumentError: If an operand has another shape, dtype or device than these, or `eps` is negative or not finite.
    """
    out, *_ = call(operators.ADA_RMS_NORM, Operands(x=x, scale=scale, shift=shift, weight=weight), _checked(eps))
    return out


def modulate(
    x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, *, transposed_result: bool = False
) -> Tensor:
    """Computes `x * (1 + scale) + shift`.

    Args:
        x: `[*B, S, H]`. Each operand may be float32, float16 or bfloat16, with any strides.
        scale: `[*B, H]` for each sample, `[H]` for all, or of x's rank with each leading size equal to x's or 1. None
            leaves it out.
        shift: Shaped as `scale` may be. None leaves it out.
        transposed_result: Lay the result out as `[*B, H, S]` in memory, which is fastest if x lies so too.

    Returns:
        A tensor with x's shape and dtype, computed in float32 and rounded once. By default it is contiguous.

    Raises:
        ArgumentError: If an operand has another shape, dtype or device than these.
    """
    operator = operators.MODULATE_TRANSPOSED if transposed_result else operators.MODULATE
    (out,) = call(operator, Operands(x=x, scale=scale, shift=shift))
    return out


def gated_residual(residual: Tensor, x: Tensor, gate: Tensor, *, transposed_result: bool = False) -> Tensor:
    """Computes `residual + gate * x`.

    Args:
        residual: `[*B, S, H]`. Each operand may be float32, float16 or bfloat16, with any strides.
        x: The branch's output, with the shape of `residual`.
        gate: `[*B, H]` for each sample, `[H]` for all, or of x's rank with each leading size equal to x's or 1.
        transposed_result: Lay the result out as `[*B, H, S]` in memory, which keeps a transposed stream as it is.

    Returns:
        A tensor with the shape and dtype of `residual`, computed in float32 and rounded once. By default it is
        contiguous.

    Raises:
        ArgumentError: If an operand has another shape, dtype or device than these.
    """
    operator = operators.GATED_RESIDUAL_TRANSPOSED if transposed_result else operators.GATED_RESIDUAL
    (new_residual,) = call(operator, Operands(x=residual, branch=x, gate=gate))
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
    """Computes `gated_residual`, and then `ada_layer_norm` of its rounded result, in one launch.

    Args:
        residual: `[*B, S, H]`. Each operand may be float32, float16 or bfloat16, with any strides.
        x: The branch's output, with the shape of `residual`.
        gate: `[*B, H]` for each sample, `[H]` for all, or of x's rank with each leading size equal to x's or 1. None
            stands for 1.
        scale: Shaped as `gate` may be. None leaves it out.
        shift: Shaped as `gate` may be. None leaves it out.
        weight: `[H]`, or None.
        bias: `[H]`, or None.
        eps: Added to the biased variance.

    Returns:
        `(out, new_residual)`. Both are contiguous, with the shape and dtype of `residual`.

    Raises:
        ArgumentError: If an operand has another shape, dtype or device than these, or `eps` is negative or not finite.
    """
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
    """Computes `gated_residual`, and then `ada_rms_norm` of its rounded result, in one launch.

    Args:
        residual: `[*B, S, H]`. Each operand may be float32, float16 or bfloat16, with any strides.
        x: The branch's output, with the shape of `residual`.
        gate: `[*B, H]` for each sample, `[H]` for all, or of x's rank with each leading size equal to x's or 1. None
            stands for 1.
        scale: Shaped as `gate` may be. None leaves it out.
        shift: Shaped as `gate` may be. None leaves it out.
        weight: `[H]`, or None.
        eps: Added to the mean square.

    Returns:
        `(out, new_residual)`. Both are contiguous, with the shape and dtype of `residual`.

    Raises:
        ArgumentError: If an operand has another shape, dtype or device than these, or `eps` is negative or not finite.
    """
    operands = Operands(x=residual, branch=x, gate=gate, scale=scale, shift=shift, weight=weight)
    out, new_residual, *_ = call(operators.GATED_RMS_NORM, operands, _checked(eps))
    return out, new_residual
