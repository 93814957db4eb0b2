"""Keeps an average from starting at weights that are about to be replaced.

torch.distributed.checkpoint makes an optimizer's state with a first step at a learning rate of zero, takes its
`state_dict()`, and only then loads into those tensors and the weights. So the averages of such a step are placeholders.
A group's `ema_started` tells a checkpoint so. A checksum tells us which placeholders the checkpoint did not replace.
"""

from typing import Any

import torch
from torch import Tensor

from fused_ops.ops import shards
from fused_ops.optim._options import ParamGroup
from fused_ops.runtime import memory

State = dict[Tensor, dict[str, Any]]


def mark_start(group: ParamGroup, is_first_step: bool) -> None:
    lr = group["lr"]
    started = not (is_first_step and (not isinstance(lr, Tensor) or lr.is_cpu) and lr == 0)
    if group["ema_started"] != started:
        group["ema_started"] = started


def _checksum(ema: Tensor) -> int:
    memory.check_copyable("an average", ema)
    return int(shards.local(ema).view(torch.int32).sum()) if memory.parts(ema) else 0


class Placeholders:
    def __init__(self) -> None:
        self._checksums: dict[Tensor, int] = {}  # by parameter

    def note(self, groups: list[ParamGroup], state: State) -> None:
        """Call this before handing out the state."""
        for group in groups:
            for param in () if group["ema_started"] else group["params"]:
                if param not in self._checksums and "ema" in state.get(param, ()):
                    self._checksums[param] = _checksum(state[param]["ema"])

    def is_one(self, param: Tensor, state: dict[str, Any]) -> bool:
        """Whether that state's average is still the noted one."""
        if param not in self._checksums or "ema" not in state:
            return False
        return bool(state.get("step") == 1) and _checksum(state["ema"]) == self._checksums[param]

    @torch.no_grad()
    def follow_weights(self, state: State) -> None:
        for param in self._checksums:
            if self.is_one(param, state.get(param, {})):
                memory.check_copyable("a parameter", param)
                self._checksums[param] = _checksum(state[param]["ema"].copy_(param))

    def settle(self, state: State) -> None:
        """Call this before a step, from which on the averages are real."""
        if self._checksums:
            self.follow_weights(state)
            self._checksums.clear()
