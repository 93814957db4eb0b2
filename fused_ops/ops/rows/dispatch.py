"""The row operators as torch.library ops with autograd, and the way from a public function to them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.ops.registration import is_unobserved, refuse_forward_mode, register, register_autograd
from fused_ops.ops.rows.backward import INPUTS, Request, backward, gradient_types
from fused_ops.ops.rows.forward import allocate, forward
from fused_ops.ops.rows.operators import (
    BRANCH,
    GATE,
    GATED_RESIDUAL,
    OPERATORS,
    RESULTS,
    SCALE,
    SLOTS,
    RowOperator,
    X,
    check_metas,
    check_types,
    metas_of,
)


def _unpack_backward(name: str, *arguments: Any) -> tuple[RowOperator, Sequence[Any], Request]:
    *inputs, wanted, branch_dtype, shift_shape, shift_dtype = arguments
    shape = None if shift_shape is None else tuple(shift_shape)
    return OPERATORS[name], inputs, Request(tuple(wanted), branch_dtype, shape, shift_dtype)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    operator, inputs, request = _unpack_backward(*arguments)
    lead = next(tensor for tensor in inputs if tensor is not None)
    types = gradient_types(operator, metas_of(inputs), request)
    return [lead.new_empty(shape, dtype=dtype) for shape, dtype in types.values()]


def _refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError("fused_ops operators have no second derivative; use the plain PyTorch expression for that")


_BACKWARD_OP = register(
    f"_rows_backward(str name, {', '.join(f'Tensor? {name}' for name in INPUTS)}, "
    "bool[] wanted, ScalarType? branch_dtype, SymInt[]? shift_shape, ScalarType? shift_dtype) -> Tensor[]",
    lambda *arguments: backward(*_unpack_backward(*arguments)),
    _fake_backward,
)
register_autograd(_BACKWARD_OP, _refuse_second_derivative)


def _save(ctx: Any, operator: RowOperator, operands: Sequence[Any], results: Sequence[Tensor]) -> None:
    """Keeps only what the wanted gradients need."""
    x, branch, gate, scale, shift, weight, bias = operands
    named = dict(zip(operator.results, results, strict=True))
    wanted = tuple([tensor is not None and tensor.requires_grad for tensor in operands])
    normalised = named.get("summed", x) if operator.norm or wanted[SCALE] else None
    mean, rstd = named.get("mean"), named.get("rstd")
    ctx.save_for_backward(normalised, branch if wanted[GATE] else None, gate, scale, weight, bias, mean, rstd)
    ctx.mark_non_differentiable(*[statistic for statistic in (mean, rstd) if statistic is not None])
    ctx.set_materialize_grads(False)
    ctx.operator = operator
    shift_type = (None, None) if shift is None else (tuple(shift.shape), shift.dtype)
    ctx.request = Request(wanted, None if branch is None else branch.dtype, *shift_type)


def _gradients(ctx: Any, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    """By slot."""
    operator, request = ctx.operator, ctx.request
    named = dict(zip(operator.results, incoming, strict=True))
    d_out, d_summed = named.get("out"), named.get("summed")
    saved = ctx.saved_tensors
    gradients: list[Tensor | None] = [None] * len(SLOTS)
    if d_out is None:
        if d_summed is None:
            return gradients
        # Only the sum was used. Its gradient is the residual's as it stands.
        gradients[X] = d_summed if request.wanted[X] else None
        operator, saved = GATED_RESIDUAL, (None, *saved[BRANCH:SCALE], *[None] * 5)
        request = Request((False, *request.wanted[BRANCH:SCALE], *[False] * 4), request.branch_dtype, None, None)
    if any(request.wanted):
        inputs = (d_out, d_summed, *saved)
        if not torch.is_grad_enabled() and is_unobserved(inputs):
            computed = iter(backward(operator, inputs, request))
        else:
            computed = iter(_BACKWARD_OP(operator.name, *inputs, *request))
        gradients = [next(computed) if flag else kept for flag, kept in zip(request.wanted, gradients, strict=True)]
    return gradients


def _present(results: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple([result for result in results if result is not None])


class _EagerFunction(torch.autograd.Function):
    """The registered ops' autograd, without the dispatcher's cost."""

    @staticmethod
    def forward(ctx: Any, operator: RowOperator, eps: float, *operands: Tensor | None) -> tuple[Tensor, ...]:
        results = _present(forward(operator, operands, eps, True))
        _save(ctx, operator, operands, results)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, incoming)


def _register(operator: RowOperator) -> Any:
    def by_slot(arguments: Sequence[Any]) -> list[Any]:
        given = dict(zip(operator.slots, arguments, strict=False))
        return [given.get(slot) for slot in range(len(SLOTS))]

    def returned(results: Sequence[Tensor | None]) -> Any:
        return _present(results) if len(operator.results) > 1 else _present(results)[0]

    def implementation(*arguments: Any) -> Any:
        return returned(forward(operator, by_slot(arguments), arguments[-1] if operator.norm else 0.0, True))

    def fake(*arguments: Any) -> Any:
        check_metas(operator, metas_of(by_slot(arguments)))
        return returned(allocate(operator, arguments[0], True))

    def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save(ctx, operator, by_slot(inputs), output if len(operator.results) > 1 else (output,))

    def gradients(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        by_slots = _gradients(ctx, incoming)
        return *(by_slots[slot] for slot in operator.slots), *[None] * bool(operator.norm)

    parameters = [
        f"Tensor{'?' * (position >= operator.required)} {operator.names[slot]}"
        for position, slot in enumerate(operator.slots)
    ] + ["float eps"] * bool(operator.norm)
    returns = ", ".join("Tensor" for name in RESULTS if name in operator.results)
    op = register(f"{operator.name}({', '.join(parameters)}) -> ({returns})", implementation, fake)
    register_autograd(op, gradients, setup)
    return op


_OPS = {name: _register(operator) for name, operator in OPERATORS.items()}


def needs_gradient(operands: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any([tensor is not None and tensor.requires_grad for tensor in operands])  # noqa: C419


def call(operator: RowOperator, operands: Sequence[Any], eps: float = 0.0, with_stats: bool = False) -> Sequence[Any]:
    """The operator's results. Without `with_stats`, the statistics at their end may be left out."""
    refuse_forward_mode(operands)
    if is_unobserved(operands):
        for slot in operator.slots[: operator.required]:
            if operands[slot] is None:
                check_types(operator, operands)
        if needs_gradient(operands):
            return _EagerFunction.apply(operator, eps, *operands)
        return _present(forward(operator, operands, eps, with_stats))
    check_types(operator, operands)
    results = _OPS[operator.name](*[operands[slot] for slot in operator.slots], *[eps] * bool(operator.norm))
    return results if len(operator.results) > 1 else (results,)
