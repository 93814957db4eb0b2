"""A row operator as torch.library ops with their autograd, and the way from a public function to those."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.rows.launching import backward, forward, incoming
from fused_ops.rows.operands import Output, Outputs, Record, Settings, metas_of
from fused_ops.rows.operator import RowOperator, Tensors
from fused_ops.runtime.registration import (
    Op,
    constant,
    is_unobserved,
    needs_gradient,
    refuse_forward_mode,
    register,
    register_autograd,
)

_Context = Any  # autograd's, which takes any attribute


def _refuse_second_derivative(*_: object) -> None:
    raise RuntimeError("fused_ops operators have no second derivative; use the plain PyTorch expression for that")


def _register_backward(operator: RowOperator) -> None:
    """Defines the backward's op, which takes the inputs, each wanted gradient's shape and dtype, and the settings."""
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
        return [output.allocate(incoming(tensors)) for output in wanted.values()]

    parameters = [f"Tensor? {name}" for name in inputs]
    parameters += [f"SymInt[]? {name}_shape, ScalarType? {name}_dtype" for name in operator.arguments]
    schema = f"_{operator.name}_backward({', '.join([*parameters, *operator.settings])}) -> Tensor[]"
    register_autograd(register(schema, implementation, fake), _refuse_second_derivative)


def _through_the_op(operator: RowOperator, inputs: Record, wanted: Outputs, settings: Settings) -> Tensors:
    described = [field for name in operator.arguments for field in wanted.get(name, (None, None))]
    computed = getattr(torch.ops.fused_ops, f"_{operator.name}_backward").default(*inputs, *described, *settings)
    return dict(zip([name for name in operator.arguments if name in wanted], computed, strict=True))


def _save(ctx: _Context, operator: RowOperator, operands: Record, results: Tensors, settings: Settings) -> None:
    ctx.operator, ctx.settings, ctx.has_second_derivative = operator, settings, False
    ctx.wanted = {
        name: Output(tensor.shape, tensor.dtype)
        for name, tensor in zip(operands._fields, operands, strict=True)
        if tensor is not None and tensor.requires_grad
    }
    ctx.save_for_backward(*operator.saved(operands, results, ctx.wanted))
    ctx.set_materialize_grads(False)


def _compute(ctx: _Context, is_batched: bool, operator: RowOperator, inputs: Record, wanted: Outputs) -> Tensors:
    """Computes the wanted gradients: directly, through the op, or by the formula."""
    settings, builds_a_graph = ctx.settings if operator.settings else (), torch.is_grad_enabled()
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


def _any_is_batched(gradients: Sequence[Tensor | None]) -> bool:
    """Returns whether vmap has given a gradient a hidden dimension, as in `jacobian(..., vectorize=True)`."""
    for gradient in gradients:  # noqa: SIM110 (a generator takes longer)
        if gradient is not None and torch_internals.is_batched(gradient):
            return True
    return False


def _gradients(ctx: _Context, of_results: Sequence[Tensor | None]) -> Tensors:
    """Returns the wanted gradients by their operands' names."""
    operator: RowOperator = ctx.operator
    inputs = operator.with_incoming(ctx.saved_tensors, of_results)
    return operator.gradients(inputs, ctx.wanted, functools.partial(_compute, ctx, _any_is_batched(of_results)))


_Operator = TypeVar("_Operator", bound=RowOperator)
_OPS: dict[str, Op] = {}
_Options = tuple[
    RowOperator, Settings, bool, bool
]  # the other arguments of `call`, as one input for autograd to pass over


class _EagerFunction(torch.autograd.Function):
    """Gives the registered ops' autograd, without the dispatcher's cost."""

    @staticmethod
    def forward(ctx: Any, options: _Options, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        operator, settings, with_stats, has_second_derivative = options
        operands = operator.operands._make(tensors)
        operator.check_constants(operands)
        results = forward(operator, operands, settings, with_stats=True)
        _save(ctx, operator, operands, results, settings)
        ctx.has_second_derivative = has_second_derivative
        if not with_stats:  # autograd takes time over each result
            return tuple(results.values())[: len(operator.differentiable_results)]
        ctx.mark_non_differentiable(*[results[name] for name in operator.statistics])
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *map(_gradients(ctx, of_results).get, ctx.operator.operands._fields)


def _schema(operator: RowOperator) -> str:
    tensors = [
        f"{'Tensor' if name in operator.required else 'Tensor?'} {operator.labels[name]}" for name in operator.arguments
    ]
    results = ", ".join("Tensor" for _ in operator.results)
    return f"{operator.name}({', '.join([*tensors, *operator.settings])}) -> ({results})"


def register_operator(operator: _Operator, with_backward: bool = True) -> _Operator:
    """Defines the operator's op, which takes its arguments and then its settings. A lone result is not in a tuple.

    An operator whose `gradients` are all another's needs no op for its backward.
    """
    has_one_result = len(operator.results) == 1

    def returned(results: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
        return results[0] if has_one_result else tuple(results)

    def implementation(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        return returned(list(forward(operator, *operator.unpacked(arguments), with_stats=True).values()))

    def fake(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        operands, settings = operator.unpacked(arguments)
        outputs = operator.outputs(operator.operands._make(metas_of(operands)), settings)
        return returned([operator.new_result(operands[0], output) for output in outputs.values()])

    def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        operands, settings = operator.unpacked(inputs)
        operator.check_constants(operands)
        results = dict(zip(operator.results, (output,) if has_one_result else output, strict=True))
        _save(ctx, operator, operands, results, settings)
        ctx.mark_non_differentiable(*[results[name] for name in operator.statistics])

    def backward(ctx: Any, *of_results: Tensor | None) -> tuple[Tensor | None, ...]:
        return *map(_gradients(ctx, of_results).get, operator.arguments), *[None] * len(operator.settings)

    _OPS[operator.name] = register(_schema(operator), implementation, fake)
    register_autograd(_OPS[operator.name], backward, setup)
    if with_backward:
        _register_backward(operator)
    return operator


def call(
    operator: RowOperator,
    operands: Record,
    settings: Settings = (),
    with_stats: bool = False,
    has_second_derivative: bool = False,
) -> Sequence[Tensor]:
    """Returns the operator's `results`. Without `with_stats`, the statistics at their end may be left out.

    With `has_second_derivative`, an eager backward that builds a graph runs the plain formula, at its cost in memory.
    """
    refuse_forward_mode(operands)
    if is_unobserved(operands):
        for name in operator.required:
            if getattr(operands, name) is None:
                operator.check_types(operands)
        if needs_gradient(operands):
            return _EagerFunction.apply((operator, settings, with_stats, has_second_derivative), *operands)
        return tuple(forward(operator, operands, settings, with_stats).values())
    operator.check_types(operands)
    tensors = [getattr(operands, name) for name in operator.arguments]
    fixed = [constant(value) if isinstance(value, float) else value for value in settings]
    results = _OPS[operator.name](*tensors, *fixed)
    return results if len(operator.results) > 1 else (results,)
