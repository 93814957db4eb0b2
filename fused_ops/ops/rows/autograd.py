"""What a row operator saves for its backward, and the op that computes its gradients."""

from typing import Any

import torch
from torch import Tensor

from fused_ops.ops.registration import is_unobserved, register, register_autograd
from fused_ops.ops.rows import formula
from fused_ops.ops.rows.backward import Request, backward, wanted_operands
from fused_ops.ops.rows.operators import GATED_RESIDUAL, OPERATORS, RowOperator
from fused_ops.ops.rows.records import BackwardInputs, Gradients, Operands, Results, metas_of

_Context = Any  # autograd's, which takes any attribute


def _unpacked(name: str, *arguments: Any) -> tuple[RowOperator, BackwardInputs[Tensor], Request]:
    *inputs, flags, branch_dtype, shift_shape, shift_dtype = arguments
    request = Request(
        wanted=tuple([field for field, flag in zip(Operands._fields, flags, strict=True) if flag]),
        branch_dtype=branch_dtype,
        shift_shape=None if shift_shape is None else tuple(shift_shape),
        shift_dtype=shift_dtype,
    )
    return OPERATORS[name], BackwardInputs._make(inputs), request


def _implementation(*arguments: Any) -> list[Tensor]:
    return list(backward(*_unpacked(*arguments)).values())


def _fake(*arguments: Any) -> list[Tensor]:
    operator, inputs, request = _unpacked(*arguments)
    wanted = wanted_operands(operator, BackwardInputs._make(metas_of(inputs)), request)
    return [inputs.incoming().new_empty(meta.shape, dtype=meta.dtype) for meta in wanted.values()]


def _refuse_second_derivative(*_: object) -> None:
    raise RuntimeError("fused_ops operators have no second derivative; use the plain PyTorch expression for that")


_BACKWARD_OP = register(
    f"_rows_backward(str name, {', '.join(f'Tensor? {name}' for name in BackwardInputs._fields)}, "
    "bool[] wanted, ScalarType? branch_dtype, SymInt[]? shift_shape, ScalarType? shift_dtype) -> Tensor[]",
    _implementation,
    _fake,
)
register_autograd(_BACKWARD_OP, _refuse_second_derivative)


def save(ctx: _Context, operator: RowOperator, operands: Operands[Tensor], results: Results) -> None:
    """Keeps only what the wanted gradients need."""
    wanted = tuple([name for name, tensor in operands.given().items() if tensor.requires_grad])
    normalised = operands.x if results.summed is None else results.summed
    saved = BackwardInputs(
        x=normalised if operator.norm or "scale" in wanted else None,
        branch=operands.branch if "gate" in wanted else None,
        gate=operands.gate,
        scale=operands.scale,
        weight=operands.weight,
        bias=operands.bias,
        mean=results.mean,
        rstd=results.rstd,
    )
    ctx.save_for_backward(*saved)
    ctx.mark_non_differentiable(*[statistic for statistic in (results.mean, results.rstd) if statistic is not None])
    ctx.set_materialize_grads(False)
    ctx.operator = operator
    ctx.has_second_derivative = False
    ctx.request = Request(
        wanted=wanted,
        branch_dtype=None if operands.branch is None else operands.branch.dtype,
        shift_shape=None if operands.shift is None else tuple(operands.shift.shape),
        shift_dtype=None if operands.shift is None else operands.shift.dtype,
    )


def _by_formula(operator: RowOperator, inputs: BackwardInputs[Tensor], request: Request) -> Gradients:
    wanted = wanted_operands(operator, BackwardInputs._make(metas_of(inputs)), request)
    return Gradients(**formula.backward(operator.norm, inputs, wanted))


def _is_batched(gradient: Tensor | None) -> bool:
    """Whether vmap has given the gradient a hidden dimension, as in `jacobian(..., vectorize=True)`."""
    functorch = torch._C._functorch
    return gradient is not None and (
        functorch.is_legacy_batchedtensor(gradient) or functorch.is_batchedtensor(gradient)
    )


def _compute(ctx: _Context, operator: RowOperator, inputs: BackwardInputs[Tensor], request: Request) -> Gradients:
    if not request.wanted:
        return Gradients()
    if torch.is_grad_enabled() and ctx.has_second_derivative:
        if inputs.x is not None:  # The saved statistics do not lead back to x.
            mean, rstd = formula.statistics(operator.norm, ctx.eps, inputs.x)
            inputs = inputs._replace(mean=mean, rstd=rstd)
        return _by_formula(operator, inputs, request)
    if _is_batched(inputs.d_out) or _is_batched(inputs.d_summed):
        if torch.is_grad_enabled():
            _refuse_second_derivative()
        return _by_formula(operator, inputs, request)
    if not torch.is_grad_enabled() and is_unobserved(inputs):
        return Gradients(**backward(operator, inputs, request))
    flags = [name in request.wanted for name in Operands._fields]
    computed = _BACKWARD_OP(
        operator.name, *inputs, flags, request.branch_dtype, request.shift_shape, request.shift_dtype
    )
    return Gradients(**dict(zip(request.wanted, computed, strict=True)))


def gradients(ctx: _Context, incoming: Results) -> Gradients:
    """`incoming` holds the results' gradients."""
    request: Request = ctx.request
    saved: BackwardInputs[Tensor] = BackwardInputs._make(ctx.saved_tensors)
    if incoming.out is not None:
        return _compute(ctx, ctx.operator, saved._replace(d_out=incoming.out, d_summed=incoming.summed), request)
    if incoming.summed is None:
        return Gradients()
    # Only the sum was used. Its gradient is the residual's as it stands.
    inputs = BackwardInputs(d_summed=incoming.summed, branch=saved.branch, gate=saved.gate)
    of_the_branch = Request(
        tuple([name for name in ("branch", "gate") if name in request.wanted]), request.branch_dtype
    )
    return _compute(ctx, GATED_RESIDUAL, inputs, of_the_branch)._replace(
        x=incoming.summed if "x" in request.wanted else None
    )
