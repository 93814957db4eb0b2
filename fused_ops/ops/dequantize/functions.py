"""The public function, its checks and its plain formula."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape, check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.runtime.registration import is_unobserved, refuse_derivatives, register

CODED = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


def check_coded(weight: Tensor, scale: Tensor | None, block: Sequence[int] | None) -> None:
    """Checks a coded weight with its scale."""
    check_tensor("weight", weight)
    check_dtype("weight", weight.dtype, CODED)
    if weight.dim() != 2:
        raise ArgumentError(f"weight has shape {list(weight.shape)}; expected two dimensions")
    if scale is None:
        if block is not None:
            raise ArgumentError(f"block is {block!r}, but there is no scale")
        return
    check_tensor("scale", scale)
    check_dtype("scale", scale.dtype, FLOATS)
    check_device("scale", scale.device, "weight", weight.device)
    if block is not None:
        check_shape("scale", scale.shape, [-(-size // side) for size, side in zip(weight.shape, block, strict=True)])


def formula(weight: Tensor, scale: Tensor | None, dtype: torch.dtype, block: Sequence[int] | None) -> Tensor:
    values = weight.float()
    if scale is not None and scale.numel() > 1:
        sides = block or [size // count for size, count in zip(weight.shape, scale.shape, strict=True)]
        scale = scale.repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)[: len(weight), : weight.shape[1]]
    return (values if scale is None else values * scale.float()).to(dtype).contiguous()


_OP = register(
    "dequantize(Tensor weight, Tensor? scale, ScalarType dtype, int[]? block) -> Tensor",
    formula,
    lambda weight, scale, dtype, block: weight.new_empty(weight.shape, dtype=dtype),
)


def decoded(weight: Tensor, scale: Tensor | None, dtype: torch.dtype, block: Sequence[int] | None) -> Tensor:
    """Does what `dequantize` does, for callers that have checked the arguments."""
    if is_unobserved((weight, scale)):
        return formula(weight, scale, dtype, block)
    return _OP(weight, scale, dtype, block)


def dequantize(
    weight: Tensor, scale: Tensor | None = None, *, dtype: torch.dtype, block: Sequence[int] | None = None
) -> Tensor:
    """Decodes a float8 or int8 weight, and multiplies it by its scale."""
    check_coded(weight, scale, block)
    refuse_derivatives("dequantize", [weight] if scale is None else [weight, scale])
    return decoded(weight, scale, dtype, block)
