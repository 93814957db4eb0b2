"""Chooses, for each call of a patched block, between a tracer and the code as the user wrote it."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from fused_ops import torch_internals
from fused_ops.patching import guards
from fused_ops.patching.marks import MARK, Findings, Mark, PathLog
from fused_ops.runtime import scope

_MOST_TRACERS = 16  # of one method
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


class Paths:
    """Runs one method of one class."""

    def __init__(self, original: Callable[..., Any], names_if_it_delegates: frozenset[str] | None) -> None:
        self._original, self._names = original, names_if_it_delegates
        self._tracers: dict[object, Any] = {}

    def _only_delegates(self, block: nn.Module) -> bool:
        """Returns whether all its work is in other methods, which have switches of their own."""
        return self._names is not None and self._names.isdisjoint(torch_internals.children_of(block))

    def _tracer_for(self, block: nn.Module) -> Any:
        peculiarities = guards.peculiarities_of(block)
        key = peculiarities, scope.requested_backend()  # the rewriter chooses some kernels for one backend alone
        tracer = self._tracers.get(key)
        if tracer is None or tracer.namespaces.have_new_code():
            from fused_ops.patching.tracer import Tracer  # importing it takes a second, for Dynamo

            if len(self._tracers) >= _MOST_TRACERS:
                del self._tracers[next(iter(self._tracers))]
            tracer = self._tracers[key] = Tracer(self._original, peculiarities)
        return tracer

    def _chosen(self, mark: Mark, block: nn.Module) -> Any:
        """Returns a tracer, or None for the user's own code."""
        obstacle = _obstacle_in_the_surroundings()
        if self._original in mark.family.retired:
            obstacle = "it was traced too often, as when its code reads a number that changes with every call"
        if obstacle is not None:
            mark.findings[Findings(obstacle=obstacle)] = None
            return None
        tracer = self._tracer_for(block)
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
        with torch_internals.without_modes_for_backward():
            if node is None:
                return self._forward(mark, block, args, kwargs)
            return self._again(mark, node, block, args, kwargs)

    def _forward(self, mark: Mark, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer, is_a_second_call = self._chosen(mark, block), self._original in mark.logs
        mark.logs[self._original].note(tracer)
        result = self._original(block, *args, **kwargs) if tracer is None else tracer.run(mark, block, args, kwargs)
        mark.has_run = True
        if not mark.family.is_judged and type(block) not in mark.inner_kinds:
            mark.family.warn_if_nothing_was_fused(is_a_second_call)
        return result

    def _again(self, mark: Mark, node: Any, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Recomputes a forward, inside backward."""
        tracer = mark.logs[self._original].path_before(node)
        if tracer is PathLog.ANY:
            tracer = self._chosen(mark, block)
        if tracer is None:
            return self._original(block, *args, **kwargs)
        # A hook that came after the forward would change what is saved.
        with torch_internals.without_hooks(_newly_hooked(block, tracer.peculiarities)):
            return tracer.run(mark, block, args, kwargs)
