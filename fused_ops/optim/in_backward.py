"""Steps parameters as their gradients arrive, a bucket at a time."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.checks import check_number
from fused_ops.errors import ArgumentError, warn_once
from fused_ops.ops import shards
from fused_ops.optim.backward_checks import (
    SECOND_GRADIENT,
    AbsentGradient,
    CheckTheGraph,
    SteppedWeights,
    hiding_gradients,
    mark_as_absent,
    refuse_unreduced_gradients,
    unmark_absent,
)
from fused_ops.optim.base import FusedOptimizer
from fused_ops.optim.clipping import SKIPS_IN_A_RUN
from fused_ops.optim.groups import Group, with_copied_tensors
from fused_ops.runtime.addresses import span


@contextlib.contextmanager
def _as_one_step(optimizer: torch.optim.Optimizer, params: Sequence[Tensor]) -> Iterator[None]:
    """Does what torch and its schedulers wrap around `step()`."""
    before, _ = torch_internals.step_hooks(optimizer)
    with hiding_gradients(params if before else ()):
        for hook in before:
            hook(optimizer, (optimizer,), {})
    yield
    torch_internals.mark_as_stepped(optimizer)
    _, after = torch_internals.step_hooks(optimizer)
    for hook in after:
        hook(optimizer, (optimizer,), {})


def _when_backward_ends(callback: Callable[[], None]) -> None:
    """Queues the callback twice, so that it follows those in which FSDP2 and DDP finish their gradients."""
    queue = torch_internals.queue_after_backward

    def after_the_others() -> None:
        enclosing = torch_internals.running_autograd_node()
        if enclosing is None:
            queue(callback)
        else:  # only the inner backward of a reentrant checkpoint has ended
            enclosing.register_hook(lambda *_: queue(after_the_others))

    queue(after_the_others)


def _bytes_of(param: Tensor) -> int:
    """Returns the global size, since ranks must cut their buckets alike for the collectives in a step to match."""
    return param.numel() * param.element_size()


def _are_apart(params: Sequence[Tensor]) -> bool:
    """Returns whether parameters on one storage each have a stretch of it to themselves."""
    stretches = sorted(
        (param.storage_offset() * param.element_size(), span(param.shape, param.stride()) * param.element_size())
        for param in params
    )
    return all(start + size <= following for (start, size), (following, _) in itertools.pairwise(stretches))


class _Buckets:
    """Collects gradients, and gives `step` the parameters of each full bucket, by their numbers in the optimizer."""

    def __init__(self, params: Sequence[Tensor], step: Callable[[Collection[int]], None], bucket_bytes: float) -> None:
        self._params, self._step, self._bucket_bytes = params, step, bucket_bytes
        self._arrived: set[int] = set()
        self._stepped: set[int] = set()
        self._bucket: set[int] = set()
        self._bytes_in_bucket = 0
        self._postponed: set[int] = set()  # until backward ends, since it may still read them
        self._hidden: dict[int, Tensor] = {}  # gradients that wait for their step, and are not in `.grad`
        self._is_backward_running = False
        self._stepped_weights = SteppedWeights()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        take = torch.compiler.disable(self._take)  # compiled autograd would trace it
        with contextlib.ExitStack() as stack:
            for number, param in enumerate(self._params):
                if param.requires_grad:
                    stack.enter_context(param.register_post_accumulate_grad_hook(functools.partial(take, number)))
            stack.callback(self._stepped_weights.allow_reads)
            stack.callback(self._show_gradients)
            # Or each device's gradients would arrive on a thread of their own.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield
        self._finish()

    def _show_gradients(self) -> None:
        unmark_absent(self._params)
        while self._hidden:
            number, gradient = self._hidden.popitem()
            self._params[number].grad = gradient

    def _end_backward(self) -> None:
        self._is_backward_running = False
        self._stepped_weights.allow_reads()
        self._show_gradients()
        self._finish()
        mark_as_absent(self._params[number] for number in self._stepped)

    def _finish(self) -> None:
        """Steps the last bucket, which also has the parameters whose only gradient is from before."""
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
        self._bucket, self._bytes_in_bucket = set(), 0
        self._step_and_free(with_gradients - again)
        self._warn_if_most_were_postponed()

    def _warn_if_most_were_postponed(self) -> None:
        postponed, self._postponed = [self._params[number] for number in self._postponed], set()
        if postponed and 2 * sum(map(_bytes_of, postponed)) > sum(_bytes_of(self._params[k]) for k in self._stepped):
            warn_once(
                "step_in_backward() saves little memory here, since most weights had to wait until backward ended. "
                "Those are weights whose memory another tensor shares, as in a state dict that is still held, and "
                "DTensors outside FSDP2."
            )

    def _take(self, number: int, param: Tensor) -> None:
        if param.grad is None or isinstance(param.grad, AbsentGradient):
            return  # a custom function gave no gradient
        if number in self._arrived or number in self._stepped:
            raise RuntimeError(SECOND_GRADIENT.format(list(param.shape)))
        self._arrived.add(number)
        self._bucket.add(number)
        self._bytes_in_bucket += _bytes_of(param)
        # FSDP2 calls the hooks itself, and gives the model copies. The model reads any other DTensor directly.
        if shards.is_distributed(param) and torch_internals.is_accumulating_a_gradient():
            self._postponed.add(number)
        stepped = self._step_bucket() if self._bytes_in_bucket >= self._bucket_bytes else []
        if torch_internals.is_in_compiled_autograd():  # it runs no callbacks, so the block's end finishes the step
            if param.grad is not None:
                self._hidden[number] = param.grad
            mark_as_absent([param, *stepped])
        elif not self._is_backward_running:
            self._is_backward_running = True
            _when_backward_ends(self._end_backward)
        self._stepped_weights.refuse_reads(stepped)

    @functools.cached_property
    def _harmless_uses(self) -> dict[int | None, int]:
        """Counts the parameters on each storage, as of a flat buffer. Where they overlap, they are aliases."""
        by_storage = collections.defaultdict[int | None, list[Tensor]](list)
        for param in self._params:
            if not shards.is_distributed(param):
                by_storage[torch_internals.storage_identity(param)].append(param)
        return {key: len(params) if len(params) > 1 and _are_apart(params) else 1 for key, params in by_storage.items()}

    def _has_an_alias(self, param: Tensor) -> bool:
        """Autograd does not notice a change to an alias that a checkpoint, or a hook for saved tensors, holds."""
        if shards.is_distributed(param):
            return False
        harmless = self._harmless_uses.get(torch_internals.storage_identity(param), 1)
        return torch_internals.tensors_on_storage(param) > harmless

    def _step_bucket(self) -> list[Tensor]:
        """Returns the parameters that it stepped."""
        bucket, self._bucket, self._bytes_in_bucket = self._bucket, set(), 0
        self._postponed.update(number for number in bucket if self._has_an_alias(self._params[number]))
        return self._step_and_free(bucket - self._postponed)

    @torch.no_grad()
    def _step_and_free(self, numbers: set[int]) -> list[Tensor]:
        params = [self._params[number] for number in numbers]
        for number in numbers & self._hidden.keys():
            self._params[number].grad = self._hidden.pop(number)
        if numbers:
            shards.wait_for_offloading(params)
            self._step(numbers)
        self._stepped |= numbers
        for param in params:
            param.grad = None
        return params


class StepInBackward(FusedOptimizer):
    """Gives an optimizer `step_in_backward`."""

    _has_stepped_in_backward = False

    @contextlib.contextmanager
    def step_in_backward(self, bucket_bytes: int = 2**28, *, gradients_are_final: bool = False) -> Iterator[None]:
        """Makes a `backward()` inside the `with` block also do the work of `step()` and `zero_grad()`.

        A bucket with a gradient that is not finite is skipped, and `step_skipped` is then true. After an exception in
        backward, the buckets that were full have been stepped, and the rest have not.

        Args:
            bucket_bytes: Whenever this many bytes of gradients have arrived, their parameters are stepped and they are
                freed. A sharded gradient counts whole.
            gradients_are_final: In a job of several ranks, says that nothing reduces the plain parameters' gradients.

        Raises:
            ArgumentError: With `max_grad_norm`, a `GradScaler`, FSDP1, or what may be DDP, before anything is written.
                Also if a gradient is clipped or read inside the block.
            RuntimeError: If a parameter gets a second gradient or is read after its step, if `step()` is called inside
                the block, or after a run of skipped steps.
        """
        check_number("bucket_bytes", bucket_bytes)
        self._refuse_in_backward("step_in_backward()")
        if self._max_grad_norm() is not None:
            raise ArgumentError(
                "step_in_backward() cannot be used with max_grad_norm: clipping needs every gradient before any "
                "update. Use max_tensor_norm"
            )
        params = [param for group in self.param_groups for param in group["params"]]
        refuse_unreduced_gradients(params, gradients_are_final)
        with _as_one_step(self, params), contextlib.ExitStack() as stack:
            # Copies, so that every bucket has the same settings even if a scheduler runs inside the block.
            groups = [with_copied_tensors(group) for group in self._begin_step()]
            self._last_step.update(skipped=None, grad_norm=None)
            stack.callback(setattr, self, "_is_in_backward", False)
            self._is_in_backward = True
            step = functools.partial(self._step_bucket, groups)
            stack.enter_context(_Buckets(params, step, bucket_bytes).collecting())
            if not self._has_stepped_in_backward:
                stack.enter_context(CheckTheGraph(params))
            yield
        self._has_stepped_in_backward = self._has_stepped_in_backward or self.step_skipped is not None
        if self._skips.ends_a_run(self.step_skipped):
            raise RuntimeError(
                f"step_in_backward() skipped {SKIPS_IN_A_RUN} steps in a row, in whole or in part, since their "
                "gradients were not finite"
            )

    def _step_bucket(self, groups: Sequence[Group], numbers: Collection[int]) -> None:
        self._refuse_if_swapped("backward(), which steps,")
        step = self._gather(groups, only=numbers)
        step.max_norm = math.inf  # it clips nothing, and keeps an overflow from reaching the weights
        self._take(step, ranks=None)
        skipped, earlier = step.skipped, self._last_step["skipped"]
        if earlier is not None and skipped is not None:
            skipped = earlier | skipped.to(earlier.device)
        self._last_step["skipped"] = skipped
