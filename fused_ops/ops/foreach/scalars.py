"""The `scalars` or `weights` of a list operator: one for all entries, or one for each."""

import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fused_ops.checks import FLOATS, check_tensor, dtype_name, is_number
from fused_ops.errors import NULL_POINTER, ArgumentError
from fused_ops.multi_tensor.engine import Batch
from fused_ops.multi_tensor.upload import upload

Scalars = float | Sequence[float] | Tensor
Checked = list[float] | Tensor  # numbers stay numbers, since each step through a tensor costs host time
_FORMS = "a number, a sequence of numbers or a tensor"


def _wrong_count(name: str, given: int, entries: int) -> ArgumentError:
    return ArgumentError(f"{name} has {given} elements; expected {entries}, one for each tensor, or a single number")


def number_as_tensor(number: float) -> Tensor:
    """It is made as a product, so that torch.compile need not compile again for each value."""
    return torch.ones(1, dtype=torch.float64, device="cpu") * float(number)


def checked(name: str, scalars: object, entries: int) -> Checked:
    if isinstance(scalars, Tensor):
        check_tensor(name, scalars)
        return scalars
    if scalars is None:
        raise ArgumentError(f"{name} is None; expected {_FORMS}", NULL_POINTER)
    if isinstance(scalars, np.ndarray):
        if torch.compiler.is_compiling():  # which traces numpy's numbers and arrays as tensors
            return torch.as_tensor(scalars)
        scalars = scalars.tolist()
    if is_number(scalars):
        return [float(scalars)]
    if not isinstance(scalars, Sequence):
        raise ArgumentError(f"{name} is {scalars!r}; expected {_FORMS}")
    for index, scalar in enumerate(scalars):
        if not is_number(scalar):
            raise ArgumentError(f"{name}[{index}] is {scalar!r}; expected a real number")
    if len(scalars) != entries:
        raise _wrong_count(name, len(scalars), entries)
    return [float(scalar) for scalar in scalars]


def as_tensor(scalars: Checked) -> Tensor:
    """Returns the scalars as the one tensor that an op's schema takes."""
    if isinstance(scalars, Tensor):
        return scalars
    if len(scalars) == 1:
        return number_as_tensor(scalars[0])
    return torch.tensor(scalars, dtype=torch.float64, device="cpu")


def check(name: str, scalars: Tensor, entries: int) -> None:
    if scalars.numel() != 1 and scalars.numel() != entries:
        raise _wrong_count(name, scalars.numel(), entries)
    if scalars.is_complex() or scalars.dtype == torch.bool:
        raise ArgumentError(f"{name} has dtype {dtype_name(scalars.dtype)}; expected real numbers")


def _numbers_for_batch(name: str, numbers: list[float], batch: Batch) -> Tensor:
    if torch.int32 not in batch.sublist.dtypes:
        return upload(array.array("f", numbers).tobytes(), torch.float32, batch.context.device)
    integers = [0] * len(numbers)  # those of other batches need not be integers
    for entry in batch.sublist.entries.tolist():
        index = entry if len(numbers) > 1 else 0
        if not (-(2**31) <= numbers[index] < 2**31 and numbers[index] % 1 == 0):
            lead = f"{batch.layout.roles[0].name}[{entry}]"
            raise ArgumentError(f"{name}[{index}] is {numbers[index]}; expected an int32, as {lead} is")
        integers[index] = int(numbers[index])
    return upload(array.array("i", integers).tobytes(), torch.int32, batch.context.device)


def for_batch(name: str, scalars: Checked, batch: Batch) -> Tensor:
    """Returns the flat scalars on the batch's device, in a dtype that the kernel reads."""
    if not isinstance(scalars, Tensor):
        return _numbers_for_batch(name, scalars, batch)
    device, exact = batch.context.device, torch.int32 in batch.sublist.dtypes
    if scalars.device == device and scalars.dtype in ((torch.int32,) if exact else FLOATS):
        return scalars.contiguous()
    if scalars.is_cpu:
        return _numbers_for_batch(name, scalars.tolist(), batch)
    if exact and scalars.is_floating_point():
        raise ArgumentError(f"{name} has dtype {dtype_name(scalars.dtype)}; expected integers for int32 tensors")
    return scalars.to(device, torch.int32 if exact else torch.float32).contiguous()
