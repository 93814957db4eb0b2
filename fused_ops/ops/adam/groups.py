"""The settings of Adam's parameter groups: as Python values, as op arguments, and on the device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fused_ops.abi.adam import Setting
from fused_ops.checks import check_number, check_shape, check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.upload import refuse_capture, upload
from fused_ops.runtime import memory
from fused_ops.runtime.registration import constant

Scheduled = float | Tensor
_ROUNDING_ERROR = 1e-12


class Group(NamedTuple):
    lr: Scheduled
    beta1: Scheduled
    beta2: Scheduled
    eps: Scheduled
    weight_decay: Scheduled = 0.0
    ema_decay: Scheduled = 0.0
    decoupled: bool = True
    maximize: bool = False
    stochastic: bool = False
    seed: int = 0


_SCHEDULED = ("lr", "beta1", "beta2", "ema_decay", "eps", "weight_decay")
_INTEGERS = ("decoupled", "maximize", "stochastic", "seed")
# The kernel reads these from the user's own tensors.
_BY_ADDRESS = {"lr": Setting.LR, "beta1": Setting.RATE1, "beta2": Setting.RATE2, "ema_decay": Setting.EMA_RATE}


class FlatGroups(NamedTuple):
    """As the lists that an op's schema can carry, group after group. A tensor stands in for its float."""

    group_floats: Sequence[float]
    group_tensors: Sequence[Tensor | None]
    group_integers: Sequence[int]


class DeviceSettings(NamedTuple):
    """The two arrays that `Setting` describes."""

    floats: Tensor
    integers: Tensor


def _value_on_host(name: str, value: Scheduled) -> Scheduled:
    """A CPU tensor's number. Anything else is returned as it is, since reading a device would wait for it."""
    if not isinstance(value, Tensor):
        return value
    check_tensor(name, value)
    if value.numel() != 1 or value.is_complex():
        raise ArgumentError(f"{name} is a {value.dtype} tensor of shape {list(value.shape)}; expected one real number")
    memory.check_copyable(name, value)
    return value.item() if value.is_cpu and memory.parts(value) else value


def check_scheduled(name: str, value: Scheduled, below: float = math.inf, up_to: float = math.inf) -> None:
    value = _value_on_host(name, value)
    if not isinstance(value, Tensor):
        check_number(name, value, below, up_to)


def zero_if_rounded_below(name: str, value: Scheduled, start: Scheduled = 0.0) -> Scheduled:
    """A schedule that runs from `start` down to zero can end a rounding error below it."""
    number = _value_on_host(name, value)
    if not isinstance(number, float) or not number < 0:
        return value
    start = _value_on_host(name, start)
    slack = max(_ROUNDING_ERROR, 1e-6 * start) if isinstance(start, float) else _ROUNDING_ERROR
    return 0.0 if number > -slack else value


def check_ranges(group: Group) -> None:
    check_scheduled("lr", group.lr)
    check_scheduled("beta1", group.beta1, below=1)
    check_scheduled("beta2", group.beta2, below=1)
    check_scheduled("ema_decay", group.ema_decay, up_to=1)
    check_scheduled("eps", group.eps)
    check_scheduled("weight_decay", group.weight_decay)


def flatten(groups: Sequence[Group]) -> FlatGroups:
    scheduled = [getattr(group, name) for group in groups for name in _SCHEDULED]
    return FlatGroups(
        group_floats=[0.0 if isinstance(value, Tensor) else constant(value) for value in scheduled],
        group_tensors=[value if isinstance(value, Tensor) else None for value in scheduled],
        group_integers=[int(getattr(group, name)) for group in groups for name in _INTEGERS],
    )


def unflatten(flat: FlatGroups) -> list[Group]:
    pairs = zip(flat.group_floats, flat.group_tensors, strict=True)
    scheduled = iter([number if tensor is None else tensor for number, tensor in pairs])
    integers = iter(flat.group_integers)
    groups = []
    for _ in range(len(flat.group_floats) // len(_SCHEDULED)):
        fields: dict[str, Any] = {name: next(scheduled) for name in _SCHEDULED}
        fields |= {name: next(integers) for name in _INTEGERS}
        groups.append(Group(**fields))
    return groups


def tensor_settings(groups: Sequence[Group]) -> list[tuple[str, Tensor]]:
    named = [(name, getattr(group, name)) for group in groups for name in _SCHEDULED]
    return [(name, value) for name, value in named if isinstance(value, Tensor)]


def snapshot(group: Group) -> Group:
    """With copies of its tensors, which a scheduler changes in place."""
    copies: dict[str, Any] = {name: tensor.detach().clone() for name, tensor in tensor_settings([group])}
    return group._replace(**copies)


def for_device(group: Group, device: torch.device) -> Group:
    """With each tensor either a float32 scalar on the device, or read, in full precision, from the CPU."""
    moved: dict[str, Any] = {}
    for name, tensor in tensor_settings([group]):
        check_shape(name, [tensor.numel()], [1])
        tensor = memory.readable(name, tensor)
        by_address = device.type == "cpu" and tensor.dtype == torch.float32 and name in _BY_ADDRESS
        if tensor.is_cpu and not by_address:
            refuse_capture(name, device)
            moved[name] = tensor.item()
        else:
            moved[name] = tensor.detach().to(device, torch.float32).reshape(())
    return group._replace(**moved)


def has_l2(group: Group) -> bool:
    return not group.decoupled and (isinstance(group.weight_decay, Tensor) or group.weight_decay != 0)


def folded_seed(seed: int) -> int:
    """All 64 bits, in an int32."""
    return ((seed ^ (seed >> 32) * 0x9E3779B1) + 2**31) % 2**32 - 2**31


def on_device(groups: Sequence[Group], device: torch.device) -> DeviceSettings:
    """For groups that `for_device` gave. Keep those until the launch."""
    floats = np.zeros((len(groups), len(Setting)), np.float32)
    integers = np.zeros(floats.shape, np.int64)
    from_device = {}
    for row, group in enumerate(groups):
        for name, column in _BY_ADDRESS.items():
            value = getattr(group, name)
            if isinstance(value, Tensor):
                integers[row, column] = value.data_ptr()
            else:
                floats[row, column] = value if column == Setting.LR else 1 - value
        decay = Setting.DECAY if group.decoupled else Setting.L2
        for column, value in ((Setting.EPS, group.eps), (decay, group.weight_decay)):
            if isinstance(value, Tensor):
                from_device[row * len(Setting) + column] = value
            else:
                floats[row, column] = value
        floats[row, Setting.SIGN] = -1 if group.maximize else 1
        integers[row, Setting.STOCHASTIC] = group.stochastic
        integers[row, Setting.SEED] = folded_seed(group.seed)
    uploaded = upload(floats.tobytes(), torch.float32, device)
    if from_device:
        uploaded = uploaded.clone()  # an upload is shared
        for position, value in from_device.items():
            uploaded[position] = value
    return DeviceSettings(floats=uploaded, integers=upload(integers.tobytes(), torch.int64, device))
