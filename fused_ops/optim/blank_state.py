"""State that was made only so that a checkpoint can be loaded into it.

torch.distributed.checkpoint makes an optimizer's state with a first step that has a rate of zero and gradients of zero,
and then loads into those tensors. A partial load may leave some as they are. Such a step learns nothing, so we fill its
state with values that no other step gives. They survive any copy, and say what was never loaded.

- A blank average is NaN. It stands for the weight, whatever that is when the next step begins.
- Blank moments are zero, with a negative sign on the second one or on the units of the codes.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.optim.groups import ParamGroup
from fused_ops.runtime import memory

_BLANKS = {"step": 1, "ema": math.nan, "exp_avg_sq": -0.0, "exp_avg_units": -0.0, "exp_avg_sq_row": -0.0}


def step_learns_nothing(groups: list[ParamGroup]) -> bool:
    """Returns whether every rate and every gradient is zero. A rate on a device is not read."""
    for group in groups:
        lr = group["lr"]
        if (isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0:
            return False
    grads = [param.grad for group in groups for param in group["params"] if param.grad is not None]
    return not any(memory.parts(grad) and shards.local(grad).any() for grad in grads)


def make_blank(states: Iterable[dict[str, Any]]) -> None:
    for state in states:
        for key, value in state.items():
            if isinstance(value, Tensor):
                shards.local(value).fill_(_BLANKS.get(key, 0))


def is_blank(state: Mapping[str, Any]) -> bool:
    """Returns whether the state has counted one step, and holds nothing else."""
    tensors = [
        part
        for key, value in state.items()
        if key != "step" and isinstance(value, Tensor)
        for part in memory.parts(value)
    ]
    return bool(state.get("step") == 1) and not any((part.ne(0) & part.eq(part)).any() for part in tensors)


def has_blank_average(state: Mapping[str, Any]) -> bool:
    return "ema" in state and bool(memory.parts(state["ema"])) and bool(shards.local(state["ema"]).isnan().any())


def filled_average(param: Tensor, ema: Tensor) -> Tensor:
    memory.check_copyable("a parameter", param)
    return torch.where(ema.isnan(), param.detach(), ema)


@torch.no_grad()
def start(states: list[tuple[Tensor, dict[str, Any]]]) -> None:
    """Readies the state of these parameters for a step."""
    if not torch.compiler.is_compiling():
        for _, state in states:
            refuse_blank_moments("the optimizer's state", state)
    for param, state in states:
        if "ema" in state:
            ema = shards.local(state["ema"])
            ema.copy_(filled_average(shards.local(param), ema))


def refuse_blank_moments(name: str, state: Mapping[str, Any]) -> None:
    """Refuses blank moments under a later count, which would give updates of many times the learning rate."""
    signed = state.get("exp_avg_units", state.get("exp_avg_sq", state.get("exp_avg_sq_row")))
    if signed is None or not memory.parts(signed) or shards.local(signed).numel() == 0:
        return
    first = shards.local(signed)[(0,) * signed.dim()]
    if first == 0 and first.signbit() and state["step"] > 1:
        raise ArgumentError(
            f"in {name}, the step count was loaded, but not the moments, since the distributed checkpoint holds them "
            "in another form. Load it with planner=fused_ops.optim.load_planner()"
        )
