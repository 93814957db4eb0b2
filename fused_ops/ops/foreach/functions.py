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
from fused_ops.ops.foreach.dispatch import call, declare_twins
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
