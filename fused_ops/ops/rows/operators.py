"""The row operators, as cases of the one formula in `kernels.rows_forward`, and the operands that they accept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape, check_tensor
from fused_ops.errors import ArgumentError

# Operands travel in this order, with None for those that are absent. x is the first argument, whatever its name.
SLOTS = ("x", "branch", "gate", "scale", "shift", "weight", "bias")
X, BRANCH, GATE, SCALE, SHIFT, WEIGHT, BIAS = range(7)
_GATED_NAMES = ("residual", "x", *SLOTS[2:])
RESULTS = ("out", "summed", "mean", "rstd")

Operands = Sequence[Tensor | None]
Meta = tuple[Sequence[int], Sequence[int], torch.dtype, torch.device]  # shape, strides, dtype, device


@dataclass(frozen=True, eq=False)
class RowOperator:
    name: str
    norm: str | None  # "layer" or "rms"
    slots: tuple[int, ...]  # of its tensor arguments, in order
    required: int  # how many of those must be given
    results: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """What the caller knows each slot as."""
        return _GATED_NAMES if BRANCH in self.slots else SLOTS


ADA_LAYER_NORM = RowOperator("ada_layer_norm", "layer", (X, SCALE, SHIFT, WEIGHT, BIAS), 3, ("out", "mean", "rstd"))
ADA_RMS_NORM = RowOperator("ada_rms_norm", "rms", (X, SCALE, SHIFT, WEIGHT), 2, ("out", "rstd"))
MODULATE = RowOperator("modulate", None, (X, SCALE, SHIFT), 1, ("out",))
GATED_RESIDUAL = RowOperator("gated_residual", None, (X, BRANCH, GATE), 3, ("summed",))
GATED_LAYER_NORM = RowOperator("gated_residual_ada_layer_norm", "layer", tuple(range(7)), 2, RESULTS)
GATED_RMS_NORM = RowOperator("gated_residual_ada_rms_norm", "rms", tuple(range(6)), 2, ("out", "summed", "rstd"))
OPERATORS = {
    operator.name: operator
    for operator in (ADA_LAYER_NORM, ADA_RMS_NORM, MODULATE, GATED_RESIDUAL, GATED_LAYER_NORM, GATED_RMS_NORM)
}


def metas_of(tensors: Operands) -> tuple[Meta | None, ...]:
    return tuple([None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors])


def at_rank_of(x_shape: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """A modulation operand's shape with x's rank. [*B, H] is per sample, never right-aligned against S."""
    return (*shape[:-1], *[1] * (len(x_shape) - len(shape)), shape[-1])


def check_types(operator: RowOperator, operands: Sequence[Any]) -> None:
    for position, slot in enumerate(operator.slots):
        if position < operator.required or operands[slot] is not None:
            check_tensor(operator.names[slot], operands[slot])


def _check_modulation(name: str, shape: Sequence[int], x_shape: Sequence[int]) -> None:
    width = x_shape[-1]
    if len(shape) == len(x_shape):
        fits = all(size == 1 or size == full for size, full in zip(shape, x_shape, strict=True))
    else:
        fits = len(shape) == 1 or list(shape[:-1]) == list(x_shape[:-2])
    if not (shape and fits and shape[-1] == width):
        raise ArgumentError(
            f"{name} has shape {list(shape)}; expected {[*x_shape[:-2], width]} (per sample), [{width}] (shared), "
            f"or {list(x_shape)} with any of its leading sizes replaced by 1"
        )


def check_metas(operator: RowOperator, metas: Sequence[Any]) -> None:
    x_name = operator.names[X]
    x_shape, _, _, x_device = metas[X]
    if len(x_shape) < 2:
        raise ArgumentError(f"{x_name} has shape {list(x_shape)}; expected [*B, S, H], of rank 2 or more")
    for slot, meta in enumerate(metas):
        if meta is None:
            continue
        name = operator.names[slot]
        shape, _, dtype, device = meta
        check_dtype(name, dtype, FLOATS)
        check_device(name, device, x_name, x_device)
        if slot == BRANCH:
            check_shape(name, shape, x_shape)
        elif slot in (WEIGHT, BIAS):
            check_shape(name, shape, x_shape[-1:])
        elif slot != X:
            _check_modulation(name, shape, x_shape)
