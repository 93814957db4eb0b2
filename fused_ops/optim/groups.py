"""A parameter group: its options as users write them, the checked settings of a step, and those on the device."""

import array
import enum
import marshal
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fused_ops.checks import check_number, check_shape, check_tensor, is_number
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.upload import refuse_capture, upload
from fused_ops.runtime import memory

ParamGroup = dict[str, Any]
Scheduled = float | Tensor  # a setting, which a scheduler may keep in a tensor
ROUNDINGS = ("auto", "nearest", "stochastic", "kahan")
_ROUNDING_ERROR = 1e-12


class Column(enum.IntEnum):
    """Names the columns of the kernels' two arrays, one float32 and one int64, which have a row for each group.

    A setting is in the floats, unless its integer is not zero: that is the address of a float32 tensor to read instead.
    For a decay, the floats hold 1 - decay, formed in double precision.
    """

    LR = 0
    WEIGHT_DECAY = 1  # decoupled
    L2 = 2  # weight decay that is added to the gradient
    SIGN = 3  # -1 to maximize
    EMA_DECAY = 4
    MAX_TENSOR_NORM = 5
    # These two are integers.
    STOCHASTIC = 6
    SEED = 7
    OWN = 8  # the first of the rule's own settings, which follow in the order that it declares


ROW_LENGTH = Column.OWN + 8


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
_SETTING_COLUMNS = (*range(len(SHARED_SETTINGS)), *range(Column.OWN, ROW_LENGTH))


class Group(NamedTuple):
    """Holds the settings with which one parameter group is stepped."""

    values: dict[str, Scheduled]  # of the shared settings, and of the rule's own
    stochastic: bool = False
    seed: int = 0


def group_of(stochastic: bool = False, seed: int = 0, **values: Scheduled) -> Group:
    """Returns a group in which every shared setting that is not given is switched off."""
    return Group({**_SWITCHED_OFF, **values}, stochastic, seed)


# Reading and checking the options


def _is_pair(value: object) -> bool:
    if isinstance(value, (np.ndarray, Tensor)):
        return value.shape == (2,)
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes)) and len(value) == 2


def split_pair(group: ParamGroup, name: str) -> tuple[Scheduled, Scheduled]:
    pair = group[name]
    if not _is_pair(pair):
        raise ArgumentError(f"{name} is {pair!r}; expected two numbers")
    return pair[0], pair[1]


def betas_of(group: ParamGroup) -> dict[str, Scheduled]:
    beta1, beta2 = split_pair(group, "betas")
    return {"beta1": beta1, "beta2": beta2}


def _plain_value(value: Any) -> Any:
    is_numpy_scalar = isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0
    return value.item() if is_numpy_scalar else value


def with_plain_values(group: ParamGroup) -> ParamGroup:
    """Puts Python's own types in place of numpy's and a config library's, which `weights_only=True` refuses to load."""
    converted = {name: _plain_value(value) for name, value in group.items()}
    for name in ("betas", "eps"):
        if _is_pair(group.get(name)):
            container = list if type(group[name]) is list else tuple
            converted[name] = container(map(_plain_value, split_pair(group, name)))
    if "state_dtype" in group:
        converted["state_dtype"] = dtype_named(group["state_dtype"])
    return converted


def dtype_named(value: Any) -> Any:
    """Returns the dtype for a name such as "int8" or "torch.int8", and anything else as it is."""
    found = getattr(torch, value.removeprefix("torch."), None) if isinstance(value, str) else None
    return found if isinstance(found, torch.dtype) else value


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
    """Returns zero for a value that is a rounding error below it, as a schedule down from `start` can end."""
    number = _value_on_host(name, value)
    if not isinstance(number, float) or not number < 0:
        return value
    start = _value_on_host(name, start)
    slack = max(_ROUNDING_ERROR, 1e-6 * start) if isinstance(start, float) else _ROUNDING_ERROR
    return 0.0 if number > -slack else value


def check_ranges(group: Group, settings: Sequence[Setting]) -> None:
    """Refuses a setting that is out of its range. A tensor on a device is not read."""
    for setting in settings:
        value = group.values[setting.name]
        if isinstance(value, Tensor):
            value = _value_on_host(setting.name, value)
        if not isinstance(value, Tensor) and not (setting.is_signed and is_number(value) and value == value):
            check_number("weight_decay" if setting.name == "l2" else setting.name, value, setting.below, setting.up_to)


def learning_rate_of(group: ParamGroup) -> Scheduled:
    return zero_if_rounded_below("lr", group["lr"], group.get("initial_lr", 0.0))


def _checked_seed(seed: Any) -> int:
    """Returns the seed as a signed 64-bit integer."""
    if not isinstance(seed, (int, np.integer)) or not -(2**63) <= int(seed) < 2**64:
        raise ArgumentError(f"seed is {seed!r}; expected a 64-bit integer")
    return (int(seed) + 2**63) % 2**64 - 2**63


def _limit(group: ParamGroup, name: str) -> float:
    """Returns a checked limit on a norm. Infinity measures the norm, and never clips."""
    limit = group.get(name)
    if limit is not None and limit != math.inf:
        check_number(name, limit)
    return limit or math.inf


def checked_settings(
    group: ParamGroup, declared: Sequence[Setting], own: dict[str, Scheduled], state_dtypes: Sequence[torch.dtype]
) -> Group:
    """Checks the group's options, and returns its settings. `own` are those that the rule's optimizer has read."""
    if group["rounding"] not in ROUNDINGS:
        raise ArgumentError(f"rounding is {group['rounding']!r}; expected one of {', '.join(ROUNDINGS)}")
    if isinstance(group["state_dtype"], str):
        group["state_dtype"] = dtype_named(group["state_dtype"])
    if group["state_dtype"] is not None and group["state_dtype"] not in state_dtypes:
        expected = " or ".join(map(str, state_dtypes))
        raise ArgumentError(f"state_dtype is {group['state_dtype']!r}; expected None, {expected} (float16 underflows)")
    _limit(group, "max_grad_norm")
    shared = {
        "lr": own["lr"] if "lr" in own else learning_rate_of(group),
        "weight_decay": zero_if_rounded_below("weight_decay", group["weight_decay"]),
        "ema_decay": 0.0 if group["ema_decay"] is None else group["ema_decay"],
        "max_tensor_norm": _limit(group, "max_tensor_norm"),
    }
    settings = group_of(group["rounding"] != "nearest", _checked_seed(group["seed"]), **{**shared, **own})
    check_ranges(settings, declared)
    return settings


def fingerprint(group: ParamGroup) -> bytes | None:
    """Returns bytes that only the same options give, to their types and last bits, or None if they hold a tensor.

    A tuple would not do, since it takes 1 for True and 0.0 for -0.0, and does not see into a list or a tensor.
    """
    options = {**group, "params": None, "param_names": None, "state_dtype": repr(group.get("state_dtype"))}
    try:
        return marshal.dumps(options, 2)  # later versions also encode which objects are shared
    except ValueError:
        return None


# Taking the settings to the device


def tensor_settings(groups: Sequence[Group]) -> list[tuple[str, Tensor]]:
    return [(name, value) for group in groups for name, value in group.values.items() if isinstance(value, Tensor)]


def with_copied_tensors(group: Group) -> Group:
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


def upload_settings(
    groups: Sequence[Group], settings: Sequence[Setting], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns the floats and the integers that `Column` describes.

    The groups must be from `for_device`. The integers point at their tensors, so keep the groups until the launch.
    """
    floats = array.array("f", bytes(4 * ROW_LENGTH * len(groups)))
    integers = array.array("q", bytes(8 * ROW_LENGTH * len(groups)))
    for number, group in enumerate(groups):
        row = number * ROW_LENGTH
        for column, setting in zip(_SETTING_COLUMNS, settings, strict=False):
            value = group.values[setting.name]
            if isinstance(value, Tensor):
                integers[row + column] = value.data_ptr()
            else:
                floats[row + column] = 1 - value if setting.is_a_decay else value
        integers[row + Column.STOCHASTIC] = group.stochastic
        integers[row + Column.SEED] = folded_seed(group.seed)
    return upload(floats.tobytes(), torch.float32, device), upload(integers.tobytes(), torch.int64, device)
