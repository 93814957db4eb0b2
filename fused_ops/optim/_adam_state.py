"""The options of an Adam parameter group, and the state that they call for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.checks import check_number
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.ops.adam.groups import Group, check_ranges, zero_if_rounded_below
from fused_ops.optim import _blank_state, _checkpoints, _coded_state, _options
from fused_ops.optim._base import check_parameter
from fused_ops.optim._options import ParamGroup
from fused_ops.runtime import memory

ROUNDINGS = ("auto", "nearest", "stochastic", "kahan")
# A checkpoint has the name, because torch's distributed state dicts cannot gather or offload a dtype.
STATE_DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.int8: "int8"}
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_REQUIRED = ("step", *_checkpoints.MOMENTS)


def checked_settings(group: ParamGroup) -> Group:
    """Called on every step too, since schedulers and users write to the groups."""
    if group["differentiable"]:
        raise ArgumentError("differentiable=True is not supported: autograd cannot see into the fused step")
    if group["rounding"] not in ROUNDINGS:
        raise ArgumentError(f"rounding is {group['rounding']!r}; expected one of {', '.join(ROUNDINGS)}")
    if group["state_dtype"] not in (None, torch.float32, torch.bfloat16, torch.int8):
        raise ArgumentError(
            f"state_dtype is {group['state_dtype']!r}; expected None, torch.float32, torch.bfloat16 or torch.int8 "
            "(float16 moments underflow)"
        )
    if group["amsgrad"] and group["state_dtype"] == torch.int8:
        raise ArgumentError("amsgrad is not supported with 8-bit moments: a maximum would keep every upward rounding")
    if group["max_grad_norm"] not in (None, float("inf")):  # infinity measures the norm and never clips
        check_number("max_grad_norm", group["max_grad_norm"])
    beta1, beta2 = _options.split_betas(group)
    settings = Group(
        lr=_options.learning_rate(group),
        beta1=beta1,
        beta2=beta2,
        ema_decay=0.0 if group["ema_decay"] is None else group["ema_decay"],
        eps=group["eps"],
        weight_decay=zero_if_rounded_below("weight_decay", group["weight_decay"]),
        decoupled=bool(group["decoupled_weight_decay"]),
        maximize=bool(group["maximize"]),
        stochastic=group["rounding"] != "nearest",
        seed=_options.checked_seed(group["seed"]),
    )
    check_ranges(settings)
    return settings


def moment_dtype(param: Tensor, group: ParamGroup) -> torch.dtype:
    """Of moments that are floats."""
    if group["state_dtype"] == torch.int8:
        return torch.float32
    return group["state_dtype"] or (torch.float32 if param.dtype == torch.float16 else param.dtype)


def refuse_fsdp1_codes(params: Sequence[Tensor], group: ParamGroup) -> None:
    if group["state_dtype"] == torch.int8:
        shards.refuse_fsdp1(params, "8-bit moments", "Its checkpoints take only state with a value for each element")


def _gets_codes(param: Tensor, group: ParamGroup) -> bool:
    refuse_fsdp1_codes([param], group)
    return group["state_dtype"] == torch.int8 and _coded_state.suits(param)


def is_compensated(param: Tensor, group: ParamGroup) -> bool:
    return group["rounding"] == "kahan" and param.dtype != torch.float32


def fill_state(param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
    """Create whatever the state lacks."""
    check_parameter("a parameter", param)
    memory.check_copyable("a parameter", param, written=True)
    if _gets_codes(param, group) and not _coded_state.is_coded(state) and not state.keys() & set(_MOMENTS):
        state.update(_coded_state.zeros(param))
    if _coded_state.has_assigned_floats(state):
        _coded_state.take_assigned_floats(state, param, group["eps"])
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.float32, device=shards.local(param).device)
    floats = [] if _coded_state.is_coded(state) else list(_checkpoints.MOMENTS)
    if group["amsgrad"]:
        floats.append("max_exp_avg_sq")
    for name in floats:
        if name not in state:
            state[name] = torch.zeros_like(param, dtype=moment_dtype(param, group))
    if group["ema_decay"] is not None and "ema" not in state:
        state["ema"] = torch.empty_like(param, dtype=torch.float32).copy_(param.detach())
    if is_compensated(param, group) and "compensation" not in state:
        # bfloat16 even beside float16, where what is lost would underflow.
        state["compensation"] = torch.zeros_like(param, dtype=torch.bfloat16)


def loaded_options(own: ParamGroup, saved: ParamGroup) -> ParamGroup:
    """Saved options replace the constructor's, unless they were off. An 8-bit optimizer stays one, to fit in memory."""
    were_off = {name for name, value in saved.items() if value is None}
    if saved.get("max_grad_norm") == 0:
        were_off.add("max_grad_norm")
    options = own | saved | {name: own[name] for name in were_off if own.get(name) is not None}
    if own["state_dtype"] == torch.int8:
        options["state_dtype"] = torch.int8
    elif options["state_dtype"] in STATE_DTYPE_NAMES.values():  # release 0.1 saved the dtype itself
        options["state_dtype"] = getattr(torch, options["state_dtype"])
    return options


def refuse_foreign_state(checkpoint: dict[str, Any]) -> None:
    """Only in a checkpoint of ours can state without a count or moments be the user's own notes."""
    for group in checkpoint["param_groups"]:
        for key in () if "rounding" in group else group["params"]:
            if checkpoint["state"].get(key):
                _checkpoints.check_keys(_checkpoints.state_name(key), checkpoint["state"][key], _REQUIRED)


def loaded_state(name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
    """State that only an option needs may be missing, since the option may be new. The next step makes it."""
    extras = {"ema": torch.float32, "compensation": torch.bfloat16}
    if not group.get("ema_started", True):  # how release 0.2 marked a blank average
        saved.pop("ema", None)
    coded: dict[str, Any] = {}
    if saved.keys() & set(_coded_state.KEYS):
        _checkpoints.check_keys(name, saved, ("step", *_coded_state.KEYS))
        if saved.keys() & set(_MOMENTS):
            raise ArgumentError(f"{name} has both 8-bit and float moments; expected one kind")
        coded = _coded_state.loaded(name, saved, param)
    elif saved.keys() & set(_REQUIRED):
        # Zero moments under a late step count would give updates of many times the learning rate.
        _checkpoints.check_keys(name, saved, _REQUIRED)
    state = saved | coded
    for key, value in saved.items():
        label = f"in {name}, the saved {key}"
        if key == "step":
            state[key] = _checkpoints.step_count(label, value, torch.float32, param.device)
        elif key in extras:
            state[key] = _checkpoints.state_like(label, value, param, extras[key])
        elif key in _MOMENTS and _gets_codes(param, group):
            _checkpoints.check_saved(label, value, param.shape, param.device)
        elif key in _MOMENTS:
            # Moments saved in float32 stay so unless the group says otherwise.
            wide = getattr(value, "dtype", None) == torch.float32 and group["state_dtype"] is None
            dtype = torch.float32 if wide else moment_dtype(param, group)
            state[key] = _checkpoints.state_like(label, value, param, dtype)
    _blank_state.refuse_blank_moments(name, state)
    if "exp_avg" in state and _gets_codes(param, group):
        coded = _coded_state.from_floats(name, state, param, group["eps"])
        return {key: value for key, value in state.items() if key not in _MOMENTS} | coded
    return state
