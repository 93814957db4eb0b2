"""The settings of parameter groups: as Python values, as op arguments, and on the device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fused_ops.abi.steps import ROW_LENGTH, Column
from fused_ops.checks import check_number, check_shape, check_tensor, is_number
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.upload import refuse_capture, upload
from fused_ops.runtime import memory
from fused_ops.runtime.registration import constant

Scheduled = float | Tensor
_ROUNDING_ERROR = 1e-12


class Setting(NamedTuple):
    """Declares a number that a step reads, and its range."""

    name: str
    usual: float = 0.0  # what the command checks and times the rule with
    is_a_decay: bool = False  # the kernel then gets 1 - decay
    below: float = math.inf
    up_to: float = math.inf
    is_signed: bool = False
    is_a_switch: bool = False  # 1 or 0


# In the order of their columns, with the values that switch them off.
SHARED_SETTINGS = {
    Setting("lr"): 0.0,
    Setting("weight_decay"): 0.0,
    Setting("l2"): 0.0,
    Setting("sign", is_signed=True): 1.0,
    Setting("ema_decay", is_a_decay=True, up_to=1): 0.0,
    Setting("max_tensor_norm", is_signed=True): math.inf,
}
BETAS = (Setting("beta1", 0.9, is_a_decay=True, below=1), Setting("beta2", 0.99, is_a_decay=True, below=1))
_SWITCHED_OFF = {setting.name: value for setting, value in SHARED_SETTINGS.items()}


class Group(NamedTuple):
    values: dict[str, Scheduled]  # of the shared settings, and of the rule's own
    stochastic: bool = False
    seed: int = 0


def group_of(stochastic: bool = False, seed: int = 0, **values: Scheduled) -> Group:
    return Group({**_SWITCHED_OFF, **values}, stochastic, seed)


class FlatGroups(NamedTuple):
    """Holds the groups end to end, as the lists that an op's schema can carry. A tensor stands in for its float."""

    group_floats: Sequence[float]
    group_tensors: Sequence[Tensor | None]
    group_integers: Sequence[int]


class DeviceSettings(NamedTuple):
    """Holds the two arrays that `Column` describes."""

    floats: Tensor
    integers: Tensor


def _value_on_host(name: str, value: Scheduled) -> Scheduled:
    """Returns a CPU tensor's number. Anything else is returned as it is, since reading a device would wait for it."""
    if not isinstance(value, Tensor):
        return value
    check_tensor(name, value)
    if value.numel() != 1 or value.is_complex():
        raise ArgumentError(f"{name} is a {value.dtype} tensor of shape {list(value.shape)}; expected one real number")
    memory.check_copyable(name, value)
    return value.item() if value.is_cpu and memory.parts(value) else value


def zero_if_rounded_below(name: str, value: Scheduled, start: Scheduled = 0.0) -> Scheduled:
    """A schedule that runs from `start` down to zero can end a rounding error below it."""
    number = _value_on_host(name, value)
    if not isinstance(number, float) or not number < 0:
        return value
    start = _value_on_host(name, start)
    slack = max(_ROUNDING_ERROR, 1e-6 * start) if isinstance(start, float) else _ROUNDING_ERROR
    return 0.0 if number > -slack else value


def check_ranges(group: Group, settings: Sequence[Setting]) -> None:
    for setting in settings:
        value = _value_on_host(setting.name, group.values[setting.name])
        if not isinstance(value, Tensor) and not (setting.is_signed and is_number(value) and value == value):
            check_number("weight_decay" if setting.name == "l2" else setting.name, value, setting.below, setting.up_to)


def flatten(groups: Sequence[Group], settings: Sequence[Setting]) -> FlatGroups:
    scheduled = [group.values[setting.name] for group in groups for setting in settings]
    return FlatGroups(
        group_floats=[0.0 if isinstance(value, Tensor) else constant(value) for value in scheduled],
        group_tensors=[value if isinstance(value, Tensor) else None for value in scheduled],
        group_integers=[number for group in groups for number in (int(group.stochastic), group.seed)],
    )


def unflatten(flat: FlatGroups, settings: Sequence[Setting]) -> list[Group]:
    pairs = zip(flat.group_floats, flat.group_tensors, strict=True)
    scheduled = iter([number if tensor is None else tensor for number, tensor in pairs])
    return [
        Group({setting.name: next(scheduled) for setting in settings}, bool(stochastic), seed)
        for stochastic, seed in zip(flat.group_integers[::2], flat.group_integers[1::2], strict=True)
    ]


def tensor_settings(groups: Sequence[Group]) -> list[tuple[str, Tensor]]:
    return [(name, value) for group in groups for name, value in group.values.items() if isinstance(value, Tensor)]


def snapshot(group: Group) -> Group:
    """Returns the group with copies of its tensors, which a scheduler changes in place."""
    copies = {name: tensor.detach().clone() for name, tensor in tensor_settings([group])}
    return group._replace(values=group.values | copies)


def for_device(group: Group, device: torch.device) -> Group:
    """Returns the group with each tensor either a float32 scalar on the device, or read in full from the CPU."""
    moved: dict[str, Any] = {}
    for name, tensor in tensor_settings([group]):
        check_shape(name, [tensor.numel()], [1])
        tensor = memory.readable(name, tensor)
        if tensor.is_cpu and not (device.type == "cpu" and tensor.dtype == torch.float32):
            refuse_capture(name, device)
            moved[name] = tensor.item()
        else:
            moved[name] = tensor.detach().to(device, torch.float32).reshape(())
    return group._replace(values=group.values | moved) if moved else group


def is_on(value: Scheduled) -> bool:
    return isinstance(value, Tensor) or value != 0


def folded_seed(seed: int) -> int:
    """Returns all 64 bits in an int32."""
    return ((seed ^ (seed >> 32) * 0x9E3779B1) + 2**31) % 2**32 - 2**31


def on_device(groups: Sequence[Group], settings: Sequence[Setting], device: torch.device) -> DeviceSettings:
    """It takes groups that `for_device` gave. Keep those until the launch."""
    floats = np.zeros((len(groups), ROW_LENGTH), np.float32)
    integers = np.zeros(floats.shape, np.int64)
    columns = [*range(len(SHARED_SETTINGS)), *range(Column.OWN, ROW_LENGTH)]
    for row, group in enumerate(groups):
        for column, setting in zip(columns, settings, strict=False):
            value = group.values[setting.name]
            if isinstance(value, Tensor):
                integers[row, column] = value.data_ptr()
            else:
                floats[row, column] = 1 - value if setting.is_a_decay else value
        integers[row, Column.STOCHASTIC] = group.stochastic
        integers[row, Column.SEED] = folded_seed(group.seed)
    return DeviceSettings(
        upload(floats.tobytes(), torch.float32, device), upload(integers.tobytes(), torch.int64, device)
    )
