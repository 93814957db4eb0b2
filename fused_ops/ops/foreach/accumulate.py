"""The gradient accumulation of AccumulatingAdam."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.abi.roles import Role
from fused_ops.errors import ArgumentError
from fused_ops.ops.foreach.operators import Formula, ListOperator
from fused_ops.ops.foreach.runner import run
from fused_ops.runtime.registration import is_unobserved, register

ACCUMULATE = ListOperator(
    "accumulate", Formula("accumulate", torch.add), (Role("sums", written=True, dtypes=(torch.float32,)), Role("grads"))
)


def _accumulate(sums: Sequence[Tensor], grads: Sequence[Tensor], held: Sequence[bool]) -> None:
    if len(held) != len(sums):
        raise ArgumentError(f"held has {len(held)} values; expected {len(sums)}")
    run(ACCUMULATE, {"sums": sums, "grads": grads}, reads_first=held)


_OP = register(
    "_accumulate_(Tensor(a!)[] sums, Tensor[] grads, bool[] held) -> ()", _accumulate, lambda *_: None, uploads=True
)


def accumulate_(sums: Sequence[Tensor], grads: Sequence[Tensor], held: Sequence[bool]) -> None:
    """Computes sums[i] += grads[i] where held[i], and sums[i] = grads[i] elsewhere."""
    (_accumulate if is_unobserved(itertools.chain(sums, grads)) else _OP)(sums, grads, held)
