"""Steps parameters as their gradients arrive, a bucket at a time."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.ops import shards
from fused_ops.ops.list_norms.clipping import refusing_to_clip
from fused_ops.optim._backward_checks import SteppedWeights


@contextlib.contextmanager
def as_one_step(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Does what torch and its schedulers wrap around `step()`."""
    before, _ = torch_internals.step_hooks(optimizer)
    for hook in before:
        hook(optimizer, (optimizer,), {})
    yield
    torch_internals.mark_as_stepped(optimizer)
    _, after = torch_internals.step_hooks(optimizer)
    for hook in after:
        hook(optimizer, (optimizer,), {})


def _when_backward_ends(callback: Callable[[], None]) -> None:
    """It is queued twice, so that it follows the callbacks in which FSDP2 and DDP finish their gradients."""
    queue = torch_internals.queue_after_backward

    def after_the_others() -> None:
        enclosing = torch_internals.running_autograd_node()
        if enclosing is None:
            queue(callback)
        else:  # only the inner backward of a reentrant checkpoint has ended
            enclosing.register_hook(lambda *_: queue(after_the_others))

    queue(after_the_others)


class Buckets:
    """Parameters are known by their numbers in the optimizer. `step` updates those that it is given."""

    def __init__(self, params: Sequence[Tensor], step: Callable[[Collection[int]], None], bucket_bytes: float) -> None:
        self._params, self._step, self._bucket_bytes = params, step, bucket_bytes
        self._stepped: set[int] = set()
        self._waiting: set[int] = set()
        self._waiting_bytes = 0
        self._is_backward_running = False
        self._stepped_weights = SteppedWeights()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number, param in enumerate(self._params):
                if param.requires_grad:
                    hook = functools.partial(self._take, number)
                    stack.enter_context(param.register_post_accumulate_grad_hook(hook))
            stack.callback(self._stepped_weights.allow_reads)
            stack.enter_context(refusing_to_clip(self._params))
            # Or each device's gradients would arrive on a thread of their own.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield
        self._finish()

    def _finish(self) -> None:
        """Steps the last bucket, which also has the parameters whose only gradient is from before."""
        self._is_backward_running = False
        self._stepped_weights.allow_reads()
        with_gradients = {number for number, param in enumerate(self._params) if param.grad is not None}
        again = with_gradients & self._stepped
        # On a single rank, DDP puts a gradient back although it had nothing to reduce.
        if again and shards.world_size() != 1:
            raise RuntimeError(
                f"step_in_backward(): parameter {min(again)} was given a gradient after its step, so the one that it "
                "was stepped with was not final. Gradients that are reduced across ranks cannot be used."
            )
        for number in again:
            self._params[number].grad = None
        self._waiting = with_gradients - again
        self._step_waiting()

    def _take(self, number: int, param: Tensor) -> None:
        if param.grad is None:  # a custom function gave none
            return
        if number in self._stepped or number in self._waiting:
            raise RuntimeError(
                f"step_in_backward(): parameter {number}, of shape {list(param.shape)}, got a second gradient, but its "
                "first has been taken for the step. Put only the last backward() inside the block, and use "
                "use_reentrant=False for activation checkpointing."
            )
        if not self._is_backward_running:
            self._is_backward_running = True
            _when_backward_ends(self._finish)
        self._waiting.add(number)
        # The global size, since ranks must cut their buckets alike for the collectives in a step to match.
        self._waiting_bytes += param.grad.numel() * param.grad.element_size()
        if self._waiting_bytes >= self._bucket_bytes:
            self._stepped_weights.refuse_reads(self._step_waiting())

    @torch.no_grad()
    def _step_waiting(self) -> list[Tensor]:
        """Returns the parameters that it stepped."""
        numbers, self._waiting, self._waiting_bytes = self._waiting, set(), 0
        params = [self._params[number] for number in numbers]
        if numbers:
            shards.wait_for_offloading(params)
            self._step(numbers)
        self._stepped |= numbers
        for param in params:
            param.grad = None
        return params
