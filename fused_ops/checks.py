"""Argument checks that the operator families share."""

import math
import numbers
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from fused_ops.errors import INVALID_PARAMETER, NULL_POINTER, ArgumentError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_dense_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        if value is None:
            raise ArgumentError(f"{name} is None; expected a tensor", NULL_POINTER)
        raise ArgumentError(f"{name} is of type {type(value).__name__}; expected a tensor")
    if not _is_dense_tensor(value):
        given = "nested" if value.is_nested else str(value.layout).removeprefix("torch.")
        raise ArgumentError(f"{name} is a {given} tensor; expected a dense one")


def check_list(name: str, value: object) -> None:
    if not isinstance(value, (list, tuple)):
        if value is None:
            raise ArgumentError(f"{name} is None; expected a list of tensors", NULL_POINTER)
        raise ArgumentError(f"{name} is of type {type(value).__name__}; expected a list of tensors")


def check_tensors(name: str, values: Sequence[object]) -> None:
    for index, value in enumerate(values):
        if not _is_dense_tensor(value):  # naming each takes longer than checking it
            check_tensor(f"{name}[{index}]", value)


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype], code: int = INVALID_PARAMETER) -> None:
    if dtype not in allowed:
        expected = " or ".join(dtype_name(choice) for choice in allowed)
        raise ArgumentError(f"{name} has dtype {dtype_name(dtype)}; expected {expected}", code)


def check_shape(name: str, shape: Sequence[int], *allowed: Sequence[int], code: int = INVALID_PARAMETER) -> None:
    if not any(list(shape) == list(choice) for choice in allowed):
        expected = " or ".join(str(list(choice)) for choice in allowed)
        raise ArgumentError(f"{name} has shape {list(shape)}; expected {expected}", code)


def check_device(name: str, device: torch.device, other_name: str, other: torch.device) -> None:
    if device != other:
        raise ArgumentError(f"{name} is on {device}; expected {other}, where {other_name} is")


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, (float, int, numbers.Real))  # the first two are quick, and torch.compile knows them


def check_number(name: str, value: object, below: float = math.inf, up_to: float = math.inf) -> None:
    """Refuses anything but a real number from zero on, and so refuses NaN."""
    if not is_number(value) or not (0 <= value < below and value <= up_to):
        interval = f"[0, {up_to}]" if up_to < below else f"[0, {below})"
        raise ArgumentError(f"{name} is {value!r}; expected a number in {interval}")
