"""The public function, its op, and the way from either to a launch."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.checks import check_tensor, is_number
from fused_ops.errors import ArgumentError
from fused_ops.ops.dequantize.formula import CODED, Operands, block_of, check_operands, check_result_dtype, formula
from fused_ops.ops.dequantize.plans import KERNEL, plan_decoding, recorded
from fused_ops.rows.operands import with_copies
from fused_ops.rows.plans import RowPlan
from fused_ops.rows.reading import Description, read
from fused_ops.runtime import memory, shape_log
from fused_ops.runtime.launch import announce_torch, launch, replanning
from fused_ops.runtime.plans import LaunchContext
from fused_ops.runtime.registration import constant, is_unobserved, refuse_derivatives, register
from fused_ops.runtime.scope import context_for

__all__ = ["CODED", "check_coded", "decoded", "dequantize", "scale_as_tensor"]

_LARGEST_SCALE = torch.finfo(torch.float32).max


def check_coded(
    weight: Tensor, scale: Tensor | float | None, block: Sequence[int] | None, scale_name: str = "scale"
) -> None:
    """Checks a coded weight with its scale and block."""
    check_tensor("weight", weight)
    if isinstance(scale, Tensor):
        check_tensor(scale_name, scale)
    elif scale is not None and not is_number(scale):
        raise ArgumentError(f"{scale_name} is of type {type(scale).__name__}; expected a tensor, a number or None")
    elif scale is not None and not -_LARGEST_SCALE <= scale <= _LARGEST_SCALE:
        raise ArgumentError(f"{scale_name} is {scale!r}; expected a number that is finite in float32")
    check_operands(weight, scale if isinstance(scale, Tensor) else None, block, scale_name)


def scale_as_tensor(scale: Tensor | float | None, device: torch.device) -> Tensor | None:
    """Turns a number into a float32 tensor, so that one plan serves every value."""
    if scale is None or isinstance(scale, Tensor):
        return scale
    return torch.full((), constant(scale), dtype=torch.float32, device=device)


@functools.lru_cache(maxsize=1024)
def _plan(
    description: Description,
    coding: torch.dtype,
    dtype: torch.dtype,
    block: tuple[int, ...] | None,
    context: LaunchContext,
) -> RowPlan | None:
    """Checks the arguments, since anyone can call the op. Empty input and the torch backend have no plan."""
    metas = Operands(*description.metas)
    check_operands(metas.codes._replace(dtype=coding), metas.scale, block)
    check_result_dtype(dtype)
    if 0 in metas.codes.shape:
        return None
    sides = block_of(metas, block)
    if shape_log.is_on():
        shape_log.note(recorded(metas, coding, dtype, sides))
    return plan_decoding(metas, coding, dtype, sides, context) if context.backend.has_kernels else None


@replanning
def _run(weight: Tensor, scale: Tensor | None, dtype: torch.dtype, block: Sequence[int] | None) -> Tensor:
    coding, context = weight.dtype, context_for(weight.device)
    codes = weight
    if coding.itemsize == 1 and coding.is_floating_point:
        memory.check("weight", weight)  # a view of freed memory would fail with torch's own error
        codes = weight.view(torch.int8)
    operands, description = read(("weight", "scale"), Operands(codes, scale), context.executor)
    plan = _plan(description, coding, dtype, None if block is None else tuple(block), context)
    out = codes.new_empty(*codes.shape, dtype=dtype)
    context.executor.prepare_output(out)
    if plan is not None:
        launch(plan, *with_copies(operands, plan.copies), out)
    elif out.numel() and announce_torch(KERNEL):
        out.copy_(formula(operands, coding, block_of(operands, block)))
    return out


def _fake(weight: Tensor, scale: Tensor | None, dtype: torch.dtype, block: Sequence[int] | None) -> Tensor:
    check_operands(weight, scale, block)
    check_result_dtype(dtype)
    return weight.new_empty(weight.shape, dtype=dtype)


_OP = register("dequantize(Tensor weight, Tensor? scale, ScalarType dtype, SymInt[]? block) -> Tensor", _run, _fake)


def decoded(weight: Tensor, scale: Tensor | None, dtype: torch.dtype, block: Sequence[int] | None) -> Tensor:
    """Does what `dequantize` does, for callers that have been through `check_coded` and `scale_as_tensor`."""
    return (_run if is_unobserved((weight, scale)) else _OP)(weight, scale, dtype, block)


def dequantize(
    weight: Tensor, scale: Tensor | float | None = None, *, dtype: torch.dtype, block: Sequence[int] | None = None
) -> Tensor:
    """Decodes a float8 or int8 weight and multiplies it by its scales, in one pass. The device needs no float8 type.

    Args:
        weight: `[N, K]`, in float8_e4m3fn, float8_e5m2 or int8, with any strides.
        scale: None, a number, a tensor of one element, or `[R, C]` for a grid of equal blocks. So `[N, 1]` has one
            for each row. A tensor is float32, float16 or bfloat16, and is on the weight's device.
        dtype: Of the result: float32, float16 or bfloat16.
        block: The rows and columns that each scale serves. Give it where the last blocks are cut short.

    Returns:
        A contiguous `[N, K]` tensor, multiplied in float32 and rounded once. It has no gradient.

    Raises:
        ArgumentError: If an argument has another type, shape, dtype or device than these, or needs a gradient.
    """
    check_coded(weight, scale, block)
    check_result_dtype(dtype)
    scale = scale_as_tensor(scale, weight.device)
    refuse_derivatives("dequantize", [weight] if scale is None else [weight, scale])
    return decoded(weight, scale, dtype, block)
