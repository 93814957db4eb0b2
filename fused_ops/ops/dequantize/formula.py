"""The operands of `dequantize`, their checks, and its formula in plain PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.checks import FLOATS, check_device, check_dtype
from fused_ops.errors import ArgumentError
from fused_ops.rows.operands import Meta

CODED = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


class Operands(NamedTuple):
    codes: Any  # the weight's bytes, as int8. Some devices have no other operator for float8 than that view
    scale: Any


class Block(NamedTuple):
    """Gives the size of the part of a weight that one scale serves."""

    rows: int
    columns: int


def _check_block(block: Any) -> None:
    is_pair = isinstance(block, (list, tuple)) and len(block) == 2
    if not is_pair or not all(isinstance(side, (int, torch.SymInt)) and not isinstance(side, bool) for side in block):
        raise ArgumentError(f"block is {block!r}; expected two integers, its rows and columns")
    if not (0 < block[0] < 2**63 and 0 < block[1] < 2**63):
        raise ArgumentError(f"block is {block!r}; expected two sizes from 1 to 2^63 - 1")


def _divides(count: int, size: int) -> bool:
    return count == size or (count > 0 and size % count == 0)


def _check_grid(name: str, grid: Sequence[int], shape: Sequence[int], block: Sequence[int] | None) -> None:
    if block is not None:
        rows, columns = (shape[0] + block[0] - 1) // block[0], (shape[1] + block[1] - 1) // block[1]
        if len(grid) != 2 or grid[0] != rows or grid[1] != columns:
            raise ArgumentError(
                f"{name} has shape {list(grid)}; expected {[rows, columns]}, "
                f"for a weight of {list(shape)} in blocks of {list(block)}"
            )
    elif len(grid) != 2:
        if any(size != 1 for size in grid):
            raise ArgumentError(
                f"{name} has shape {list(grid)}; expected one element or two dimensions, "
                f"such as {[shape[0], 1]} for each row"
            )
    elif not (_divides(grid[0], shape[0]) and _divides(grid[1], shape[1])):
        raise ArgumentError(
            f"{name} has shape {list(grid)}, which does not cut a weight of {list(shape)} into equal blocks; "
            "if the last blocks are cut short, give block=(rows, columns)"
        )


def check_operands(
    weight: Tensor | Meta, scale: Tensor | Meta | None, block: Sequence[int] | None, scale_name: str = "scale"
) -> None:
    """Checks dtypes, devices and shapes. Sizes may be symbolic."""
    check_dtype("weight", weight.dtype, CODED)
    if len(weight.shape) != 2:
        raise ArgumentError(f"weight has shape {list(weight.shape)}; expected two dimensions")
    if block is not None:
        _check_block(block)
        if scale is None:
            raise ArgumentError(f"block is {block!r}, but {scale_name} is not a tensor; expected one for each block")
    if scale is not None:
        check_dtype(scale_name, scale.dtype, FLOATS)
        check_device(scale_name, scale.device, "weight", weight.device)
        _check_grid(scale_name, scale.shape, weight.shape, block)


def check_result_dtype(dtype: object) -> None:
    if dtype not in FLOATS:
        raise ArgumentError(f"dtype is {dtype!r}; expected torch.float32, torch.float16 or torch.bfloat16")


def grid_of(scale: Tensor | Meta) -> tuple[int, int]:
    return (scale.shape[0], scale.shape[1]) if len(scale.shape) == 2 else (1, 1)


def block_of(operands: Operands, block: Sequence[int] | None) -> Block:
    """Returns the block of checked operands that are not empty. With no scale, it is the whole weight."""
    if block is not None:
        return Block(*block)
    height, width = operands.codes.shape
    rows, columns = (1, 1) if operands.scale is None else grid_of(operands.scale)
    return Block(height // rows, width // columns)


def _values_of(codes: Tensor, coding: torch.dtype) -> Tensor:
    """Goes through the bits of a float16, as the kernel does."""
    if coding == torch.int8:
        return codes.float()
    if coding == torch.float8_e5m2:
        return codes.short().mul_(256).view(torch.float16).float()
    bits = codes.short().mul_(128).bitwise_and_(~0x4000)
    bits |= (bits + 0x80).bitwise_and_(0x4000)
    return bits.view(torch.float16).float().mul_(256)


def formula(operands: Operands, coding: torch.dtype, block: Block) -> Tensor:
    """Returns the scaled values in float32."""
    values = _values_of(operands.codes, coding)
    if operands.scale is None:
        return values
    scales = operands.scale.detach().reshape(grid_of(operands.scale))
    for dim, side in enumerate(block):
        if side > 1 and scales.shape[dim] > 1:
            scales = scales.repeat_interleave(side, dim).narrow(dim, 0, values.shape[dim])
    return values.mul_(scales)
