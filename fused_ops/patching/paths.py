"""Chooses, for each call of a patched block, between a tracer and the code as the user wrote it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fused_ops import torch_internals
from fused_ops.patching import checkpointing, guards
from fused_ops.patching.budget import Budget, Entry
from fused_ops.patching.marks import MARK, Findings, Mark, PathLog
from fused_ops.runtime import scope

_MOST_TRACERS = 64  # of one method
_FLAG = "gradient_checkpointing"
_REENTRANT = "the model's own checkpoint is reentrant, so the budget is not spent; pass use_reentrant=False"
# A module that is unpatched between its forward and its backward must still be recomputed as it ran.
FORMER_MARKS = weakref.WeakKeyDictionary[nn.Module, Mark]()


def _obstacle_in_the_surroundings() -> str | None:
    if torch_internals.transforms_are_active() or torch_internals.forward_mode_is_active():
        return "it ran under torch.func or forward-mode differentiation"
    if torch_internals.has_global_hooks():
        return "a hook for all modules must see every call"
    if torch_internals.has_function_modes():
        return "a TorchFunctionMode must see every call"
    return None


def _newly_hooked(block: nn.Module, then: guards.Peculiarities) -> list[nn.Module]:
    numbers = [number for number in guards.peculiarities_of(block).hooked if number not in then.hooked]
    return [guards.members(block)[number] for number in numbers]


class _Call(NamedTuple):
    mark: Mark
    block: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Path(NamedTuple):
    tracer: Any  # None for the user's own code
    is_checkpointed: bool = False  # by us
    is_inside_ours: bool = False  # a checkpoint of ours was open around the call


def _takes_a_checkpoint(mark: Mark, block: nn.Module) -> bool:
    """torch.func takes no hooks for saved tensors."""
    if mark.family.budget is None or not mark.is_a_block or not torch.is_grad_enabled():
        return False
    is_outermost = checkpointing.running.now is None and type(block) not in mark.inner_kinds
    return is_outermost and not torch_internals.transforms_are_active()


@contextlib.contextmanager
def _without_inner_checkpoints(call: _Call) -> Iterator[None]:
    """Clears the flag by which a block and its modules checkpoint their own methods. Those would run three times."""
    members = guards.members(call.block) if call.mark.inner_kinds else [call.block]
    flagged = [vars(module) for module in members if vars(module).get(_FLAG) is True]
    for attributes in flagged:
        attributes[_FLAG] = False
    try:
        yield
    finally:
        for attributes in flagged:
            attributes[_FLAG] = True


class Paths:
    """Runs one method of one class."""

    def __init__(self, original: Callable[..., Any], names_if_it_delegates: frozenset[str] | None) -> None:
        self._original, self._names = original, names_if_it_delegates
        self._tracers: dict[object, Any] = {}

    def _only_delegates(self, block: nn.Module) -> bool:
        """Returns whether all its work is in other methods, which have switches of their own."""
        return self._names is not None and self._names.isdisjoint(torch_internals.children_of(block))

    def _tracer_for(self, block: nn.Module, is_outermost: bool) -> Any:
        peculiarities = guards.peculiarities_of(block)
        # The rewriter chooses some kernels for one backend alone.
        key = peculiarities, scope.requested_backend(), is_outermost
        tracer = self._tracers.get(key)
        if tracer is None or tracer.namespaces.have_new_code():
            from fused_ops.patching.tracer import Tracer  # importing it takes a second, for Dynamo

            if len(self._tracers) >= _MOST_TRACERS:
                del self._tracers[next(iter(self._tracers))]
            tracer = self._tracers[key] = Tracer(self._original, peculiarities, is_outermost)
        return tracer

    def _chosen(self, mark: Mark, block: nn.Module) -> Any:
        """Returns a tracer, or None for the user's own code."""
        obstacle = _obstacle_in_the_surroundings()
        if self._original in mark.family.retired:
            obstacle = "it was traced too often, as when its code reads a number that changes with every call"
        if obstacle is not None:
            mark.findings[Findings(obstacle=obstacle)] = None
            return None
        tracer = self._tracer_for(block, is_outermost=checkpointing.running.now is None)
        if len(tracer.peculiarities.hooked) != len(mark.hooked) and type(block) not in mark.inner_kinds:
            hooked = {guards.members(block)[number] for number in tracer.peculiarities.hooked}
            mark.hooked = [name for name, module in block.named_modules(remove_duplicate=False) if module in hooked]
        return tracer

    def run(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        node, mark = torch_internals.running_autograd_node(), block.__dict__.get(MARK)
        if type(mark) is not Mark:
            mark = FORMER_MARKS.get(block) if node is not None and FORMER_MARKS else None
        if mark is None or torch_internals.is_being_recorded() or self._only_delegates(block):
            return self._original(block, *args, **kwargs)
        call = _Call(mark, block, args, kwargs)
        with torch_internals.without_modes_for_backward():
            return self._forward(call) if node is None else self._again(call, node)

    def _on(self, tracer: Any, call: _Call, is_again: bool) -> Any:
        if tracer is None:
            return self._original(call.block, *call.args, **call.kwargs)
        if not is_again:
            return tracer.run(*call)
        # A hook that came after the forward would change what is saved.
        with torch_internals.without_hooks(_newly_hooked(call.block, tracer.peculiarities)):
            return tracer.run(*call)

    def _checkpointed(self, tracer: Any, call: _Call, budget: Budget) -> tuple[Any, list[Entry]]:
        """A checkpoint of the model's own, around this one, is left with nothing to save, and so never runs again."""

        def run() -> Any:
            is_again = isinstance(checkpointing.running.now, checkpointing.Recomputation)
            with _without_inner_checkpoints(call):
                return self._on(tracer, call, is_again)

        checkpoint = checkpointing.Checkpoint(run, (call.args, call.kwargs), budget)
        result = checkpoint.forward()
        if not checkpoint.is_one_graph:  # a single graph has named its weights already
            checkpoint.watch(call.block.parameters())
        return result, checkpoint.entries

    def _forward(self, call: _Call) -> Any:
        mark, block = call.mark, call.block
        is_inside_ours = checkpointing.running.now is not None
        path = _Path(self._chosen(mark, block), _takes_a_checkpoint(mark, block), is_inside_ours)
        is_a_second_call = self._original in mark.logs
        mark.logs[self._original].note(path)
        if path.is_checkpointed:
            result, mark.entries = self._checkpointed(path.tracer, call, mark.family.budget)  # type: ignore[arg-type]
        else:
            result = self._on(path.tracer, call, is_again=False)
        mark.has_run = True
        if not mark.family.is_judged and type(block) not in mark.inner_kinds:
            mark.family.warn_if_nothing_was_fused(is_a_second_call)
        return result

    def _again(self, call: _Call, node: Any) -> Any:
        """Recomputes a forward inside backward, for a checkpoint that is around this call."""
        log = call.mark.logs[self._original]
        path = log.path_before(node) or _Path(None)
        if path is PathLog.ANY:
            if call.mark.family.budget is not None:
                call.mark.findings[Findings(obstacle=_REENTRANT)] = None
            tracer = self._chosen(call.mark, call.block)
            log.note(_Path(tracer))  # for a checkpoint inside the reentrant one
            return self._on(tracer, call, is_again=False)
        if path.is_checkpointed:  # the checkpoint around it must again see nothing saved
            return self._checkpointed(path.tracer, call, Budget(0))[0]
        with _without_inner_checkpoints(call) if path.is_inside_ours else contextlib.nullcontext():
            return self._on(path.tracer, call, is_again=True)
