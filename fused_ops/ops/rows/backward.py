"""Plans and runs the backward of any row operator."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.backends.base import Traffic
from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape, dtype_name
from fused_ops.errors import ArgumentError
from fused_ops.ops.rows import formula, recording, specs
from fused_ops.ops.rows.configs import RowProblem
from fused_ops.ops.rows.operators import RowOperator, check_metas, is_per_token
from fused_ops.ops.rows.partition import partition
from fused_ops.ops.rows.records import (
    AFFINE,
    BACKWARD_STREAMS,
    STATISTICS,
    STREAMS,
    BackwardInputs,
    Gradients,
    Meta,
    Operands,
    metas_of,
)
from fused_ops.ops.rows.reductions import SUM_SLOTS, Reduction, plan_column_sums, reduction_for
from fused_ops.ops.rows.views import View, view_of
from fused_ops.runtime import memory, shape_log
from fused_ops.runtime.launch import announce_torch, launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import Plan, Site
from fused_ops.runtime.scope import site_for


class Request(NamedTuple):
    """The gradients to compute, and what is known of the operands that backward does not read."""

    wanted: tuple[str, ...]  # in the order of `Operands`
    branch_dtype: torch.dtype | None = None
    shift_shape: tuple[int, ...] | None = None
    shift_dtype: torch.dtype | None = None


class _Launches(NamedTuple):
    main: Plan
    sums: Plan | None
    copies: dict[str, View]  # of the inputs that the kernel cannot read as they are
    reductions: dict[str, Reduction]  # by operand


class _BackwardPlan(NamedTuple):
    wanted: dict[str, Meta]
    launches: _Launches | None  # None for empty input, and on the torch backend


def _operands(metas: BackwardInputs[Meta], request: Request) -> Operands[Meta]:
    """The forward's. Only their shapes, dtypes and devices are known."""
    x = metas.incoming()
    branch = shift = None
    if request.branch_dtype is not None:
        branch = x._replace(dtype=request.branch_dtype)
    if request.shift_shape is not None and request.shift_dtype is not None:
        shift = x._replace(shape=request.shift_shape, dtype=request.shift_dtype)
    return Operands(
        x=x, branch=branch, gate=metas.gate, scale=metas.scale, shift=shift, weight=metas.weight, bias=metas.bias
    )


def wanted_operands(operator: RowOperator, metas: BackwardInputs[Meta], request: Request) -> dict[str, Meta]:
    """Checks the inputs too, since the op can be called by anyone."""
    given = metas.given()
    lead_name = "d_out" if "out" in operator.results else "d_summed"
    needed = [lead_name, *(name for name in STATISTICS if name in operator.results)]
    if operator.norm or "scale" in request.wanted:
        needed.append("x")
    if "gate" in request.wanted:
        needed.append("branch")
    if missing := [name for name in needed if name not in given]:
        raise ArgumentError(f"the backward of {operator.name} needs {', '.join(missing)}")
    lead = given[lead_name]
    for name, meta in given.items():
        if name in BACKWARD_STREAMS:
            check_shape(name, meta.shape, lead.shape)
            check_dtype(name, meta.dtype, FLOATS)
        elif name in STATISTICS:
            check_shape(name, meta.shape, (*lead.shape[:-1], 1))
            check_dtype(name, meta.dtype, (torch.float32,))
        check_device(name, meta.device, lead_name, lead.device)

    operands = _operands(metas, request)
    check_metas(operator, operands)
    present = operands.given()
    if any(name not in present or name not in operator.arguments for name in request.wanted):
        raise ArgumentError("a gradient is wanted for an operand that is absent")
    return {name: present[name] for name in request.wanted}


def _plan_launches(
    operator: RowOperator, metas: BackwardInputs[Meta], request: Request, wanted: dict[str, Meta], site: Site
) -> _Launches:
    x_shape = metas.incoming().shape
    given = {name: meta for name, meta in metas.given().items() if name not in STATISTICS}
    views = {
        name: view_of(meta, x_shape, site.backend, is_stream=name in BACKWARD_STREAMS, may_transpose=name == "x")
        for name, meta in given.items()
    }
    transposed = "x" in views and views["x"].col_stride != 1
    if shape_log.is_on():
        recording.note_backward(operator, _operands(metas, request), transposed, wanted, "d_summed" in given)
    full_size = [name for name, meta in wanted.items() if name in STREAMS or is_per_token(x_shape, meta.shape)]
    variant = [view.describe(name, given[name].dtype) for name, view in views.items()]
    variant += [
        f"d_{name}={dtype_name(meta.dtype)}{'[]' if name in full_size else ''}" for name, meta in wanted.items()
    ]
    partial_sums = len(wanted) - len(full_size)
    is_scale_per_token = "scale" in views and views["scale"].is_streamed
    reloaded = {"gate", *AFFINE} if is_scale_per_token else {"gate"}
    problem = RowProblem(
        variant=" ".join(variant),
        per_element=Traffic(
            read=sum(given[name].dtype.itemsize for name, view in views.items() if view.is_streamed),
            written=sum(wanted[name].dtype.itemsize for name in full_size),
        ),
        batch=math.prod(x_shape[:-2]),
        seq=x_shape[-2],
        width=x_shape[-1],
        itemsize=metas.incoming().dtype.itemsize,
        vectors=sum(not view.is_streamed for view in views.values()) + min(3, partial_sums),
        partial_sums=partial_sums,
        reloaded_bytes=sum(
            given[name].dtype.itemsize for name in views.keys() & reloaded if not views[name].is_streamed
        ),
        transposed=transposed,
        is_norm=operator.norm is not None,
        is_backward=True,
    )
    configured = look_up(operator.backward_kernel, problem, site)
    tiles = partition(configured, specs.BACKWARD, (*BACKWARD_STREAMS, "gate", "scale"), views)

    reductions = {}
    for name, meta in wanted.items():
        if name in STREAMS:
            reductions[name] = Reduction(partials=None, total_shape=x_shape, dtype=meta.dtype)
        else:
            reductions[name] = reduction_for(meta.shape, meta.dtype, x_shape, tiles.chunks)
    workspace = sum(view.copy_bytes for view in views.values())
    workspace += sum(reduction.workspace_bytes for reduction in reductions.values())
    arguments = tiles.arguments | {"NORM": operator.norm, "SHIFT_PER_TOKEN": "shift" in full_size}
    return _Launches(
        main=configured.plan(arguments, tiles.units, workspace, tiles.function),
        sums=plan_column_sums(list(reductions.values()), site),
        copies={name: view for name, view in views.items() if view.copy_shapes},
        reductions=reductions,
    )


@functools.lru_cache(maxsize=1024)
def _plan(operator: RowOperator, metas: BackwardInputs[Meta], request: Request, site: Site) -> _BackwardPlan:
    wanted = wanted_operands(operator, metas, request)
    if 0 in metas.incoming().shape or not site.backend.has_kernels:
        return _BackwardPlan(wanted, None)
    return _BackwardPlan(wanted, _plan_launches(operator, metas, request, wanted, site))


def _run_kernels(
    launches: _Launches, wanted: dict[str, Meta], inputs: BackwardInputs[Tensor], site: Site
) -> dict[str, Tensor]:
    lead = inputs.incoming()
    for name, view in launches.copies.items():
        inputs = inputs._replace(**{name: view.apply(getattr(inputs, name))})
    totals, destinations = {}, {}
    sum_pointers: list[Tensor | None] = []
    for name, reduction in launches.reductions.items():
        totals[name] = destinations[name] = lead.new_empty(reduction.total_shape, dtype=reduction.total_dtype)
        site.executor.prepare_output(totals[name])
        if reduction.partials:
            destinations[name] = lead.new_empty(reduction.partials, dtype=torch.float32)
            sum_pointers += [destinations[name], totals[name]]
    launch(launches.main, *inputs, *Gradients(**destinations))
    if launches.sums is not None:
        unused_slots = [None] * (2 * SUM_SLOTS - len(sum_pointers))
        launch(launches.sums, *sum_pointers, *unused_slots)
    for name, reduction in launches.reductions.items():
        if reduction.ranked_shape:
            totals[name] = (
                totals[name].sum_to_size(reduction.ranked_shape).reshape(wanted[name].shape).to(reduction.dtype)
            )
    return totals


@replanning
def backward(operator: RowOperator, inputs: BackwardInputs[Tensor], request: Request) -> dict[str, Tensor]:
    """The wanted gradients, by operand."""
    lead = inputs.incoming()
    site = site_for(lead.device)
    inputs = memory.all_readable(BackwardInputs._fields, inputs, site.executor)
    inputs = inputs._replace(
        mean=None if inputs.mean is None else inputs.mean.contiguous(),
        rstd=None if inputs.rstd is None else inputs.rstd.contiguous(),
    )
    plan = _plan(operator, BackwardInputs._make(metas_of(inputs)), request, site)
    if plan.launches is not None:
        return _run_kernels(plan.launches, plan.wanted, inputs, site)

    gradients = {name: lead.new_zeros(meta.shape, dtype=meta.dtype) for name, meta in plan.wanted.items()}
    if lead.numel() and announce_torch(operator.backward_kernel):
        for name, value in formula.backward(operator.norm, inputs, plan.wanted).items():
            gradients[name].copy_(value)
    return gradients
