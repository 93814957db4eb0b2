"""A step on DTensors. Each rank steps its own shards, except of the parameters whose state needs them whole."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.ops import shards
from fused_ops.optim.rule import Step
from fused_ops.optim.step import take_step


def _only(step: Step, entries: Sequence[int]) -> Step:
    """Returns the step of those entries alone."""
    renumbered = {entry: number for number, entry in enumerate(entries)}
    lists: dict[str, Sequence[Tensor]] = {}
    owners: dict[str, Sequence[int]] = {}
    for name, tensors in step.lists.items():
        own = step.owners.get(name, range(len(tensors)))
        lists[name] = [tensor for entry, tensor in zip(own, tensors, strict=True) if entry in renumbered]
        if name in step.owners:
            owners[name] = [renumbered[entry] for entry in own if entry in renumbered]
    return dataclasses.replace(
        step,
        lists=lists,
        owners=owners,
        group_indices=[step.group_indices[entry] for entry in entries],
        offsets=[0] * len(entries),
        tensor_norms=None if step.tensor_norms is None else step.tensor_norms[list(entries)],
    )


def _step_shards(step: Step) -> None:
    local: dict[str, Sequence[Tensor]] = {name: list(map(shards.local, own)) for name, own in step.lists.items()}
    take_step(dataclasses.replace(step, lists=local, offsets=list(map(shards.element_offset, step.lists["params"]))))


def _step_gathered(step: Step) -> None:
    wholes: dict[str, Sequence[Tensor]] = {name: list(map(shards.gathered, own)) for name, own in step.lists.items()}
    take_step(dataclasses.replace(step, lists=wholes))
    for role in step.rule.roles:
        if role.written:
            for tensor, whole in zip(step.lists.get(role.name, ()), wholes.get(role.name, ()), strict=True):
                shards.copy_own_part(tensor, whole)


def take_sharded_step(step: Step, needed_whole: Sequence[int]) -> None:
    """Steps this rank's shards. The entries in `needed_whole` are gathered one at a time, to save memory."""
    params = step.lists["params"]
    if not needed_whole:
        _step_shards(step)
    elif others := [entry for entry in range(len(params)) if entry not in needed_whole]:
        _step_shards(_only(step, others))
    for entry in needed_whole:
        _step_gathered(_only(step, [entry]))
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(params)
