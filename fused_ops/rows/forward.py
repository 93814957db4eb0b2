"""Runs the forward of any row operator."""

import functools
from typing import NamedTuple

from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.rows.operator import Launches, RowOperator, Tensors
from fused_ops.rows.records import MetasKey, Outputs, Record, Settings, key_of, metas_in
from fused_ops.rows.views import with_copies
from fused_ops.runtime import memory, shape_log
from fused_ops.runtime.launch import announce_torch, launch, replanning
from fused_ops.runtime.plans import LaunchContext
from fused_ops.runtime.scope import context_for


class _ForwardPlan(NamedTuple):
    outputs: Outputs
    is_empty: bool
    launches: Launches | None  # None for empty input, and on the torch backend


@functools.lru_cache(maxsize=1024)
def _plan(
    operator: RowOperator, key: MetasKey, settings: Settings, with_stats: bool, context: LaunchContext
) -> _ForwardPlan:
    metas = operator.operands._make(metas_in(key))
    outputs = operator.outputs(metas, settings)
    outputs = {name: output for name, output in outputs.items() if with_stats or name not in operator.statistics}
    if 0 in outputs[operator.results[0]].shape:
        return _ForwardPlan(outputs, is_empty=True, launches=None)
    if shape_log.is_on():
        shape_log.note(operator.recorded(metas, settings))
    launches = operator.plan_forward(metas, settings, context) if context.backend.has_kernels else None
    return _ForwardPlan(outputs, is_empty=False, launches=launches)


def _run_kernel(
    operator: RowOperator, launches: Launches, operands: Record, settings: Settings, results: Tensors
) -> None:
    operands, written = with_copies(operands, launches.copies), results
    if launches.is_staged:
        written = {name: result.new_empty(result.shape) for name, result in results.items()}
    launch(launches.main, *operator.forward_pointers(operands, written, settings))
    operator.finish_forward(operands, written)
    if launches.is_staged:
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
        operands = memory.all_readable(operator.labels_in_order, operands, context.executor)
        key = key_of(operands)
    except (RuntimeError, ArgumentError):  # sparse and nested tensors have no strides, and deserve their own message
        operator.check_types(operands)
        raise
    plan = _plan(operator, key, settings, with_stats, context)
    results = {}
    for name, output in plan.outputs.items():
        if name == "out" and out is not None:
            results[name] = out
        else:
            results[name] = operator.new_result(lead, output)
            context.executor.prepare_output(results[name])

    if plan.launches is not None:
        _run_kernel(operator, plan.launches, operands, settings, results)
    elif plan.is_empty:
        for result in results.values():
            result.zero_()
    elif announce_torch(operator.forward_kernel):
        values = operator.formula(operands, settings)
        for name, result in results.items():
            result.copy_(values[name])
    return results
