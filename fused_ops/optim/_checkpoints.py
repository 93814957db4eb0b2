"""Checks of a state dict that is being loaded. They all come before the optimizer is changed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.checks import FLOATS, check_dtype, check_shape, check_tensor, is_number
from fused_ops.errors import ArgumentError
from fused_ops.optim._options import ParamGroup
from fused_ops.runtime import memory

MOMENTS = ("exp_avg", "exp_avg_sq")
ANY_FLOAT = (*FLOATS, torch.float64)
# Our planner gives every group this key. It lists the parameters that the saved group did not have.
MISPLACED = "misplaced_params"
# A group that has one of these options is of a rule that reads it. Some warm-ups write "momentum" to any group.
_RULE_OPTIONS = (
    *("amsgrad", "betas", "beta1", "decay_rate", "ema_decay", "rows"),
    *("beta2_decay", "centered", "etas", "lambd", "lr_decay", "momentum_decay", "nesterov", "rho"),
)
# Other libraries' rules differ from ours where one of these is set.
_RULE_SWITCHES = ("caution", "corrected_weight_decay", "eps", "fixed_decay", "maximize", "weight_decay")


def check_keys(name: str, value: Any, keys: Sequence[str]) -> None:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} is of type {type(value).__name__}; expected a dict")
    if missing := [key for key in keys if key not in value]:
        raise ArgumentError(f"{name} lacks {' and '.join(missing)}; it has the keys {list(value)!r:.200}")


def check_layout(checkpoint: Mapping[str, Any], own_groups: Sequence[ParamGroup]) -> None:
    """Every parameter is listed once, and all saved state belongs to one of them."""
    check_keys("the checkpoint", checkpoint, ("state", "param_groups"))
    check_keys("the checkpoint's state", checkpoint["state"], ())
    groups = checkpoint["param_groups"]
    if not isinstance(groups, Sequence):
        raise ArgumentError(f"the checkpoint's param_groups is of type {type(groups).__name__}; expected a list")
    for index, group in enumerate(groups):
        check_keys(f"the checkpoint's param_groups[{index}]", group, ("params",))
        if not isinstance(group["params"], Sequence):
            raise ArgumentError(f"the checkpoint's param_groups[{index}] has params that are not a list")
        if misplaced := group.get(MISPLACED):
            raise ArgumentError(f"the checkpoint's param_groups[{index}] lacks the parameters {misplaced!r:.200}")
    sizes, own_sizes = [len(group["params"]) for group in groups], [len(group["params"]) for group in own_groups]
    if sizes != own_sizes:
        raise ArgumentError(f"the checkpoint's parameter groups have sizes {sizes}; expected {own_sizes}")
    listed = {key for group in groups for key in group["params"]}
    if len(listed) != sum(sizes):
        raise ArgumentError("the checkpoint's groups list a parameter twice; expected each once")
    for key, saved in checkpoint["state"].items():
        if key in listed:
            check_keys(state_name(key), saved, ())
        elif isinstance(saved, Mapping) and any(name in saved for name in ("step", *MOMENTS)):
            raise ArgumentError(f"{state_name(key)} belongs to no parameter in the checkpoint's groups")


def check_rule(optimizer: torch.optim.Optimizer, own: ParamGroup, saved: ParamGroup) -> None:
    """Refuses a group of another update rule. Its state may have the right keys, but its rate would be far off."""
    kind = type(optimizer).__name__
    unknown = [name for name in _RULE_OPTIONS if name in saved and name not in own]
    unknown += [
        name for name in _RULE_SWITCHES if name not in optimizer.defaults and saved.get(name) and not own.get(name)
    ]
    if unknown:
        raise ArgumentError(f"the checkpoint is of another optimizer: it has {unknown[0]}, which {kind} does not take")
    if "betas" in saved and "eps" in own and not saved.keys() & {"eps", "amsgrad", "rows"}:
        raise ArgumentError(f"the checkpoint is of another optimizer: it has betas but no eps, unlike {kind}")
    if "decoupled_weight_decay" in saved and "eps" in own and "amsgrad" not in saved:  # it has all of Adam's state
        raise ArgumentError(f"the checkpoint is of another optimizer: it has the options of RAdam, not of {kind}")


def state_name(key: object) -> str:
    return f"the checkpoint's state[{key!r}]"


def step_count(name: str, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a copy of a saved count. Old checkpoints hold a Python number."""
    number = value
    if isinstance(value, Tensor) and value.numel() == 1 and value.layout == torch.strided:
        memory.check_copyable(name, value)
        number = value.item() if memory.parts(value) else 0
    if not is_number(number) or not 0 <= number < math.inf:
        raise ArgumentError(f"{name} is {value!r:.80}; expected one number, of 0 or more")
    if isinstance(value, Tensor):
        return value.to(device, dtype, copy=True)
    return torch.tensor(float(value), dtype=torch.float64, device="cpu").to(dtype).to(device)


def check_saved(
    name: str, value: Any, shape: Sequence[int], device: torch.device, dtypes: Sequence[torch.dtype] = ANY_FLOAT
) -> None:
    check_tensor(name, value)
    check_dtype(name, value.dtype, dtypes)
    check_shape(name, value.shape, shape)
    if value.is_meta and device.type != "meta":
        raise ArgumentError(f"{name} is a meta tensor; expected one with values")
    memory.check_copyable(name, value)


def state_like(name: str, value: Any, model: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `value` with the device and memory order of `model`, so that no step has to copy it."""
    check_saved(name, value, model.shape, model.device)
    is_alike = (value.device, value.dtype, value.stride()) == (model.device, dtype, model.stride())
    if is_alike and not memory.is_lazy(value):
        return value
    return torch.empty_like(model, dtype=dtype).copy_(value)
