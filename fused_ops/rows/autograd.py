"""What autograd calls for a row operator, and the op that computes its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.rows.backward import backward, incoming
from fused_ops.rows.operator import RowOperator, Tensors
from fused_ops.rows.records import Output, Outputs, Record, Settings, given, metas_of
from fused_ops.runtime.registration import is_unobserved, register, register_autograd

_Context = Any  # autograd's, which takes any attribute


def _refuse_second_derivative(*_: object) -> None:
    raise RuntimeError("fused_ops operators have no second derivative; use the plain PyTorch expression for that")


def register_backward(operator: RowOperator) -> None:
    """Its op takes the inputs, then a shape and a dtype for each wanted gradient, and then the settings."""
    inputs = operator.backward_inputs._fields
    settings_at = len(inputs) + 2 * len(operator.arguments)

    def unpacked(arguments: Sequence[Any]) -> tuple[Record, Outputs, Settings]:
        shapes, dtypes = arguments[len(inputs) : settings_at : 2], arguments[len(inputs) + 1 : settings_at : 2]
        described = zip(operator.arguments, shapes, dtypes, strict=True)
        wanted = {name: Output(tuple(shape), dtype) for name, shape, dtype in described if shape is not None}
        return operator.backward_inputs._make(arguments[: len(inputs)]), wanted, tuple(arguments[settings_at:])

    def implementation(*arguments: Any) -> list[Tensor]:
        return list(backward(operator, *unpacked(arguments)).values())

    def fake(*arguments: Any) -> list[Tensor]:
        tensors, wanted, settings = unpacked(arguments)
        operator.check_backward(operator.backward_inputs._make(metas_of(tensors)), wanted, settings)
        return [incoming(tensors).new_empty(output.shape, dtype=output.dtype) for output in wanted.values()]

    parameters = [f"Tensor? {name}" for name in inputs]
    parameters += [f"SymInt[]? {name}_shape, ScalarType? {name}_dtype" for name in operator.arguments]
    schema = f"_{operator.name}_backward({', '.join([*parameters, *operator.settings])}) -> Tensor[]"
    register_autograd(register(schema, implementation, fake), _refuse_second_derivative)


def _through_the_op(operator: RowOperator, inputs: Record, wanted: Outputs, settings: Settings) -> Tensors:
    described = [field for name in operator.arguments for field in wanted.get(name, (None, None))]
    computed = getattr(torch.ops.fused_ops, f"_{operator.name}_backward").default(*inputs, *described, *settings)
    return dict(zip([name for name in operator.arguments if name in wanted], computed, strict=True))


def save(ctx: _Context, operator: RowOperator, operands: Record, results: Tensors, settings: Settings) -> None:
    ctx.operator, ctx.settings, ctx.has_second_derivative = operator, settings, False
    ctx.wanted = {name: Output(one.shape, one.dtype) for name, one in given(operands).items() if one.requires_grad}
    ctx.save_for_backward(*operator.saved(operands, results, ctx.wanted))
    ctx.mark_non_differentiable(*[results[name] for name in operator.statistics])
    ctx.set_materialize_grads(False)


def _is_batched(gradient: Tensor | None) -> bool:
    """Returns whether vmap has given the gradient a hidden dimension, as in `jacobian(..., vectorize=True)`."""
    return gradient is not None and torch_internals.is_batched(gradient)


def gradients(ctx: _Context, of_results: Sequence[Tensor | None]) -> Tensors:
    """Returns the wanted gradients by their operands' names."""
    builds_a_graph, is_batched = torch.is_grad_enabled(), any(map(_is_batched, of_results))

    def compute(operator: RowOperator, inputs: Record, wanted: Outputs) -> Tensors:
        settings = ctx.settings if operator.settings else ()
        if not wanted:
            return {}
        if builds_a_graph and is_batched and not ctx.has_second_derivative:
            _refuse_second_derivative()
        if is_batched or (builds_a_graph and ctx.has_second_derivative):
            values = operator.gradient_formula(inputs, wanted, settings)
            return {name: values[name].to(output.dtype) for name, output in wanted.items()}
        if not builds_a_graph and is_unobserved(inputs):
            return backward(operator, inputs, wanted, settings)
        return _through_the_op(operator, inputs, wanted, settings)

    operator: RowOperator = ctx.operator
    named = zip(operator.results, of_results, strict=True)
    used = {f"d_{name}": gradient for name, gradient in named if name not in operator.statistics}
    return operator.gradients(operator.backward_inputs._make(ctx.saved_tensors)._replace(**used), ctx.wanted, compute)
