"""The public elementwise list operators, each after its declaration."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.abi import Role
from fused_ops.checks import FLOATS
from fused_ops.ops.foreach.operators import Formula, call, declare, declare_twins
from fused_ops.ops.foreach.scalars import Scalars

Tensors = Sequence[Tensor]
DTYPES = (*FLOATS, torch.int32)
_X2, _X3 = Role("x2", same_dtype=True), Role("x3", same_dtype=True)

ADDCMUL, _ADDCMUL_ = declare_twins(
    Formula("foreach_addcmul", lambda x1, x2, x3, scalar: x1 + scalar * (x2 * x3)),
    (Role("x1", dtypes=DTYPES), _X2, _X3),
)


def foreach_addcmul(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Scalars) -> list[Tensor]:
    """Computes `x1[i] + scalars[i] * (x2[i] * x3[i])`, with one launch for each device and dtype.

    Args:
        x1: Tensors of any shapes and devices, each float32, float16, bfloat16 or int32.
        x2: As many tensors, each with the shape, dtype and device of its partner in `x1`.
        x3: As `x2`.
        scalars: One number, a sequence with one for each tensor, or a tensor of either length on any device.

    Returns:
        New tensors with the shapes and dtypes of `x1`.

    Raises:
        ArgumentError: If the lists do not match, or a tensor requires grad outside `torch.no_grad()`.
    """
    return call(ADDCMUL, scalars, x1=x1, x2=x2, x3=x3)


def foreach_addcmul_(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Scalars) -> None:
    """Stores `x1[i] + scalars[i] * (x2[i] * x3[i])` in `x1[i]`.

    Args:
        x1: Tensors of any shapes and devices, each float32, float16, bfloat16 or int32.
        x2: As many tensors, each with the shape, dtype and device of its partner in `x1`.
        x3: As `x2`.
        scalars: One number, a sequence with one for each tensor, or a tensor of either length on any device.

    Raises:
        ArgumentError: If the lists do not match, a written tensor overlaps another, or a tensor requires grad outside
            `torch.no_grad()`.
    """
    call(_ADDCMUL_, scalars, x1=x1, x2=x2, x3=x3)


_ADD, _ADD_ = declare_twins(
    Formula("foreach_add", lambda x1, x2, scalar: x1 + scalar * x2), (Role("x1", dtypes=DTYPES), _X2)
)


def foreach_add(x1: Tensors, x2: Tensors, scalars: Scalars = 1) -> list[Tensor]:
    """Computes `x1[i] + scalars[i] * x2[i]`, with one launch for each device and dtype.

    Args:
        x1: Tensors of any shapes and devices, each float32, float16, bfloat16 or int32.
        x2: As many tensors, each with the shape, dtype and device of its partner in `x1`.
        scalars: One number, a sequence with one for each tensor, or a tensor of either length on any device.

    Returns:
        New tensors with the shapes and dtypes of `x1`.

    Raises:
        ArgumentError: If the lists do not match, or a tensor requires grad outside `torch.no_grad()`.
    """
    return call(_ADD, scalars, x1=x1, x2=x2)


def foreach_add_(x1: Tensors, x2: Tensors, scalars: Scalars = 1) -> None:
    """Stores `x1[i] + scalars[i] * x2[i]` in `x1[i]`.

    Args:
        x1: Tensors of any shapes and devices, each float32, float16, bfloat16 or int32.
        x2: As many tensors, each with the shape, dtype and device of its partner in `x1`.
        scalars: One number, a sequence with one for each tensor, or a tensor of either length on any device.

    Raises:
        ArgumentError: If the lists do not match, a written tensor overlaps another, or a tensor requires grad outside
            `torch.no_grad()`.
    """
    call(_ADD_, scalars, x1=x1, x2=x2)


_MUL, MUL_ = declare_twins(Formula("foreach_mul", torch.mul), (Role("x", dtypes=DTYPES),))


def foreach_mul(x: Tensors, scalars: Scalars) -> list[Tensor]:
    """Computes `x[i] * scalars[i]`, with one launch for each device and dtype.

    Args:
        x: Tensors of any shapes and devices, each float32, float16, bfloat16 or int32.
        scalars: One number, a sequence with one for each tensor, or a tensor of either length on any device.

    Returns:
        New tensors with the shapes and dtypes of `x`.

    Raises:
        ArgumentError: If the lists do not match, or a tensor requires grad outside `torch.no_grad()`.
    """
    return call(_MUL, scalars, x=x)


def foreach_mul_(x: Tensors, scalars: Scalars) -> None:
    """Stores `x[i] * scalars[i]` in `x[i]`.

    Args:
        x: Tensors of any shapes and devices, each float32, float16, bfloat16 or int32.
        scalars: One number, a sequence with one for each tensor, or a tensor of either length on any device.

    Raises:
        ArgumentError: If the lists do not match, a written tensor overlaps another, or a tensor requires grad outside
            `torch.no_grad()`.
    """
    call(MUL_, scalars, x=x)


_ADDCDIV, _ADDCDIV_ = declare_twins(
    Formula("foreach_addcdiv", lambda x1, x2, x3, scalar: x1 + scalar * (x2 / x3)), (Role("x1"), _X2, _X3)
)


def foreach_addcdiv(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Scalars) -> list[Tensor]:
    """Computes `x1[i] + scalars[i] * (x2[i] / x3[i])`, with one launch for each device and dtype.

    Args:
        x1: Tensors of any shapes and devices, each float32, float16 or bfloat16.
        x2: As many tensors, each with the shape, dtype and device of its partner in `x1`.
        x3: As `x2`.
        scalars: One number, a sequence with one for each tensor, or a tensor of either length on any device.

    Returns:
        New tensors with the shapes and dtypes of `x1`.

    Raises:
        ArgumentError: If the lists do not match, or a tensor requires grad outside `torch.no_grad()`.
    """
    return call(_ADDCDIV, scalars, x1=x1, x2=x2, x3=x3)


def foreach_addcdiv_(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Scalars) -> None:
    """Stores `x1[i] + scalars[i] * (x2[i] / x3[i])` in `x1[i]`.

    Args:
        x1: Tensors of any shapes and devices, each float32, float16 or bfloat16.
        x2: As many tensors, each with the shape, dtype and device of its partner in `x1`.
        x3: As `x2`.
        scalars: One number, a sequence with one for each tensor, or a tensor of either length on any device.

    Raises:
        ArgumentError: If the lists do not match, a written tensor overlaps another, or a tensor requires grad outside
            `torch.no_grad()`.
    """
    call(_ADDCDIV_, scalars, x1=x1, x2=x2, x3=x3)


_COPY_ = declare(
    "foreach_copy_",
    Formula("foreach_copy", lambda source: source),
    (Role("targets", written=True, read=False), Role("sources")),
)


def foreach_copy_(targets: Tensors, sources: Tensors) -> None:
    """Stores `sources[i]` in `targets[i]`, rounded to nearest if the dtypes differ.

    Args:
        targets: Tensors of any shapes and devices, each float32, float16 or bfloat16.
        sources: As many tensors, each with the shape and device of its target, in any float dtype.

    Raises:
        ArgumentError: If the lists do not match, a target overlaps another tensor, or a tensor requires grad outside
            `torch.no_grad()`.
    """
    call(_COPY_, targets=targets, sources=sources)


def _lerp(x1: Tensor, x2: Tensor, weight: Tensor) -> Tensor:
    return torch.where(weight == 0, x1, torch.where(weight == 1, x2, torch.lerp(x1, x2, weight)))


_LERP, _LERP_ = declare_twins(Formula("foreach_lerp", _lerp), (Role("x1"), Role("x2")), scalars="weights")


def foreach_lerp(x1: Tensors, x2: Tensors, weights: Scalars) -> list[Tensor]:
    """Computes `x1[i] + weights[i] * (x2[i] - x1[i])`, with one launch for each device and dtype.

    Args:
        x1: Tensors of any shapes and devices, each float32, float16 or bfloat16.
        x2: As many tensors, each with the shape and device of its partner in `x1`, in any float dtype.
        weights: One number, a sequence with one for each tensor, or a tensor of either length on any device. Results at
            0 and 1 are exact.

    Returns:
        New tensors with the shapes and dtypes of `x1`.

    Raises:
        ArgumentError: If the lists do not match, or a tensor requires grad outside `torch.no_grad()`.
    """
    return call(_LERP, weights, x1=x1, x2=x2)


def foreach_lerp_(x1: Tensors, x2: Tensors, weights: Scalars) -> None:
    """Stores `x1[i] + weights[i] * (x2[i] - x1[i])` in `x1[i]`.

    Args:
        x1: Tensors of any shapes and devices, each float32, float16 or bfloat16.
        x2: As many tensors, each with the shape and device of its partner in `x1`, in any float dtype.
        weights: One number, a sequence with one for each tensor, or a tensor of either length on any device. Results at
            0 and 1 are exact.

    Raises:
        ArgumentError: If the lists do not match, a written tensor overlaps another, or a tensor requires grad outside
            `torch.no_grad()`.
    """
    call(_LERP_, weights, x1=x1, x2=x2)
