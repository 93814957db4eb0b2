"""Keeps an average from starting at weights that are about to be replaced.

torch.distributed.checkpoint makes an optimizer's state with a first step at a learning rate of zero, and only then
loads the weights. So averages from such a step are placeholders, and their group's `ema_started` is false.
"""

from typing import Any

import torch
from torch import Tensor

from fused_ops.ops import memory
from fused_ops.optim import _shards
from fused_ops.optim._options import ParamGroup
from fused_ops.runtime.upload import is_capturing

State = dict[Tensor, dict[str, Any]]


def _is_zero(lr: Any) -> bool:
    return (not isinstance(lr, Tensor) or lr.is_cpu) and bool(lr == 0)


def _restart(group: ParamGroup, state: State) -> None:
    """If the weights have not been replaced since the step at zero, this changes nothing."""
    for param in group["params"]:
        if "ema" in state.get(param, ()) and not is_capturing(param.device):
            memory.check_copyable("a parameter", param)
            memory.check_copyable("an average", state[param]["ema"], written=True)
            state[param]["ema"].copy_(param)


def before_step(group: ParamGroup, state: State) -> None:
    if torch.compiler.is_compiling():
        if not group["ema_started"]:
            group["ema_started"] = True
    elif not state:
        group["ema_started"] = not _is_zero(group["lr"])
    elif not group["ema_started"]:
        _restart(group, state)
        group["ema_started"] = True


def _checksum(ema: Tensor) -> Tensor:
    return _shards.local(ema).view(torch.int32).sum()


def placeholders(groups: list[ParamGroup], state: State) -> dict[Tensor, Tensor]:
    """A checksum of each parameter's placeholder."""
    params = [param for group in groups if not group["ema_started"] for param in group["params"]]
    return {param: _checksum(state[param]["ema"]) for param in params if "ema" in state.get(param, ())}


def is_placeholder(loaded: dict[str, Any], group: ParamGroup, checksum: Tensor | None) -> bool:
    """A partial load marks the whole group as started, but leaves a parameter that it has no state for as it was."""
    if not group["ema_started"]:
        return True
    if checksum is None or loaded["ema"].is_meta:
        return False
    return bool(loaded.get("step") == 1) and bool(_checksum(loaded["ema"]) == checksum)
