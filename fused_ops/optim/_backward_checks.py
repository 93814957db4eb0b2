"""Refuses a backward whose gradients are not final when they arrive, before any update.

Neither a GradScaler nor DDP leaves a mark that an optimizer can read, so they are looked for among Python's objects.
That takes a good part of a second, so an optimizer makes each search once, when it first has a reason to.
"""

import dataclasses
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fused_ops.errors import ArgumentError

# The autograd nodes through which a scaled loss may still pass before backward()
_LOSS_ARITHMETIC = ("Mul", "Div", "Add", "Sub", "Neg", "Mean", "Sum", "ToCopy")
_MOST_LOSS_NODES = 64


@dataclasses.dataclass
class Searches:
    """What one optimizer has found."""

    scalers: weakref.WeakSet[torch.amp.GradScaler] | None = None
    has_no_reducer: bool = False


def _instances(kinds: type | tuple[type, ...]) -> list[Any]:
    return [found for found in gc.get_objects() if issubclass(type(found), kinds)]


def _factors_of(losses: Sequence[Any]) -> Iterator[Tensor]:
    """The constant float32 scalars by which the losses were multiplied, as `GradScaler.scale` does."""
    nodes: list[Any] = [loss.grad_fn for loss in losses if isinstance(loss, Tensor)]
    for node in nodes:
        if node is None or not node.name().startswith(_LOSS_ARITHMETIC) or len(nodes) > _MOST_LOSS_NODES:
            continue
        nodes += [before for before, _ in node.next_functions]
        if node.name() == "MulBackward0" and node.next_functions[1][0] is None:
            # Reading a saved tensor inside a checkpointed region would run that region again.
            factor = node._raw_saved_other.data if _is_packed(node) else node._saved_other
            if isinstance(factor, Tensor) and factor.numel() == 1 and factor.dtype == torch.float32:
                yield factor


def _is_packed(node: Any) -> bool:
    return getattr(node._raw_saved_other, "unpack_hook", None) is not None


def _refuse_scaler(scalers: Iterable[torch.amp.GradScaler], factors: Sequence[Tensor] | None) -> None:
    """Without the loss's `factors`, any scaler that has been used may have scaled it."""
    scales = [scale for scaler in scalers if (scale := getattr(scaler, "_scale", None)) is not None]
    if factors is not None:  # by value, since a list of losses is scaled by a copy
        scales = [scale for scale in scales if any(scale.item() == factor.item() for factor in factors)]
    if scales:
        raise ArgumentError(
            "step_in_backward() cannot be used with a GradScaler: an overflow must skip the whole step, and it may "
            "show only after some parameters have been updated. bfloat16 needs no scaler."
        )


def _refuse_reducer(params: Sequence[Tensor]) -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel

    own = set(map(id, params))
    for wrapper in _instances((torch.nn.parallel.DistributedDataParallel, FullyShardedDataParallel)):
        if "_modules" in vars(wrapper) and not own.isdisjoint(map(id, wrapper.parameters())):
            raise ArgumentError(
                f"step_in_backward() cannot be used with {type(wrapper).__name__} (DDP or FSDP1): a gradient arrives "
                "before it has been reduced across the ranks, so the replicas would drift apart. FSDP2 works."
            )


class BackwardChecks(TorchFunctionMode):
    def __init__(self, params: Sequence[Tensor], searches: Searches) -> None:
        super().__init__()
        self._params, self._searches = params, searches
        self._has_checked_loss = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.backward:
            self._check(args[:1])
        elif func is torch.autograd.backward:
            self._check(args[0])
        return func(*args, **(kwargs or {}))

    def before_update(self) -> None:
        # A mode is not shown a backward on another thread, nor `torch.autograd.backward` on older releases.
        if not self._has_checked_loss:
            _refuse_scaler(self._scalers(), factors=None)
            self._has_checked_loss = True
        # No sooner, since `replicate` makes its DDP in the first forward.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if is_distributed and not self._searches.has_no_reducer:
            _refuse_reducer(self._params)
            self._searches.has_no_reducer = True

    def _scalers(self) -> Iterable[torch.amp.GradScaler]:
        if self._searches.scalers is None:
            self._searches.scalers = weakref.WeakSet(_instances(torch.amp.GradScaler))
        return self._searches.scalers

    def _check(self, losses: Sequence[Any]) -> None:
        if factors := list(_factors_of(losses)):
            _refuse_scaler(self._scalers(), factors)
        self._has_checked_loss = True
