"""The Adam step on DTensors. Each rank steps its own shards, unless they cut a block of 8-bit moments."""

from collections.abc import Sequence

import torch

from fused_ops.abi.adam import ROLES, Lists
from fused_ops.ops import shards
from fused_ops.ops.adam.dispatch import adam_step_
from fused_ops.ops.adam.groups import Group
from fused_ops.ops.adam.records import Control, Entries, Report
from fused_ops.optim import _coded_state


def _subset(lists: Lists, entries: Entries, places: Sequence[int]) -> tuple[Lists, Entries]:
    new_places = {place: index for index, place in enumerate(places)}
    chosen, owners = {}, {}
    for role, tensors in zip(ROLES, lists, strict=True):
        own = entries.owners.get(role.name, ()) if role.optional else range(len(tensors))
        chosen[role.name] = [tensor for place, tensor in zip(own, tensors, strict=True) if place in new_places]
        if role.optional:
            owners[role.name] = [new_places[place] for place in own if place in new_places]
    groups = [entries.groups[place] for place in places]
    return Lists(**chosen), Entries(groups=groups, offsets=[0] * len(places), owners=owners)


def _step_shards(lists: Lists, entries: Entries, groups: Sequence[Group], control: Control, report: Report) -> None:
    entries = entries._replace(offsets=list(map(shards.element_offset, lists.params)))
    adam_step_(Lists(*[list(map(shards.local, tensors)) for tensors in lists]), entries, groups, control, report)


def _step_gathered(lists: Lists, entries: Entries, groups: Sequence[Group], control: Control, report: Report) -> None:
    wholes = Lists(*[list(map(shards.gathered, tensors)) for tensors in lists])
    adam_step_(wholes, entries, groups, control, report)
    for role, tensors, stepped in zip(ROLES, lists, wholes, strict=True):
        if role.written:
            for tensor, whole in zip(tensors, stepped, strict=True):
                shards.copy_own_part(tensor, whole)


def run(lists: Lists, entries: Entries, groups: Sequence[Group], control: Control, report: Report) -> None:
    cut = [place for place in entries.owners.get("units", ()) if _coded_state.shards_cut_blocks(lists.params[place])]
    if not cut:
        _step_shards(lists, entries, groups, control, report)
    elif others := [place for place in range(len(lists.params)) if place not in cut]:
        _step_shards(*_subset(lists, entries, others), groups, control, report)
    for place in cut:  # one at a time, so that only one is whole in memory
        _step_gathered(*_subset(lists, entries, [place]), groups, control, report)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(lists.params)
