"""Checkpoints one call of a block, so that its recomputation can pass over the calls whose results were kept.

The forward builds its real graph, but each tensor that it saves is replaced by an empty slot. When backward first reads
a slot, the block runs again and fills them all, in the same order. torch's own checkpoint works so too. But it keeps
single results only under a dispatch mode, which makes every call pay for Python.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.backends import has_streams
from fused_ops.patching.budget import Budget, Entry, Holder

_DIFFERS = (
    "fused_ops: a block ran differently in its recomputation than in its forward. With checkpoint_budget, nothing that "
    "a block reads may change until its backward is over"
)


class RandomState(NamedTuple):
    device: torch.device
    of_the_cpu: Tensor
    of_the_device: Tensor | None

    @staticmethod
    def now(device: torch.device) -> "RandomState":
        has_its_own = device.type not in ("cpu", "meta")
        own = torch.get_device_module(device).get_rng_state(device) if has_its_own else None
        return RandomState(device, torch.get_rng_state(), own)

    def restore(self) -> None:
        torch.set_rng_state(self.of_the_cpu)
        if self.of_the_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.of_the_device, self.device)


class _Slot:
    __slots__ = ("__weakref__", "checkpoint", "form", "value", "version")

    def __init__(self, checkpoint: "Checkpoint", tensor: Tensor) -> None:
        self.checkpoint, self.form = checkpoint, (tensor.shape, tensor.dtype)
        self.value: Tensor | None = None
        self.version = 0


def _unpack(slot: _Slot) -> Tensor:
    if slot.value is None:
        slot.checkpoint.recompute()
    # A graph that is retained must not hold more than it did after the forward.
    value, slot.value = slot.value, None
    if value is None or torch_internals.version_of(value) != slot.version:
        raise RuntimeError("fused_ops: a tensor that backward needs has been modified by an inplace operation")
    return value


class _AllFilled(Exception):
    """Ends a recomputation when nothing more of it is needed."""


class Recomputation:
    def __init__(self, slots: Sequence["weakref.ref[_Slot]"], calls: Sequence[Any]) -> None:
        self._slots, self._count = slots, 0
        self._calls, self._functions = iter(calls), {id(call.site.function) for call in calls}

    def save(self, tensor: Tensor) -> Tensor:
        slot, value = self._slots[self._count](), tensor.detach()
        if slot is not None:
            if slot.form != (value.shape, value.dtype):
                raise RuntimeError(_DIFFERS)
            slot.value, slot.version = value, torch_internals.version_of(value)
        self._count += 1
        if self._count == len(self._slots):
            raise _AllFilled
        return value

    def expects(self, site: Any) -> bool:
        """Returns whether the forward noted any call of this site's function."""
        return id(site.function) in self._functions

    def next_call(self, site: Any) -> Any:
        """Returns what the forward noted about its next dear call, which must be of the same kind."""
        call = next(self._calls, None)
        if call is None or call.site.function is not site.function:
            raise RuntimeError(_DIFFERS)
        return call


class _Running(threading.local):
    now: "Checkpoint | Recomputation | None" = None


running = _Running()


@contextlib.contextmanager
def running_as(now: "Checkpoint | Recomputation | None") -> Iterator[None]:
    outer, running.now = running.now, now
    try:
        yield
    finally:
        running.now = outer


def _tensors_in(values: object) -> list[Tensor]:
    """Returns the tensors in nested containers, and in the fields of any dataclass there."""
    leaves = torch_internals.leaves(values)
    for record in [leaf for leaf in leaves if dataclasses.is_dataclass(type(leaf))]:
        leaves += torch_internals.leaves([getattr(record, field.name, None) for field in dataclasses.fields(record)])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _working_device(inputs: Sequence[Tensor]) -> torch.device:
    """Returns the device whose random state and autocast a recomputation must have, besides the CPU's."""
    for tensor in inputs:
        if not tensor.is_cpu:
            return tensor.device
    # A block may also get its tensors inside some other object, or move them itself.
    kind = torch.accelerator.current_accelerator()
    if kind is not None and has_streams(kind) and torch.get_device_module(kind).is_initialized():
        return torch.device(kind.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


class Checkpoint:
    """Lives as long as any of its slots does, and so no longer than the graph."""

    def __init__(self, run: Callable[[], Any], inputs: object, budget: Budget) -> None:
        self.budget, self._run = budget, run
        self.is_one_graph = False
        self.calls: list[Any] = []  # one for each dear call
        self.saved: list[Tensor] | None = None  # collects what one dear call saves
        self.entries: list[Entry] = []
        self._offers: list[Holder] = []
        self._slots: list[weakref.ref[_Slot]] = []
        self._inputs = _tensors_in(inputs)
        self._versions = list(map(torch_internals.version_of, self._inputs))
        device = _working_device(self._inputs)
        self._random = RandomState.now(device)
        kinds = [kind for kind in {"cpu", device.type} if torch.amp.is_autocast_available(kind)]
        self._autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]

    def _pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(self, tensor)
        self._slots.append(weakref.ref(slot))
        if self.saved is not None:
            self.saved.append(tensor)
        return slot

    def offer(self, holder: Holder) -> None:
        """Offers a result to the budget when the block has ended, if nothing has written to it by then."""
        self._offers.append(holder)

    def replay_as(self, run: Callable[..., Any], inputs: Sequence[Any]) -> None:
        """Says that the whole block is this one graph. No later change to the user's objects can then reach it."""
        self._run, self.is_one_graph = lambda: run(*inputs), True
        self.watch(one for one in inputs if isinstance(one, torch.nn.Parameter))

    def watch(self, weights: Iterable[Tensor]) -> None:
        """Makes the recomputation refuse to run if any of these is written to from now on."""
        self._inputs += weights
        self._versions += map(torch_internals.version_of, self._inputs[len(self._versions) :])

    def _check_inputs(self) -> None:
        if list(map(torch_internals.version_of, self._inputs)) != self._versions:
            raise RuntimeError(
                "fused_ops: a block's input or weight has been modified by an inplace operation, so that block cannot "
                "be computed again. Write x = x + y for x += y, or leave out checkpoint_budget"
            )

    def forward(self) -> Any:
        with running_as(self), torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
            result = self._run()
        offers, self._offers = self._offers, []
        if not self._slots:  # nothing in it has a gradient
            self.entries.clear()
            return result
        self._check_inputs()
        for holder in sorted(offers, key=lambda one: one.entry.worth, reverse=True):
            if holder.intact_value() is not None:
                self.budget.offer(holder)
        return result

    def recompute(self) -> None:
        self._check_inputs()
        recomputation, random = Recomputation(list(self._slots), self.calls), RandomState.now(self._random.device)
        with contextlib.ExitStack() as stack:
            stack.callback(random.restore)
            self._random.restore()
            for kind, dtype, is_enabled in self._autocast:
                if is_enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, is_enabled))
            hooks = torch.autograd.graph.saved_tensors_hooks(recomputation.save, lambda value: value)
            with running_as(recomputation), torch.enable_grad(), hooks, contextlib.suppress(_AllFilled):
                self._run()
                raise RuntimeError(_DIFFERS)
