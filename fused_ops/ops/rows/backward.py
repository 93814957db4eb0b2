"""Plans and runs the backward of any row operator."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops import reference
from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape
from fused_ops.errors import ArgumentError
from fused_ops.ops.rows.forward import describe, flat_shape, readable, recorded_operands, with_rank_of
from fused_ops.ops.rows.operators import (
    BRANCH,
    GATE,
    SCALE,
    SHIFT,
    SLOTS,
    Operands,
    RowOperator,
    X,
    at_rank_of,
    check_metas,
    metas_of,
)
from fused_ops.ops.rows.partition import partition
from fused_ops.ops.rows.reductions import SUM_SLOTS, Reduction, plan_column_sums, reduction_for
from fused_ops.ops.rows.views import View, view_of
from fused_ops.runtime import shape_log
from fused_ops.runtime.launch import Launch, announce_torch, dtype_name, launch, plan_launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.scope import Site, site_for
from fused_ops.runtime.tiling import Problem

# What backward reads, in the kernels' order. x is what was normalised; it and branch are None if not needed.
INPUTS = ("d_out", "d_summed", "x", "branch", "gate", "scale", "weight", "bias", "mean", "rstd")
_STREAMS, _STRIDED, _WITH_VIEWS = 4, 6, 8  # the first so many inputs have x's shape, pass strides, may be copied


class Request(NamedTuple):
    """The gradients to compute, and what is known of the operands that backward does not read."""

    wanted: tuple[bool, ...]  # by slot
    branch_dtype: torch.dtype | None
    shift_shape: tuple[int, ...] | None
    shift_dtype: torch.dtype | None


class _Plan(NamedTuple):
    gradients: dict[int, tuple[Sequence[int], torch.dtype]]  # slot -> shape and dtype
    launch: Launch | None = None  # None for empty input, and on the torch backend
    sums: Launch | None = None
    copies: Sequence[tuple[int, View]] = ()
    reductions: Sequence[tuple[int, Reduction]] = ()


def _operand_metas(metas: Sequence[Any], request: Request) -> Any:
    """Of the forward's operands, by slot. Strides are not known."""
    inputs = dict(zip(INPUTS, metas, strict=True))
    shape, _, _, device = lead = inputs["d_out"] or inputs["d_summed"]
    branch = None if request.branch_dtype is None else (shape, (), request.branch_dtype, device)
    shift = None if request.shift_shape is None else (request.shift_shape, (), request.shift_dtype, device)
    return lead, branch, inputs["gate"], inputs["scale"], shift, inputs["weight"], inputs["bias"]


def gradient_types(
    operator: RowOperator, metas: Sequence[Any], request: Request
) -> dict[int, tuple[Sequence[int], torch.dtype]]:
    """Checks the inputs, since the op can be called by anyone, and gives each wanted gradient's shape and dtype."""
    inputs = dict(zip(INPUTS, metas, strict=True))
    lead_name = "d_out" if "out" in operator.results else "d_summed"
    needed = [lead_name, *(name for name in ("mean", "rstd") if name in operator.results)]
    needed += ["x"] * bool(operator.norm or request.wanted[SCALE]) + ["branch"] * request.wanted[GATE]
    if missing := [name for name in needed if inputs[name] is None]:
        raise ArgumentError(f"the backward of {operator.name} needs {', '.join(missing)}")
    shape, _, _, device = inputs[lead_name]
    for index, (name, meta) in enumerate(inputs.items()):
        if meta is not None and not _STREAMS <= index < _WITH_VIEWS:
            check_shape(name, meta[0], shape if index < _STREAMS else (*shape[:-1], 1))
            check_dtype(name, meta[2], FLOATS if index < _STREAMS else (torch.float32,))
            check_device(name, meta[3], lead_name, device)

    operands = _operand_metas(metas, request)
    check_metas(operator, operands)
    wanted = [slot for slot, flag in enumerate(request.wanted) if flag]
    if any(operands[slot] is None or slot not in operator.slots for slot in wanted):
        raise ArgumentError("a gradient is wanted for an operand that is absent")
    return {slot: (operands[slot][0], operands[slot][2]) for slot in wanted}


def _note_call(operator: RowOperator, metas: Sequence[Any], request: Request, transposed: bool) -> None:
    """A forward's record stands for the backward that computes everything. Any other needs its own."""
    operands = _operand_metas(metas, request)
    frozen = [slot for slot, meta in enumerate(operands) if meta is not None and not request.wanted[slot]]
    if "out" not in operator.results and X in frozen:
        frozen.remove(X)  # the residual's gradient is the incoming one
    sum_is_unused = "summed" in operator.results and metas[INPUTS.index("d_summed")] is None
    if frozen or sum_is_unused or "out" not in operator.results:
        shape_log.note(
            {
                "op": operator.name,
                "shape": list(flat_shape(operands[X][0])),
                "operands": recorded_operands(operator, operands, transposed),
                "frozen": [operator.names[slot] for slot in frozen],
                "unused": ["new_residual"] if sum_is_unused else [],
            }
        )


@functools.lru_cache(maxsize=1024)
def _plan(operator: RowOperator, metas: Sequence[Any], request: Request, site: Site) -> _Plan:
    gradients = gradient_types(operator, metas, request)
    x_shape = (metas[0] or metas[1])[0]
    if 0 in x_shape or not site.backend.has_kernels:
        return _Plan(gradients)

    views = [
        view_of(meta, x_shape, site.backend, index < _STREAMS, INPUTS[index] == "x")
        for index, meta in enumerate(metas[:_WITH_VIEWS])
    ]
    transposed = views[INPUTS.index("x")].col_stride != 1
    if shape_log.is_on():
        _note_call(operator, metas, request, transposed)
    given = [index for index in range(_WITH_VIEWS) if metas[index] is not None]
    full_size = [slot for slot, (shape, _) in gradients.items() if slot <= BRANCH or at_rank_of(x_shape, shape)[-2] > 1]
    variant = [describe(INPUTS[index], metas[index][2], views[index]) for index in given]
    variant += [
        f"d_{SLOTS[slot]}={dtype_name(dtype)}{'[]' * (slot in full_size)}" for slot, (_, dtype) in gradients.items()
    ]
    held_inputs = sum(views[index].row_stride is None for index in given)
    problem = Problem(
        f"{operator.name}_backward",
        " ".join(variant),
        flat_shape(x_shape),
        reads=sum(metas[index][2].itemsize for index in given if views[index].row_stride is not None),
        writes=sum(gradients[slot][1].itemsize for slot in full_size),
        vectors=held_inputs + min(3, len(gradients) - len(full_size)),
        transposed=transposed,
    )
    choice = look_up(problem, site)
    tiles = partition(problem, choice[0], site, dict(zip(INPUTS[:_STRIDED], views, strict=False)))

    reductions = {
        slot: reduction_for(shape, dtype, x_shape, tiles.chunks) if slot > BRANCH else Reduction(None, x_shape, dtype)
        for slot, (shape, dtype) in gradients.items()
    }
    workspace = sum(view.copy_bytes for view in views)
    for reduction in reductions.values():
        workspace += 4 * math.prod(reduction.partials or (0,))
        workspace += 4 * math.prod(reduction.total_shape) * bool(reduction.ranked_shape)
    arguments = tiles.arguments | {"NORM": operator.norm, "SHIFT_PER_TOKEN": SHIFT in full_size}
    function = f"rows.backward.{tiles.kernel}_backward"
    return _Plan(
        gradients,
        plan_launch(site, problem, choice, function, tiles.units, arguments, workspace),
        plan_column_sums(list(reductions.values()), site),
        [(index, view) for index, view in enumerate(views) if view.copy_shapes],
        list(reductions.items()),
    )


def _run_kernels(plan: _Plan, main: Launch, inputs: list[Any], lead: Tensor) -> list[Tensor]:
    for index, view in plan.copies:
        inputs[index] = view.apply(inputs[index])
    destinations: list[Tensor | None] = [None] * len(SLOTS)
    totals, summed = [], []
    for slot, reduction in plan.reductions:
        destinations[slot] = total = lead.new_empty(reduction.total_shape, dtype=reduction.total_dtype)
        main._site.runner.prepare_output(total)
        totals.append(total)
        if reduction.partials:
            destinations[slot] = lead.new_empty(reduction.partials, dtype=torch.float32)
            summed += [destinations[slot], total]
    launch(main, *inputs, *destinations)
    if plan.sums is not None:
        launch(plan.sums, *summed, *[None] * (2 * SUM_SLOTS - len(summed)))
    for position, (slot, reduction) in enumerate(plan.reductions):
        if reduction.ranked_shape:
            shape, dtype = plan.gradients[slot]
            totals[position] = totals[position].sum_to_size(reduction.ranked_shape).reshape(shape).to(dtype)
    return totals


@replanning
def backward(operator: RowOperator, inputs: Operands, request: Request) -> list[Tensor]:
    """The wanted gradients, in slot order."""
    lead = next(tensor for tensor in inputs if tensor is not None)
    site = site_for(lead.device)
    plain = readable(INPUTS, inputs, site)
    plain[_WITH_VIEWS:] = [None if t is None else t.contiguous() for t in plain[_WITH_VIEWS:]]
    plan = _plan(operator, metas_of(plain), request, site)
    if plan.launch is not None:
        return _run_kernels(plan, plan.launch, plain, lead)

    gradients = [lead.new_zeros(shape, dtype=dtype) for shape, dtype in plan.gradients.values()]
    if lead.numel() and announce_torch(site, f"{operator.name}_backward"):
        terms = reference.rows_backward(operator.norm, *with_rank_of(lead, plain))
        for slot, gradient in zip(plan.gradients, gradients, strict=True):
            ranked = at_rank_of(lead.shape, gradient.shape)
            gradient.copy_(terms[slot]().sum_to_size(ranked).reshape(gradient.shape))
    return gradients
