"""The row operators as torch.library ops, and the way from a public function to them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.ops.registration import Op, constant, is_unobserved, refuse_forward_mode, register, register_autograd
from fused_ops.ops.rows import autograd
from fused_ops.ops.rows.forward import allocate, forward
from fused_ops.ops.rows.operators import OPERATORS, RowOperator, check_metas, check_types
from fused_ops.ops.rows.records import Operands, Results, metas_of


def present(results: Results) -> tuple[Tensor, ...]:
    """In the order of the operator's `results`."""
    return tuple([result for result in results if result is not None])


def _by_name(operator: RowOperator, results: Sequence[Tensor | None]) -> Results:
    return Results(**dict(zip(operator.results, results, strict=True)))


class _EagerFunction(torch.autograd.Function):
    """The registered ops' autograd, without the dispatcher's cost."""

    @staticmethod
    def forward(
        ctx: Any, operator: RowOperator, eps: float, has_second_derivative: bool, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        operands: Operands[Tensor] = Operands._make(tensors)
        results = forward(operator, operands, eps, with_stats=True)
        autograd.save(ctx, operator, operands, results)
        ctx.eps, ctx.has_second_derivative = eps, has_second_derivative
        return present(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *autograd.gradients(ctx, _by_name(ctx.operator, incoming))


def _schema(operator: RowOperator) -> str:
    parameters = [
        f"{'Tensor' if name in operator.required else 'Tensor?'} {operator.labels[name]}" for name in operator.arguments
    ]
    if operator.norm:
        parameters.append("float eps")
    return f"{operator.name}({', '.join(parameters)}) -> ({', '.join('Tensor' for _ in operator.results)})"


def _register(operator: RowOperator) -> Op:
    """The op takes the operator's arguments, and then a norm's eps. A lone result is not in a tuple."""
    has_one_result = len(operator.results) == 1

    def operands_of(arguments: Sequence[Any]) -> Operands[Tensor]:
        return Operands(**dict(zip(operator.arguments, arguments, strict=False)))

    def returned(results: Results) -> Tensor | tuple[Tensor, ...]:
        return present(results)[0] if has_one_result else present(results)

    def implementation(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        eps = arguments[-1] if operator.norm else 0.0
        return returned(forward(operator, operands_of(arguments), eps, with_stats=True))

    def fake(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        operands = operands_of(arguments)
        check_metas(operator, Operands._make(metas_of(operands)))
        return returned(allocate(operator, operands.x, with_stats=True))

    def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        autograd.save(ctx, operator, operands_of(inputs), _by_name(operator, (output,) if has_one_result else output))

    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = autograd.gradients(ctx, _by_name(operator, incoming))
        by_argument = tuple(getattr(gradients, name) for name in operator.arguments)
        return (*by_argument, None) if operator.norm else by_argument

    op = register(_schema(operator), implementation, fake)
    register_autograd(op, backward, setup)
    return op


_OPS = {name: _register(operator) for name, operator in OPERATORS.items()}


def needs_gradient(operands: Operands[Tensor]) -> bool:
    for tensor in operands:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def call(
    operator: RowOperator,
    operands: Operands[Tensor],
    eps: float = 0.0,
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
                check_types(operator, operands)
        if needs_gradient(operands):
            return _EagerFunction.apply(operator, eps, has_second_derivative, *operands)
        return present(forward(operator, operands, eps, with_stats))
    check_types(operator, operands)
    tensors = [getattr(operands, name) for name in operator.arguments]
    results = _OPS[operator.name](*tensors, constant(eps)) if operator.norm else _OPS[operator.name](*tensors)
    return results if len(operator.results) > 1 else (results,)
