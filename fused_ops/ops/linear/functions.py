"""The public function, and its checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape, check_tensor, is_number
from fused_ops.errors import ArgumentError
from fused_ops.ops.dequantize.functions import CODED, check_coded, scale_as_tensor
from fused_ops.ops.linear.autograd import product_dtype, run_layers
from fused_ops.ops.linear.products import Operands, Settings
from fused_ops.runtime.registration import constant, is_unobserved, register_composite


class Adapter(NamedTuple):
    """Describes a low-rank term of `linear`, which is `scale * F.linear(F.linear(x, down), up)`.

    Attributes:
        down: `[R, K]`, in any float dtype. None says that `input` is of low rank already.
        up: `[N, R]`, in any float dtype.
        scale: A number, or a tensor of one element. Under `torch.compile`, make it a tensor if it changes.
        input: Takes x's place in this term, as after dropout. It has x's leading dimensions.
    """

    down: Tensor | None
    up: Tensor
    scale: float | Tensor = 1.0
    input: Tensor | None = None


def _check_operand(name: str, tensor: Any, x: Tensor, shape: Sequence[int] | None = None) -> None:
    check_tensor(name, tensor)
    check_dtype(name, tensor.dtype, FLOATS)
    check_device(name, tensor.device, "x", x.device)
    if shape is not None:
        check_shape(name, tensor.shape, shape)


def _check_layer(x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | float | None, block: Any) -> None:
    _check_operand("x", x, x)
    check_tensor("weight", weight)
    check_dtype("weight", weight.dtype, (*FLOATS, *CODED))
    check_device("weight", weight.device, "x", x.device)
    if weight.dim() != 2 or x.dim() == 0 or weight.shape[1] != x.shape[-1]:
        raise ArgumentError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}; expected [..., K] and [N, K]"
        )
    if weight.dtype in CODED:
        check_coded(weight, scale, block, "weight_scale")
        if isinstance(scale, Tensor) and scale.requires_grad and torch.is_grad_enabled():
            raise ArgumentError("weight_scale requires grad, but linear gives it no gradient; detach it")
    elif scale is not None or block is not None:
        raise ArgumentError("weight_scale or block is given, but weight is not coded; expected float8 or int8")
    if bias is not None:
        _check_operand("bias", bias, x, weight.shape[:1])


def _check_adapter(name: str, adapter: Adapter, x: Tensor, width: int) -> None:
    if not isinstance(adapter, Adapter):
        raise ArgumentError(f"{name} is of type {type(adapter).__name__}; expected an Adapter")
    _check_operand(f"{name}.up", adapter.up, x)
    rank = adapter.up.shape[-1] if adapter.up.dim() else 0
    check_shape(f"{name}.up", adapter.up.shape, (width, rank))
    if adapter.down is not None:
        _check_operand(f"{name}.down", adapter.down, x, (rank, x.shape[-1]))
    if adapter.down is None or adapter.input is not None:
        _check_operand(f"{name}.input", adapter.input, x, (*x.shape[:-1], rank) if adapter.down is None else x.shape)
    if isinstance(adapter.scale, Tensor):
        check_dtype(f"{name}.scale", adapter.scale.dtype, (*FLOATS, torch.float64))
        if adapter.scale.numel() != 1:
            raise ArgumentError(f"{name}.scale has shape {list(adapter.scale.shape)}; expected one element")
        if not adapter.scale.is_cpu:
            check_device(f"{name}.scale", adapter.scale.device, "x", x.device)
    elif not is_number(adapter.scale):
        raise ArgumentError(f"{name}.scale is {adapter.scale!r}; expected a number or a tensor")


def _low_of(adapter: Adapter, x: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Returns the adapter's input of low rank, unless that is just x times `down`."""
    if adapter.input is None and not isinstance(adapter.scale, Tensor):
        return None
    low = x if adapter.input is None else adapter.input
    if adapter.down is not None:
        low = F.linear(low.to(dtype), adapter.down.to(dtype))
    return low * adapter.scale.reshape(()) if isinstance(adapter.scale, Tensor) else low


def _layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    block: Sequence[int] | None,
    downs: Sequence[Tensor | None],
    lows: Sequence[Tensor | None],
    ups: Sequence[Tensor],
    scales: Sequence[float],
) -> Tensor:
    weight = weight.detach() if weight.requires_grad and weight.dtype in CODED else weight
    operands = Operands(x, [weight], [weight_scale], [bias], downs, lows, ups)
    (out,) = run_layers(operands, Settings(block or (0, 0), [0] * len(ups), scales), product_dtype(x))
    return out


_OP = register_composite(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor? weight_scale, int[]? block, Tensor?[] downs, "
    "Tensor?[] lows, Tensor[] ups, float[] scales) -> Tensor",
    _layer,
)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    weight_scale: Tensor | float | None = None,
    block: Sequence[int] | None = None,
    adapters: Sequence[Adapter] = (),
) -> Tensor:
    """Computes `F.linear(x, W, bias)` plus each adapter's term, with no pass that scales, adds or casts the result.

    The products run in x's dtype, or in autocast's. Backward decodes a coded weight again, and keeps no dense copy.

    Args:
        x: `[..., K]`, in float32, float16 or bfloat16.
        weight: `[N, K]`. If it is float8 or int8, W is `dequantize(weight, weight_scale)`, and it gets no gradient.
        bias: `[N]`, or None.
        weight_scale: The `scale` of `dequantize`, for a coded weight.
        block: The `block` of `dequantize`.
        adapters: Any number of `Adapter`. Each tensor's gradient has that tensor's dtype.

    Returns:
        A contiguous `[..., N]` tensor, in the dtype of the products.

    Raises:
        ArgumentError: If an argument has another type, shape, dtype or device than these.
    """
    _check_layer(x, weight, bias, weight_scale, block)
    if not isinstance(adapters, (list, tuple)) or isinstance(adapters, Adapter):
        raise ArgumentError(f"adapters is of type {type(adapters).__name__}; expected a list of Adapter")
    for number, adapter in enumerate(adapters):
        _check_adapter(f"adapters[{number}]", adapter, x, weight.shape[0])
    lows = [_low_of(adapter, x, product_dtype(x)) for adapter in adapters]
    downs = [adapter.down if low is None else None for adapter, low in zip(adapters, lows, strict=True)]
    scales = [1.0 if isinstance(adapter.scale, Tensor) else constant(adapter.scale) for adapter in adapters]
    weight_scale = scale_as_tensor(weight_scale, weight.device)
    layer = _layer if is_unobserved((x, weight)) else _OP
    return layer(x, weight, bias, weight_scale, block, downs, lows, [adapter.up for adapter in adapters], scales)
