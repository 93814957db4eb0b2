"""Steps parameters as their gradients arrive, a bucket at a time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fused_ops.ops import shards


@contextlib.contextmanager
def as_one_step(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """What torch and its schedulers wrap around `step()`."""
    arguments = (optimizer,)
    for hook in [*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()]:
        hook(optimizer, arguments, {})
    yield
    vars(optimizer)["_opt_called"] = True  # or a scheduler warns that it was stepped first
    for hook in itertools.chain(optimizer._optimizer_step_post_hooks.values(), _global_optimizer_post_hooks.values()):
        hook(optimizer, arguments, {})


class Buckets:
    """Parameters are known by their numbers in the optimizer. `step` updates those that it is given."""

    def __init__(self, params: Sequence[Tensor], step: Callable[[Collection[int]], None], bucket_bytes: float) -> None:
        self._params, self._step, self._bucket_bytes = params, step, bucket_bytes
        self._arrived: set[int] = set()
        self._waiting: set[int] = set()
        self._waiting_bytes = 0

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for number, param in enumerate(self._params):
                if param.requires_grad:
                    hook = functools.partial(self._take, number)
                    hooks.enter_context(param.register_post_accumulate_grad_hook(hook))
            # Or each device's gradients would arrive on a thread of their own.
            with torch.autograd.set_multithreading_enabled(False):
                yield

    def finish(self) -> None:
        """The last bucket also has the parameters whose only gradient is from before."""
        with_gradients = {number for number, param in enumerate(self._params) if param.grad is not None}
        if again := with_gradients & (self._arrived - self._waiting):
            raise RuntimeError(
                f"step_in_backward(): parameter {min(again)} was given a gradient after its step, so the one that it "
                "was stepped with was not final. Gradients that are reduced across ranks cannot be used."
            )
        self._waiting |= with_gradients
        self._step_waiting()

    def _take(self, number: int, param: Tensor) -> None:
        if param.grad is None:  # a custom function gave none
            return
        if number in self._arrived:
            raise RuntimeError(
                f"step_in_backward(): parameter {number}, of shape {list(param.shape)}, got a second gradient, but its "
                "first has been taken for the step. Put only the last backward() inside the block, and use "
                "use_reentrant=False for activation checkpointing."
            )
        self._arrived.add(number)
        self._waiting.add(number)
        self._waiting_bytes += shards.local(param.grad).nbytes
        if self._waiting_bytes >= self._bucket_bytes:
            self._step_waiting()

    @torch.no_grad()
    def _step_waiting(self) -> None:
        numbers, self._waiting, self._waiting_bytes = self._waiting, set(), 0
        if numbers:
            self._step(numbers)
        for number in numbers:
            self._params[number].grad = None
