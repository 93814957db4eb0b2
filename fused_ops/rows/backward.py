"""Runs the backward of any row operator."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.rows.operator import Launches, RowOperator
from fused_ops.rows.records import MetasKey, Output, Outputs, Record, Settings, given, key_of, metas_in
from fused_ops.rows.reductions import SUM_SLOTS, plan_column_sums
from fused_ops.rows.views import with_copies
from fused_ops.runtime import memory, shape_log
from fused_ops.runtime.launch import announce_torch, launch, replanning
from fused_ops.runtime.plans import LaunchContext, Plan
from fused_ops.runtime.scope import context_for


class _BackwardPlan(NamedTuple):
    launches: Launches
    sums: Plan | None


def incoming(inputs: Record) -> Tensor:
    """Returns the gradient of the first result that has one."""
    return next(tensor for tensor in inputs if tensor is not None)


@functools.lru_cache(maxsize=1024)
def _plan(
    operator: RowOperator,
    key: MetasKey,
    gradients: tuple[tuple[str, Output], ...],
    settings: Settings,
    context: LaunchContext,
) -> _BackwardPlan | None:
    """Returns None for empty input, and on the torch backend."""
    metas, wanted = operator.backward_inputs._make(metas_in(key)), dict(gradients)
    operator.check_backward(metas, wanted, settings)
    if 0 in incoming(metas).shape or not context.backend.has_kernels:
        return None
    if shape_log.is_on() and (call := operator.recorded_backward(metas, wanted, settings)):
        shape_log.note(call)
    launches = operator.plan_backward(metas, wanted, settings, context)
    return _BackwardPlan(launches, plan_column_sums(list(launches.reductions.values()), context))


def _run_kernels(
    operator: RowOperator,
    plan: _BackwardPlan,
    inputs: Record,
    wanted: Outputs,
    settings: Settings,
    context: LaunchContext,
) -> dict[str, Tensor]:
    lead, reductions = incoming(inputs), plan.launches.reductions
    totals, destinations = {}, {}
    sum_pointers: list[Tensor | None] = []
    for name, gradient in wanted.items():
        reduction = reductions.get(name)
        total = gradient if reduction is None else reduction.total
        totals[name] = destinations[name] = lead.new_empty(total.shape, dtype=total.dtype)
        context.executor.prepare_output(totals[name])
        if reduction is not None and reduction.partials:
            destinations[name] = lead.new_empty(reduction.partials, dtype=torch.float32)
            sum_pointers += [destinations[name], totals[name]]
    inputs = with_copies(inputs, plan.launches.copies)
    launch(plan.launches.main, *operator.backward_pointers(inputs, destinations, settings))
    if plan.sums is not None:
        unused_slots = [None] * (2 * SUM_SLOTS - len(sum_pointers))
        launch(plan.sums, *sum_pointers, *unused_slots)
    for name, reduction in reductions.items():
        if reduction.ranked_shape:
            summed = totals[name].sum_to_size(reduction.ranked_shape)
            totals[name] = summed.reshape(wanted[name].shape).to(wanted[name].dtype)
    return totals


@replanning
def backward(operator: RowOperator, inputs: Record, wanted: Outputs, settings: Settings) -> dict[str, Tensor]:
    """Returns the wanted gradients in their order."""
    lead = incoming(inputs)
    context = context_for(lead.device)
    inputs = memory.all_readable(inputs._fields, inputs, context.executor)
    statistics = {name: tensor.contiguous() for name, tensor in given(inputs).items() if name in operator.statistics}
    inputs = inputs._replace(**statistics)
    plan = _plan(operator, key_of(inputs), tuple(wanted.items()), settings, context)
    if plan is not None:
        return _run_kernels(operator, plan, inputs, wanted, settings, context)

    gradients = {name: lead.new_zeros(output.shape, dtype=output.dtype) for name, output in wanted.items()}
    if lead.numel() and announce_torch(operator.backward_kernel):
        values = operator.gradient_formula(inputs, wanted, settings)
        for name, gradient in gradients.items():
            gradient.copy_(values[name])
    return gradients
