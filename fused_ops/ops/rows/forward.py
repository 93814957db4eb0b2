"""Plans and runs the forward of any row operator."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops import reference
from fused_ops.errors import ArgumentError
from fused_ops.ops.rows.operators import (
    BRANCH,
    GATE,
    SHIFT,
    SLOTS,
    WEIGHT,
    Operands,
    RowOperator,
    X,
    at_rank_of,
    check_metas,
    check_types,
    metas_of,
)
from fused_ops.ops.rows.partition import partition
from fused_ops.ops.rows.views import View, view_of
from fused_ops.runtime import memory, shape_log
from fused_ops.runtime.launch import Launch, announce_torch, dtype_name, launch, plan_launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.scope import Site, site_for
from fused_ops.runtime.tiling import Problem

Results = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]  # out, summed, mean, rstd


class _Plan(NamedTuple):
    launch: Launch | None  # None for empty input, and on the torch backend
    copies: Sequence[tuple[int, View]]


def flat_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def describe(name: str, dtype: torch.dtype, view: View) -> str:
    """An operand's part of a table entry's variant."""
    layout = "^T" if view.col_stride != 1 else "" if view.row_stride is None else "[]"
    return f"{name}={dtype_name(dtype)}{layout}"


def recorded_operands(operator: RowOperator, metas: Sequence[Any], transposed: bool) -> dict[str, str]:
    """Each operand's dtype and layout, as a shapes file has them."""
    operands = {}
    for slot, meta in enumerate(metas):
        if meta is not None:
            shape, _, dtype, _ = meta
            layout = ""
            if slot == X and transposed:
                layout = " transposed"
            elif GATE <= slot <= SHIFT and at_rank_of(metas[X][0], shape)[-2] > 1:
                shared = math.prod(shape[:-2]) == 1 < math.prod(metas[X][0][:-2])
                layout = " per-position" if shared else " per-token"
            operands[operator.names[slot]] = dtype_name(dtype) + layout
    return operands


@functools.lru_cache(maxsize=1024)
def _plan(operator: RowOperator, metas: Sequence[Any], eps: float, site: Site) -> _Plan:
    check_metas(operator, metas)
    x_shape, _, x_dtype, _ = metas[X]
    if 0 in x_shape:
        return _Plan(None, ())
    views = [view_of(meta, x_shape, site.backend, slot <= BRANCH, slot == X) for slot, meta in enumerate(metas)]
    if shape_log.is_on():
        operands = recorded_operands(operator, metas, views[X].col_stride != 1)
        shape_log.note({"op": operator.name, "shape": list(flat_shape(x_shape)), "operands": operands})
    if not site.backend.has_kernels:
        return _Plan(None, ())

    given = [slot for slot, meta in enumerate(metas) if meta is not None]
    problem = Problem(
        f"{operator.name}_forward",
        " ".join(describe(SLOTS[slot], metas[slot][2], views[slot]) for slot in given),
        flat_shape(x_shape),
        reads=sum(metas[slot][2].itemsize for slot in given if views[slot].row_stride is not None),
        writes=x_dtype.itemsize * len({"out", "summed"}.intersection(operator.results)),
        vectors=sum(views[slot].row_stride is None for slot in given),
        transposed=views[X].col_stride != 1,
    )
    choice = look_up(problem, site)
    tiles = partition(problem, choice[0], site, dict(zip(SLOTS[:WEIGHT], views, strict=False)))
    arguments = tiles.arguments | {"eps": float(eps), "NORM": operator.norm}
    workspace = sum(view.copy_bytes for view in views)
    function = f"rows.forward.{tiles.kernel}_forward"
    copies = [(slot, view) for slot, view in enumerate(views) if view.copy_shapes]
    return _Plan(plan_launch(site, problem, choice, function, tiles.units, arguments, workspace), copies)


def allocate(operator: RowOperator, x: Tensor, with_stats: bool, out: Tensor | None = None) -> Results:
    results = operator.results
    summed = mean = rstd = None
    if out is None and "out" in results:
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if "summed" in results:
        summed = torch.empty_like(x, memory_format=torch.contiguous_format)
    if with_stats and "rstd" in results:
        rstd = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
        mean = torch.empty_like(rstd) if "mean" in results else None
    return out, summed, mean, rstd


def readable(names: Sequence[str], tensors: Operands, site: Site) -> list[Tensor | None]:
    return [
        None if t is None else memory.readable(name, t, site.runner) for name, t in zip(names, tensors, strict=True)
    ]


def with_rank_of(x: Tensor, operands: Operands) -> list[Tensor | None]:
    return [None if t is None else t.reshape(at_rank_of(x.shape, t.shape)) for t in operands]


@replanning
def forward(operator: RowOperator, operands: Any, eps: float, with_stats: bool, out: Tensor | None = None) -> Results:
    """`out`, if given, is contiguous and shares memory with no operand."""
    x = operands[X]
    site = site_for(x.device)
    try:
        operands = readable(operator.names, operands, site)
        metas = metas_of(operands)
    except (RuntimeError, ArgumentError):  # sparse and nested tensors have no strides, and deserve their own message
        check_types(operator, operands)
        raise
    plan = _plan(operator, metas, eps, site)
    results = allocate(operator, operands[X], with_stats, out)
    if plan.launch is not None:
        for slot, view in plan.copies:
            operands[slot] = view.apply(operands[slot])
        for result in results[:2]:
            if result is not None and result is not out:
                site.runner.prepare_output(result)
        launch(plan.launch, *operands, *results)
    elif x.numel() == 0:
        for statistic in results[2:]:
            if statistic is not None:
                statistic.zero_()
    elif announce_torch(site, f"{operator.name}_forward"):
        values = reference.rows_forward(operator.norm, eps, *with_rank_of(x, operands))
        for result, value in zip(results, values, strict=True):
            if result is not None:
                result.copy_(value)
    return results
