"""A step on DTensors. Each rank steps its own shards, except of the parameters whose state needs them whole."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fused_ops.ops import shards
from fused_ops.ops.steps.dispatch import step_
from fused_ops.ops.steps.groups import Group
from fused_ops.ops.steps.records import Control, Entries, Lists, Report
from fused_ops.ops.steps.rule import Rule


class ShardedStep(NamedTuple):
    rule: Rule
    lists: Lists
    entries: Entries
    groups: Sequence[Group]
    control: Control
    report: Report

    def _subset(self, places: Sequence[int]) -> "ShardedStep":
        new_places = {place: index for index, place in enumerate(places)}
        lists, owners = {}, {}
        for name, tensors in self.lists.items():
            own = self.entries.owners.get(name, range(len(tensors)))
            lists[name] = [tensor for place, tensor in zip(own, tensors, strict=True) if place in new_places]
            if name in self.entries.owners:
                owners[name] = [new_places[place] for place in own if place in new_places]
        entries = Entries([self.entries.groups[place] for place in places], offsets=[0] * len(places), owners=owners)
        norms = self.control.tensor_norms
        control = self.control if norms is None else self.control._replace(tensor_norms=norms[list(places)])
        return self._replace(lists=lists, entries=entries, control=control)

    def _step_shards(self) -> None:
        entries = self.entries._replace(offsets=list(map(shards.element_offset, self.lists["params"])))
        local = {name: list(map(shards.local, tensors)) for name, tensors in self.lists.items()}
        step_(self.rule, local, entries, self.groups, self.control, self.report)

    def _step_gathered(self) -> None:
        wholes = {name: list(map(shards.gathered, tensors)) for name, tensors in self.lists.items()}
        step_(self.rule, wholes, self.entries, self.groups, self.control, self.report)
        for role in self.rule.roles:
            if role.written:
                for tensor, whole in zip(self.lists.get(role.name, ()), wholes.get(role.name, ()), strict=True):
                    shards.copy_own_part(tensor, whole)

    def run(self, needed_whole: Sequence[int]) -> None:
        params = self.lists["params"]
        if not needed_whole:
            self._step_shards()
        elif others := [place for place in range(len(params)) if place not in needed_whole]:
            self._subset(others)._step_shards()
        for place in needed_whole:  # one at a time, so that only one is whole in memory
            self._subset([place])._step_gathered()
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(params)
