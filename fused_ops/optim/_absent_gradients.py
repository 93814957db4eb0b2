"""Stands in for the gradients that stepping in backward has freed, or has yet to get.

Code that clips or measures gradients passes over a `.grad` of None, and would seem to work.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.errors import ArgumentError

SECOND_GRADIENT = (
    "step_in_backward(): a parameter of shape {} got a second gradient, but its first has been taken for the step. Put "
    "only the last backward() inside the block, and use use_reentrant=False for activation checkpointing."
)


class AbsentGradient(Tensor):
    """Has a gradient's shape and no memory. Any use but `zero_grad()` is an error."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.zero_.default:
            return args[0]
        if torch_internals.running_autograd_node() is not None:
            raise RuntimeError(SECOND_GRADIENT.format(list(args[0].shape)))
        raise ArgumentError(
            "a gradient was clipped or read inside step_in_backward(), or in a step pre-hook. Each gradient is used "
            "and freed as it arrives, so they never exist together. To clip, pass max_tensor_norm"
        )


def mark(params: Iterable[Tensor]) -> None:
    for param in params:
        dtype = getattr(param, "grad_dtype", None) or param.dtype
        param.grad = torch_internals.without_memory(AbsentGradient, param.shape, dtype, param.device)


def unmark(params: Iterable[Tensor]) -> None:
    for param in params:
        if isinstance(param.grad, AbsentGradient):
            param.grad = None


@contextlib.contextmanager
def hiding(params: Iterable[Tensor]) -> Iterator[None]:
    """Marks the gradients as absent for a while, even the parts that earlier backward passes have left."""
    parts = {param: param.grad for param in params if param.requires_grad}
    mark(parts)
    try:
        yield
    finally:
        for param, part in parts.items():
            param.grad = part
