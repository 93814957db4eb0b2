"""The public elementwise list operators, each after its declaration.

A call makes one launch for each device and set of dtypes. `scalars` and `weights` are one number, a sequence with one
for each tensor, or a tensor of either length on any device. Floats are computed in float32 and rounded once. int32 is
exact, and wraps.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.abi.roles import Role
from fused_ops.checks import FLOATS
from fused_ops.ops.foreach.dispatch import call, declare, declare_twins
from fused_ops.ops.foreach.operators import Formula
from fused_ops.ops.foreach.scalars import Scalars

Tensors = Sequence[Tensor]
DTYPES = (*FLOATS, torch.int32)
_X2, _X3 = Role("x2", same_dtype=True), Role("x3", same_dtype=True)

ADDCMUL, _ADDCMUL_ = declare_twins(
    Formula("foreach_addcmul", lambda x1, x2, x3, scalar: x1 + scalar * (x2 * x3)),
    (Role("x1", dtypes=DTYPES), _X2, _X3),
)


def foreach_addcmul(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Scalars) -> list[Tensor]:
    """[x1[i] + scalars[i] * (x2[i] * x3[i])]."""
    return call(ADDCMUL, scalars, x1=x1, x2=x2, x3=x3)


def foreach_addcmul_(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Scalars) -> None:
    """`foreach_addcmul`, with the results stored in x1."""
    call(_ADDCMUL_, scalars, x1=x1, x2=x2, x3=x3)


_ADD, _ADD_ = declare_twins(
    Formula("foreach_add", lambda x1, x2, scalar: x1 + scalar * x2), (Role("x1", dtypes=DTYPES), _X2)
)


def foreach_add(x1: Tensors, x2: Tensors, scalars: Scalars = 1) -> list[Tensor]:
    """[x1[i] + scalars[i] * x2[i]]."""
    return call(_ADD, scalars, x1=x1, x2=x2)


def foreach_add_(x1: Tensors, x2: Tensors, scalars: Scalars = 1) -> None:
    """`foreach_add`, with the results stored in x1."""
    call(_ADD_, scalars, x1=x1, x2=x2)


_MUL, MUL_ = declare_twins(Formula("foreach_mul", torch.mul), (Role("x", dtypes=DTYPES),))


def foreach_mul(x: Tensors, scalars: Scalars) -> list[Tensor]:
    """[x[i] * scalars[i]]."""
    return call(_MUL, scalars, x=x)


def foreach_mul_(x: Tensors, scalars: Scalars) -> None:
    """`foreach_mul`, with the results stored in x."""
    call(MUL_, scalars, x=x)


_ADDCDIV, _ADDCDIV_ = declare_twins(
    Formula("foreach_addcdiv", lambda x1, x2, x3, scalar: x1 + scalar * (x2 / x3)), (Role("x1"), _X2, _X3)
)


def foreach_addcdiv(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Scalars) -> list[Tensor]:
    """[x1[i] + scalars[i] * (x2[i] / x3[i])]."""
    return call(_ADDCDIV, scalars, x1=x1, x2=x2, x3=x3)


def foreach_addcdiv_(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Scalars) -> None:
    """`foreach_addcdiv`, with the results stored in x1."""
    call(_ADDCDIV_, scalars, x1=x1, x2=x2, x3=x3)


_COPY_ = declare(
    "foreach_copy_",
    Formula("foreach_copy", lambda source: source),
    (Role("targets", written=True, read=False), Role("sources")),
)


def foreach_copy_(targets: Tensors, sources: Tensors) -> None:
    """targets[i] = sources[i], cast between any of the float dtypes."""
    call(_COPY_, targets=targets, sources=sources)


def _lerp(x1: Tensor, x2: Tensor, weight: Tensor) -> Tensor:
    return torch.where(weight == 0, x1, torch.where(weight == 1, x2, torch.lerp(x1, x2, weight)))


_LERP, _LERP_ = declare_twins(Formula("foreach_lerp", _lerp), (Role("x1"), Role("x2")), scalars="weights")


def foreach_lerp(x1: Tensors, x2: Tensors, weights: Scalars) -> list[Tensor]:
    """[x1[i] + weights[i] * (x2[i] - x1[i])], exact at weights 0 and 1. x2 may have another float dtype."""
    return call(_LERP, weights, x1=x1, x2=x2)


def foreach_lerp_(x1: Tensors, x2: Tensors, weights: Scalars) -> None:
    """`foreach_lerp`, with the results stored in x1."""
    call(_LERP_, weights, x1=x1, x2=x2)
