"""A row operator as a torch.library op, and the way from a public function to it."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_ops.rows import autograd
from fused_ops.rows.forward import forward
from fused_ops.rows.operator import RowOperator
from fused_ops.rows.records import Record, Settings, metas_of
from fused_ops.runtime.registration import (
    Op,
    constant,
    is_unobserved,
    refuse_forward_mode,
    register,
    register_autograd,
)

_Operator = TypeVar("_Operator", bound=RowOperator)
_OPS: dict[str, Op] = {}


class _EagerFunction(torch.autograd.Function):
    """Gives the registered ops' autograd, without the dispatcher's cost."""

    @staticmethod
    def forward(
        ctx: Any, operator: RowOperator, settings: Settings, has_second_derivative: bool, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        operands = operator.operands._make(tensors)
        operator.check_constants(operands)
        results = forward(operator, operands, settings, with_stats=True)
        autograd.save(ctx, operator, operands, results, settings)
        ctx.has_second_derivative = has_second_derivative
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *map(autograd.gradients(ctx, of_results).get, ctx.operator.operands._fields)


def _schema(operator: RowOperator) -> str:
    tensors = [
        f"{'Tensor' if name in operator.required else 'Tensor?'} {operator.labels[name]}" for name in operator.arguments
    ]
    results = ", ".join("Tensor" for _ in operator.results)
    return f"{operator.name}({', '.join([*tensors, *operator.settings])}) -> ({results})"


def register_operator(operator: _Operator, with_backward: bool = True) -> _Operator:
    """Its op takes the operator's arguments, and then its settings. A lone result is not in a tuple.

    An operator whose `gradients` are all another's needs no op for its backward.
    """
    has_one_result, tensor_count = len(operator.results) == 1, len(operator.arguments)

    def unpacked(arguments: Sequence[Any]) -> tuple[Record, Settings]:
        operands = operator.operands(**dict(zip(operator.arguments, arguments, strict=False)))
        return operands, tuple(arguments[tensor_count:])

    def returned(results: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
        return results[0] if has_one_result else tuple(results)

    def implementation(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        return returned(list(forward(operator, *unpacked(arguments), with_stats=True).values()))

    def fake(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        operands, settings = unpacked(arguments)
        outputs = operator.outputs(operator.operands._make(metas_of(operands)), settings)
        return returned([operator.new_result(operands[0], output) for output in outputs.values()])

    def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        operands, settings = unpacked(inputs)
        operator.check_constants(operands)
        results = dict(zip(operator.results, (output,) if has_one_result else output, strict=True))
        autograd.save(ctx, operator, operands, results, settings)

    def backward(ctx: Any, *of_results: Tensor | None) -> tuple[Tensor | None, ...]:
        return *map(autograd.gradients(ctx, of_results).get, operator.arguments), *[None] * len(operator.settings)

    _OPS[operator.name] = register(_schema(operator), implementation, fake)
    register_autograd(_OPS[operator.name], backward, setup)
    if with_backward:
        autograd.register_backward(operator)
    return operator


def needs_gradient(operands: Record) -> bool:
    for tensor in operands:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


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
            return _EagerFunction.apply(operator, settings, has_second_derivative, *operands)
        return tuple(forward(operator, operands, settings, with_stats).values())
    operator.check_types(operands)
    tensors = [getattr(operands, name) for name in operator.arguments]
    fixed = [constant(value) if isinstance(value, float) else value for value in settings]
    results = _OPS[operator.name](*tensors, *fixed)
    return results if len(operator.results) > 1 else (results,)
