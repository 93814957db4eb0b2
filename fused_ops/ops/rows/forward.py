"""Plans and runs the forward of any row operator."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.backends.base import Traffic
from fused_ops.errors import ArgumentError
from fused_ops.ops.rows import formula, recording, specs
from fused_ops.ops.rows.configs import RowProblem
from fused_ops.ops.rows.operators import RowOperator, check_metas, check_types
from fused_ops.ops.rows.partition import partition
from fused_ops.ops.rows.records import MODULATION, STREAMS, Meta, MetasKey, Operands, Results, key_of, metas_in
from fused_ops.ops.rows.views import View, view_of
from fused_ops.runtime import memory, shape_log
from fused_ops.runtime.launch import announce_torch, launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import Plan, Site
from fused_ops.runtime.scope import site_for


class _ForwardPlan(NamedTuple):
    main: Plan
    copies: dict[str, View]  # of the operands that the kernel cannot read as they are


@functools.lru_cache(maxsize=1024)
def _plan(operator: RowOperator, key: MetasKey, eps: float, site: Site) -> _ForwardPlan | None:
    """None for empty input, and on the torch backend."""
    metas: Operands[Meta] = Operands._make(metas_in(key))
    check_metas(operator, metas)
    x, given = metas.x, metas.given()
    if 0 in x.shape:
        return None
    views = {
        name: view_of(meta, x.shape, site.backend, is_stream=name in STREAMS, may_transpose=name == "x")
        for name, meta in given.items()
    }
    transposed = views["x"].col_stride != 1
    if shape_log.is_on():
        recording.note_forward(operator, metas, transposed)
    if not site.backend.has_kernels:
        return None

    problem = RowProblem(
        variant=" ".join(view.describe(name, given[name].dtype) for name, view in views.items()),
        per_element=Traffic(
            read=sum(given[name].dtype.itemsize for name, view in views.items() if view.is_streamed),
            written=x.dtype.itemsize * len({"out", "summed"}.intersection(operator.results)),
        ),
        batch=math.prod(x.shape[:-2]),
        seq=x.shape[-2],
        width=x.shape[-1],
        itemsize=x.dtype.itemsize,
        vectors=sum(not view.is_streamed for view in views.values()),
        transposed=transposed,
        is_norm=operator.norm is not None,
        is_backward=False,
    )
    configured = look_up(operator.forward_kernel, problem, site)
    tiles = partition(configured, specs.FORWARD, (*STREAMS, *MODULATION), views)
    arguments = tiles.arguments | {"eps": float(eps), "NORM": operator.norm}
    workspace = sum(view.copy_bytes for view in views.values())
    copies = {name: view for name, view in views.items() if view.copy_shapes}
    return _ForwardPlan(configured.plan(arguments, tiles.units, workspace, tiles.function), copies)


def allocate(operator: RowOperator, x: Tensor, with_stats: bool, out: Tensor | None = None) -> Results:
    summed = mean = rstd = None
    if out is None and "out" in operator.results:
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if "summed" in operator.results:
        summed = torch.empty_like(x, memory_format=torch.contiguous_format)
    if with_stats and "rstd" in operator.results:
        rstd = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
        mean = torch.empty_like(rstd) if "mean" in operator.results else None
    return Results(out=out, summed=summed, mean=mean, rstd=rstd)


@replanning
def forward(
    operator: RowOperator, operands: Operands[Tensor], eps: float, with_stats: bool, out: Tensor | None = None
) -> Results:
    """`out`, if given, is contiguous and shares memory with no operand."""
    site = site_for(operands.x.device)
    try:
        operands = memory.all_readable(operator.labels_in_order, operands, site.executor)
        key = key_of(operands)
    except (RuntimeError, ArgumentError):  # sparse and nested tensors have no strides, and deserve their own message
        check_types(operator, operands)
        raise
    plan = _plan(operator, key, eps, site)
    results = allocate(operator, operands.x, with_stats, out)
    if plan is not None:
        for name, view in plan.copies.items():
            operands = operands._replace(**{name: view.apply(getattr(operands, name))})
        for result in (results.out, results.summed):
            if result is not None and result is not out:
                site.executor.prepare_output(result)
        launch(plan.main, *operands, *results)
    elif operands.x.numel() == 0:
        for statistic in (results.mean, results.rstd):
            if statistic is not None:
                statistic.zero_()
    elif announce_torch(operator.forward_kernel):
        for result, value in zip(results, formula.forward(operator.norm, eps, operands), strict=True):
            if result is not None and value is not None:
                result.copy_(value)
    return results
