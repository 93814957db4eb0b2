"""Makes and loads the state that a rule declares, and that of the shared options."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.ops import shards
from fused_ops.ops.steps.rule import Rule, State
from fused_ops.optim import _checkpoints
from fused_ops.optim._options import ParamGroup

_SHARED_DTYPES = {"ema": torch.float32, "compensation": torch.bfloat16}


class Saved(NamedTuple):
    """Holds one parameter's state in a checkpoint."""

    name: str  # for errors
    entries: dict[str, Any]


def float_dtype(one: State, param: Tensor, group: ParamGroup) -> torch.dtype:
    """Returns the dtype of state that is kept as floats."""
    if one.shape_for is not None or group["state_dtype"] == torch.int8:
        return torch.float32
    return group["state_dtype"] or (torch.float32 if param.dtype == torch.float16 else param.dtype)


def is_compensated(param: Tensor, group: ParamGroup) -> bool:
    return group["rounding"] == "kahan" and param.dtype != torch.float32


def shape_of(one: State, param: Tensor) -> Sequence[int] | None:
    """Returns None if this parameter keeps no such state."""
    return param.shape if one.shape_for is None else one.shape_for(param.shape)


def required_keys(rule: Rule, param: Tensor) -> list[str]:
    """Returns those that a parameter has once it has been stepped, whatever its group's options."""
    return ["step", *[one.key for one in rule.state if one.is_wanted is None and shape_of(one, param) is not None]]


def _like(one: State, param: Tensor) -> Tensor:
    """Returns a tensor with the state's shape, layout and device."""
    shape = shape_of(one, param)
    if shape is None or (one.role.is_elementwise and tuple(shape) == param.shape):
        return param
    return torch.empty(tuple(shape), dtype=torch.float32, device=param.device)


def dtypes_by_key(declared: Sequence[State], param: Tensor, group: ParamGroup) -> dict[str, torch.dtype]:
    """Returns the state that the group's options call for, apart from the count."""
    dtypes = {
        one.key: float_dtype(one, param, group)
        for one in declared
        if shape_of(one, param) is not None and (one.is_wanted is None or one.is_wanted(group))
    }
    if group["ema_decay"] is not None:
        dtypes["ema"] = _SHARED_DTYPES["ema"]
    if is_compensated(param, group):
        dtypes["compensation"] = _SHARED_DTYPES["compensation"]
    return dtypes


def fill(declared: Sequence[State], param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
    """Makes whatever the state lacks."""
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.float32, device=shards.local(param).device)
    by_key = {one.key: one for one in declared}
    for key, dtype in dtypes_by_key(declared, param, group).items():
        if key not in state:
            state[key] = torch.zeros_like(_like(by_key[key], param) if key in by_key else param, dtype=dtype)
            if key == "ema":
                state[key].copy_(param.detach())


def loaded(declared: Sequence[State], saved: Saved, param: Tensor, group: ParamGroup) -> dict[str, Any]:
    """State that only an option needs may be missing, since the option may be new. The next step makes it."""
    state, by_key = dict(saved.entries), {one.key: one for one in declared}
    if not group.get("ema_started", True):  # how release 0.2 marked a blank average
        state.pop("ema", None)
    for key, value in state.items():
        label = f"in {saved.name}, the saved {key}"
        if key == "step":
            state[key] = _checkpoints.step_count(label, value, torch.float32, param.device)
        elif key in _SHARED_DTYPES:
            state[key] = _checkpoints.state_like(label, value, param, _SHARED_DTYPES[key])
        elif key in by_key:
            # State saved in float32 stays so unless the group says otherwise.
            is_wide = getattr(value, "dtype", None) == torch.float32 and group["state_dtype"] is None
            dtype = torch.float32 if is_wide else float_dtype(by_key[key], param, group)
            state[key] = _checkpoints.state_like(label, value, _like(by_key[key], param), dtype)
    return state
