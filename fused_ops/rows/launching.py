"""Runs the forward and the backward of any row operator, with a cached plan or with the plain formula."""

import dataclasses
import functools

import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.rows.operands import Copy, Output, Outputs, Record, Settings, given, is_contiguous, with_copies
from fused_ops.rows.operator import RowOperator, Tensors
from fused_ops.rows.plans import RowPlan
from fused_ops.rows.reading import Description, read
from fused_ops.rows.reductions import SUM_SLOTS
from fused_ops.runtime import shape_log
from fused_ops.runtime.launch import announce_torch, launch, replanning
from fused_ops.runtime.plans import LaunchContext
from fused_ops.runtime.scope import context_for


@functools.lru_cache(maxsize=1024)
def _plan_forward(
    operator: RowOperator, description: Description, settings: Settings, with_stats: bool, context: LaunchContext
) -> tuple[Outputs, RowPlan | None]:
    """Returns the results' shapes and dtypes, and the plan. Empty input and the torch backend have no plan."""
    metas = operator.operands._make(description.metas)
    outputs = operator.outputs(metas, settings)
    outputs = {name: output for name, output in outputs.items() if with_stats or name not in operator.statistics}
    if 0 in outputs[operator.results[0]].shape:
        return outputs, None
    if shape_log.is_on():
        shape_log.note(operator.recorded(metas, settings))
    return outputs, operator.plan_forward(metas, settings, context) if context.backend.has_kernels else None


def _launch_forward(
    operator: RowOperator, plan: RowPlan, operands: Record, settings: Settings, results: Tensors
) -> None:
    operands, written = with_copies(operands, plan.copies), results
    if plan.is_staged:
        written = {name: result.new_empty(result.shape) for name, result in results.items()}
    launch(plan, *operator.forward_pointers(operands, written, settings))
    operator.finish_forward(operands, written)
    if plan.is_staged:
        for name, result in results.items():
            result.copy_(written[name])


@replanning
def forward(
    operator: RowOperator, operands: Record, settings: Settings, with_stats: bool, out: Tensor | None = None
) -> dict[str, Tensor]:
    """Returns the results in their order. `out`, if given, is contiguous and shares memory with no operand."""
    lead = operands[0]
    context = context_for(lead.device)
    try:
        operands, description = read(operator.labels_in_order, operands, context.executor)
    except (RuntimeError, ArgumentError):  # sparse and nested tensors have no strides, and deserve their own message
        operator.check_types(operands)
        raise
    outputs, plan = _plan_forward(operator, description, settings, with_stats, context)
    results = {}
    for name, output in outputs.items():
        if name == "out" and out is not None:
            results[name] = out
        else:
            results[name] = operator.new_result(lead, output)
            context.executor.prepare_output(results[name])

    if plan is not None:
        _launch_forward(operator, plan, operands, settings, results)
    elif results[operator.results[0]].numel() == 0:
        for result in results.values():
            result.zero_()
    elif announce_torch(operator.forward_kernel):
        values = operator.formula(operands, settings)
        for name, result in results.items():
            result.copy_(values[name])
    return results


def incoming(inputs: Record) -> Tensor:
    """Returns the gradient of the first result that has one."""
    for tensor in inputs:
        if tensor is not None:
            return tensor
    raise ArgumentError("a backward needs the gradient of a result")


@functools.lru_cache(maxsize=1024)
def _plan_backward(
    operator: RowOperator,
    description: Description,
    gradients: tuple[tuple[str, Output], ...],
    settings: Settings,
    context: LaunchContext,
) -> RowPlan | None:
    """Returns None for empty input, and on the torch backend."""
    metas, wanted = operator.backward_inputs._make(description.metas), dict(gradients)
    operator.check_backward(metas, wanted, settings)
    if 0 in incoming(metas).shape or not context.backend.has_kernels:
        return None
    if shape_log.is_on() and (call := operator.recorded_backward(metas, wanted, settings)):
        shape_log.note(call)
    plan = operator.plan_backward(metas, wanted, settings, context)
    # The kernels take no strides for the statistics, which a hook on saved tensors may have laid out anew.
    scattered = {
        name: Copy(meta.shape, meta.shape, meta.dtype)
        for name, meta in given(metas).items()
        if name in operator.statistics and not is_contiguous(meta)
    }
    return dataclasses.replace(plan, copies={**plan.copies, **scattered})


def _launch_backward(
    operator: RowOperator, plan: RowPlan, inputs: Record, wanted: Outputs, settings: Settings, lead: Tensor
) -> dict[str, Tensor]:
    reductions, totals, destinations = plan.reductions, {}, {}
    sum_pointers: list[Tensor | None] = []
    for name, gradient in wanted.items():
        reduction = reductions.get(name)
        total = gradient if reduction is None else reduction.total
        totals[name] = destinations[name] = total.allocate(lead)
        plan.context.executor.prepare_output(totals[name])
        if reduction is not None and reduction.partials:
            destinations[name] = lead.new_empty(*reduction.partials, dtype=torch.float32)
            sum_pointers += [destinations[name], totals[name]]
    inputs = with_copies(inputs, plan.copies)
    launch(plan, *operator.backward_pointers(inputs, destinations, settings))
    if plan.column_sums is not None:
        unused_slots = [None] * (2 * SUM_SLOTS - len(sum_pointers))
        launch(plan.column_sums, *sum_pointers, *unused_slots)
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
    inputs, description = read(inputs._fields, inputs, context.executor)
    plan = _plan_backward(operator, description, tuple(wanted.items()), settings, context)
    if plan is not None:
        return _launch_backward(operator, plan, inputs, wanted, settings, lead)

    gradients = {name: lead.new_zeros(output.shape, dtype=output.dtype) for name, output in wanted.items()}
    if lead.numel() and announce_torch(operator.backward_kernel):
        values = operator.gradient_formula(inputs, wanted, settings)
        for name, gradient in gradients.items():
            gradient.copy_(values[name])
    return gradients
