"""The values in a parameter group, as users and schedulers write them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_ops.checks import check_number
from fused_ops.errors import ArgumentError
from fused_ops.ops.steps.groups import Group, Scheduled, check_ranges, group_of, zero_if_rounded_below
from fused_ops.ops.steps.rule import Rule

ParamGroup = dict[str, Any]
ROUNDINGS = ("auto", "nearest", "stochastic", "kahan")


def _is_pair(value: object) -> bool:
    if isinstance(value, (np.ndarray, Tensor)):
        return value.shape == (2,)
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes)) and len(value) == 2


def split_pair(group: ParamGroup, name: str) -> tuple[Scheduled, Scheduled]:
    pair = group[name]
    if not _is_pair(pair):
        raise ArgumentError(f"{name} is {pair!r}; expected two numbers")
    return pair[0], pair[1]


def betas(group: ParamGroup) -> dict[str, Scheduled]:
    beta1, beta2 = split_pair(group, "betas")
    return {"beta1": beta1, "beta2": beta2}


def _plain_value(value: Any) -> Any:
    is_numpy_scalar = isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0
    return value.item() if is_numpy_scalar else value


def plain(group: ParamGroup) -> ParamGroup:
    """Puts Python's own types in place of numpy's and a config library's, which `weights_only=True` refuses to load."""
    converted = {name: _plain_value(value) for name, value in group.items()}
    for name in ("betas", "eps"):
        if _is_pair(group.get(name)):
            container = list if type(group[name]) is list else tuple
            converted[name] = container(map(_plain_value, split_pair(group, name)))
    if "state_dtype" in group:
        converted["state_dtype"] = dtype_named(group["state_dtype"])
    return converted


def learning_rate(group: ParamGroup) -> Scheduled:
    return zero_if_rounded_below("lr", group["lr"], group.get("initial_lr", 0.0))


def checked_seed(seed: Any) -> int:
    """Returns the seed as a signed 64-bit integer."""
    if not isinstance(seed, (int, np.integer)) or not -(2**63) <= int(seed) < 2**64:
        raise ArgumentError(f"seed is {seed!r}; expected a 64-bit integer")
    return (int(seed) + 2**63) % 2**64 - 2**63


def dtype_named(value: Any) -> Any:
    """Returns the dtype for a name such as "int8" or "torch.int8", and anything else as it is."""
    found = getattr(torch, value.removeprefix("torch."), None) if isinstance(value, str) else None
    return found if isinstance(found, torch.dtype) else value


def _limit(group: ParamGroup, name: str) -> float:
    """Infinity measures the norm and never clips."""
    limit = group.get(name)
    if limit is not None and limit != math.inf:
        check_number(name, limit)
    return limit or math.inf


def checked_settings(
    group: ParamGroup, rule: Rule, own: dict[str, Scheduled], state_dtypes: Sequence[torch.dtype]
) -> Group:
    """`own` are the settings that the rule's optimizer has read from the group."""
    if group["rounding"] not in ROUNDINGS:
        raise ArgumentError(f"rounding is {group['rounding']!r}; expected one of {', '.join(ROUNDINGS)}")
    if isinstance(group["state_dtype"], str):
        group["state_dtype"] = dtype_named(group["state_dtype"])
    if group["state_dtype"] is not None and group["state_dtype"] not in state_dtypes:
        expected = " or ".join(map(str, state_dtypes))
        raise ArgumentError(f"state_dtype is {group['state_dtype']!r}; expected None, {expected} (float16 underflows)")
    _limit(group, "max_grad_norm")
    shared = {
        "lr": own["lr"] if "lr" in own else learning_rate(group),
        "weight_decay": zero_if_rounded_below("weight_decay", group["weight_decay"]),
        "ema_decay": 0.0 if group["ema_decay"] is None else group["ema_decay"],
        "max_tensor_norm": _limit(group, "max_tensor_norm"),
    }
    settings = group_of(group["rounding"] != "nearest", checked_seed(group["seed"]), **{**shared, **own})
    check_ranges(settings, rule.settings)
    return settings
