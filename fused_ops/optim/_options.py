"""The values in a parameter group, as users and schedulers write them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops.adam.groups import Scheduled, zero_if_rounded_below

ParamGroup = dict[str, Any]


def _is_pair(value: object) -> bool:
    if isinstance(value, (np.ndarray, Tensor)):
        return value.shape == (2,)
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes)) and len(value) == 2


def split_betas(group: ParamGroup) -> tuple[Scheduled, Scheduled]:
    betas = group["betas"]
    if not _is_pair(betas):
        raise ArgumentError(f"betas is {betas!r}; expected two numbers")
    return betas[0], betas[1]


def _plain_value(value: Any) -> Any:
    is_numpy_scalar = isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0
    return value.item() if is_numpy_scalar else value


def plain(group: ParamGroup) -> ParamGroup:
    """With Python's own types for numpy's and a config library's, which `weights_only=True` refuses to load."""
    converted = {name: _plain_value(value) for name, value in group.items()}
    if _is_pair(group.get("betas")):
        container = list if type(group["betas"]) is list else tuple
        converted["betas"] = container(map(_plain_value, split_betas(group)))
    return converted


def learning_rate(group: ParamGroup) -> Scheduled:
    return zero_if_rounded_below("lr", group["lr"], group.get("initial_lr", 0.0))


def checked_seed(seed: Any) -> int:
    """As a signed 64-bit integer."""
    if not isinstance(seed, (int, np.integer)) or not -(2**63) <= int(seed) < 2**64:
        raise ArgumentError(f"seed is {seed!r}; expected a 64-bit integer")
    return (int(seed) + 2**63) % 2**64 - 2**63
