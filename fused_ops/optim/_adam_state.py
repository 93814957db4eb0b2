"""The options of an Adam parameter group, and the state that they call for."""

from typing import Any

import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops.checks import check_number
from fused_ops.ops.lists.adam_groups import Group, check_ranges
from fused_ops.optim._base import ParamGroup, check_parameter, split_betas, state_like

ROUNDINGS = ("auto", "nearest", "stochastic", "kahan")
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def checked_settings(group: ParamGroup) -> Group:
    """Called on every step too, since schedulers and users write to the groups."""
    if group["differentiable"]:
        raise ArgumentError("differentiable=True is not supported: autograd cannot see into the fused step")
    if group["rounding"] not in ROUNDINGS:
        raise ArgumentError(f"rounding is {group['rounding']!r}; expected one of {', '.join(ROUNDINGS)}")
    if group["state_dtype"] not in (None, torch.float32, torch.bfloat16):
        raise ArgumentError(
            f"state_dtype is {group['state_dtype']!r}; expected None, torch.float32 or torch.bfloat16 "
            "(float16 moments underflow)"
        )
    if not isinstance(group["seed"], int) or not -(2**63) <= group["seed"] < 2**64:
        raise ArgumentError(f"seed is {group['seed']!r}; expected a 64-bit integer")
    if group["max_grad_norm"] not in (None, float("inf")):  # infinity measures the norm and never clips
        check_number("max_grad_norm", group["max_grad_norm"])
    lr = group["lr"]
    settings = Group(
        0.0 if isinstance(lr, float) and -1e-12 < lr < 0 else lr,  # a schedule that ends at zero can round below it
        *split_betas(group),
        0.0 if group["ema_decay"] is None else group["ema_decay"],
        group["eps"],
        group["weight_decay"],
        decoupled=bool(group["decoupled_weight_decay"]),
        maximize=bool(group["maximize"]),
        stochastic=group["rounding"] != "nearest",
        seed=(group["seed"] + 2**63) % 2**64 - 2**63,
    )
    check_ranges(settings)
    return settings


def moment_dtype(param: Tensor, group: ParamGroup) -> torch.dtype:
    return group["state_dtype"] or (torch.float32 if param.dtype == torch.float16 else param.dtype)


def is_compensated(param: Tensor, group: ParamGroup) -> bool:
    return group["rounding"] == "kahan" and param.dtype != torch.float32


def mark_ema_start(group: ParamGroup, is_first_step: bool) -> None:
    """Distributed checkpointing makes state with a first step at lr 0, before it loads the weights.

    The averages then copy the wrong weights, so `loaded_state` drops them unless the checkpoint has replaced this mark.
    """
    lr = group["lr"]
    started = not (is_first_step and (not isinstance(lr, Tensor) or lr.is_cpu) and lr == 0)
    if group["ema_started"] != started:
        group["ema_started"] = started


def fill_state(param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
    """Create whatever the state lacks."""
    check_parameter("a parameter", param)
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
    for name in _MOMENTS if group["amsgrad"] else _MOMENTS[:2]:
        if name not in state:
            state[name] = torch.zeros_like(param, dtype=moment_dtype(param, group))
    if group["ema_decay"] is not None and "ema" not in state:
        state["ema"] = torch.empty_like(param, dtype=torch.float32).copy_(param.detach())
    if is_compensated(param, group) and "compensation" not in state:
        # bfloat16 even beside float16, where what is lost would underflow.
        state["compensation"] = torch.zeros_like(param, dtype=torch.bfloat16)


def loaded_state(param: Tensor, group: ParamGroup, saved: dict[str, Any]) -> dict[str, Any]:
    dtypes = dict.fromkeys(_MOMENTS, moment_dtype(param, group)) | {
        "ema": torch.float32,
        "compensation": torch.bfloat16,
    }
    state = dict(saved)
    for name, value in saved.items():
        if name == "step":  # old checkpoints hold a Python number
            state[name] = torch.as_tensor(value).to(param.device, torch.float32, copy=True)
        elif name in dtypes:
            # Moments saved in float32 stay so unless the group says otherwise.
            wide = name in _MOMENTS and value.dtype == torch.float32 and group["state_dtype"] is None
            state[name] = state_like(f"the saved {name}", value, param, torch.float32 if wide else dtypes[name])
    if not group["ema_started"]:
        state.pop("ema", None)
    return state
