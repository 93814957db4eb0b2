"""The settings of Adam's parameter groups: as Python values, as op arguments, and as device tables."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops.checks import check_number, check_shape, check_storage, check_tensor
from fused_ops.runtime.table_format import Setting
from fused_ops.runtime.upload import refuse_capture, upload

Scheduled = float | Tensor
_SCHEDULED, _FLOATS, _INTEGERS = 4, 6, 4  # the first fields may be tensors, the first six are floats, then integers


class Group(NamedTuple):
    lr: Scheduled
    beta1: Scheduled
    beta2: Scheduled
    ema_decay: Scheduled
    eps: float
    weight_decay: float
    decoupled: bool = True
    maximize: bool = False
    stochastic: bool = False
    seed: int = 0


def check_scheduled(name: str, value: Any, below: float = math.inf, up_to: float = math.inf) -> None:
    """A tensor's value is checked only if it is on the CPU."""
    if isinstance(value, Tensor):
        check_tensor(name, value)
        if value.numel() != 1 or value.is_complex():
            raise ArgumentError(
                f"{name} is a {value.dtype} tensor of shape {list(value.shape)}; expected one real number"
            )
        if not value.is_cpu or torch.compiler.is_compiling() or type(value) is not Tensor:
            return
        value = value.item()
    check_number(name, value, below, up_to)


def check_ranges(group: Group) -> None:
    check_scheduled("lr", group.lr)
    check_scheduled("beta1", group.beta1, below=1)
    check_scheduled("beta2", group.beta2, below=1)
    check_scheduled("ema_decay", group.ema_decay, up_to=1)
    check_number("eps", group.eps)
    check_number("weight_decay", group.weight_decay)


def flatten(groups: Sequence[Group]) -> tuple[list[float], list[Tensor | None], list[int]]:
    """As the lists that an op's schema can carry."""
    floats = [0.0 if isinstance(value, Tensor) else float(value) for group in groups for value in group[:_FLOATS]]
    tensors = [value if isinstance(value, Tensor) else None for group in groups for value in group[:_SCHEDULED]]
    return floats, tensors, [int(value) for group in groups for value in group[_FLOATS:]]


def unflatten(floats: Sequence[float], tensors: Sequence[Tensor | None], integers: Sequence[int]) -> list[Group]:
    groups = []
    for index in range(len(floats) // _FLOATS):
        values: list[Any] = [*floats[index * _FLOATS :][:_FLOATS], *integers[index * _INTEGERS :][:_INTEGERS]]
        for field, tensor in enumerate(tensors[index * _SCHEDULED :][:_SCHEDULED]):
            values[field] = values[field] if tensor is None else tensor
        groups.append(Group(*values))
    return groups


def tensor_settings(groups: Sequence[Group]) -> list[tuple[str, Tensor]]:
    named = [pair for group in groups for pair in zip(Group._fields[:_SCHEDULED], group, strict=False)]
    return [(name, value) for name, value in named if isinstance(value, Tensor)]


def for_device(group: Group, device: torch.device) -> Group:
    """With each tensor either a float32 scalar on the device, or read, in full precision, from the CPU."""
    moved: dict[str, Any] = {}
    for name, tensor in tensor_settings([group]):
        check_shape(name, [tensor.numel()], [1])
        check_storage(name, tensor)
        if tensor.is_cpu and (device.type != "cpu" or tensor.dtype != torch.float32):
            refuse_capture(name, device)
            moved[name] = tensor.item()
        else:
            moved[name] = tensor.detach().to(device, torch.float32).reshape(())
    return group._replace(**moved)


def folded_seed(seed: int) -> int:
    """All 64 bits, in an int32."""
    return ((seed ^ (seed >> 32) * 0x9E3779B1) + 2**31) % 2**32 - 2**31


def device_tables(groups: Sequence[Group], device: torch.device) -> tuple[Tensor, Tensor]:
    """The float32 and int64 tables of `Setting`, for groups that `for_device` gave. Keep those until the launch."""
    floats = np.zeros((len(groups), len(Setting)), np.float32)
    integers = np.zeros(floats.shape, np.int64)
    for row, group in enumerate(groups):
        for column, value in enumerate(group[:_SCHEDULED]):
            if isinstance(value, Tensor):
                integers[row, column] = value.data_ptr()
            else:
                floats[row, column] = value if column == Setting.LR else 1 - value
        floats[row, Setting.EPS] = group.eps
        floats[row, Setting.DECAY if group.decoupled else Setting.L2] = group.weight_decay
        floats[row, Setting.SIGN] = -1 if group.maximize else 1
        integers[row, Setting.STOCHASTIC] = group.stochastic
        integers[row, Setting.SEED] = folded_seed(group.seed)
    return upload(floats.tobytes(), torch.float32, device), upload(integers.tobytes(), torch.int64, device)
