"""Measures the memory that tensors take, on any device."""

import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def peak_growth(call: Callable[[], object], device: torch.device) -> int:
    """Returns the most bytes that were allocated at once during the call, beyond those allocated before it."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        call()
        return module.max_memory_allocated() - before
    # The CPU's allocator keeps no statistics, but it reports every allocation and release to the profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints every start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def bytes_of(values: Iterable[object]) -> int:
    """Returns the bytes of the tensors among the values, with each storage counted once."""
    storages = [value.untyped_storage() for value in values if isinstance(value, Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def saved_bytes(forward: Callable[[], object], excluded: Iterable[Tensor] = ()) -> int:
    """Returns what autograd keeps for backward, with each storage counted once."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    for tensor in excluded:
        storages.pop(id(tensor.untyped_storage()), None)
    return sum(storage.nbytes() for storage in storages.values())


def peak_of_step(
    step: Callable[[], object], model: torch.nn.Module, inputs: dict[str, Any], optimizer: torch.optim.Optimizer | None
) -> int:
    """Returns the bytes that a warm step starts with, and the most that it adds. Inference has no optimizer."""
    state = [] if optimizer is None else [value for entries in optimizer.state.values() for value in entries.values()]
    held = bytes_of([*model.parameters(), *model.buffers(), *inputs.values(), *state])
    return held + peak_growth(step, next(model.parameters()).device)
