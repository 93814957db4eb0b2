"""Takes linear layers through autograd, and through the three ops that a tracer or a mode sees in their place."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.ops.linear import products
from fused_ops.ops.linear.products import Operands, Settings
from fused_ops.runtime.registration import is_unobserved, refuse_forward_mode, register

_ARGUMENTS = (
    "Tensor x, Tensor[] weights, Tensor?[] weight_scales, Tensor?[] biases, Tensor?[] downs, Tensor?[] lows, "
    "Tensor[] ups, int[] blocks, int[] owners, float[] scales"
)
_OPERANDS, _SETTINGS = slice(len(Operands._fields)), slice(len(Operands._fields), -1)
_NO_CONTEXT = contextlib.nullcontext()


def product_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype that a product with x runs in: autocast's, or else x's own."""
    # The meta device has no autocast. torch 2.7 cannot trace `is_autocast_available`, which would say so.
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def _in_its_own_dtype(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Backward may run under another autocast than forward did."""
    return _NO_CONTEXT if product_dtype(x) == x.dtype else torch.autocast(x.device.type, enabled=False)


def _project(x: Tensor, downs: Sequence[Tensor | None]) -> Tensor:
    with _in_its_own_dtype(x):
        return products.project(x, downs)


def _fake_project(x: Tensor, downs: Sequence[Tensor | None]) -> Tensor:
    return x.new_empty((x.shape[0], sum(down.shape[0] for down in downs if down is not None)))


def _forward(projected: Tensor, *arguments: Any) -> list[Tensor]:
    """Returns the results of the layers that the last argument lists."""
    operands = Operands(*arguments[_OPERANDS])
    with _in_its_own_dtype(operands.x):
        return products.results(operands, Settings(*arguments[_SETTINGS]), projected, arguments[-1])


def _fake_forward(projected: Tensor, *arguments: Any) -> list[Tensor]:
    weights = Operands(*arguments[_OPERANDS]).weights
    return [projected.new_empty((projected.shape[0], weights[layer].shape[0])) for layer in arguments[-1]]


def _backward(projected: Tensor, d_results: Sequence[Tensor | None], *arguments: Any) -> list[Tensor]:
    """Returns the gradients that the last argument asks for."""
    operands, wanted = Operands(*arguments[_OPERANDS]), arguments[-1]
    with _in_its_own_dtype(operands.x):
        found = products.gradients(
            operands, Settings(*arguments[_SETTINGS]), projected, d_results, operands.like(wanted)
        )
    return [gradient for gradient, is_wanted in zip(found.flat(), wanted, strict=True) if is_wanted]


def _fake_backward(projected: Tensor, _d_results: object, *arguments: Any) -> list[Tensor]:
    operands = Operands(*arguments[_OPERANDS])
    shapes = [(projected.shape[0], operands.weights[0].shape[1])]
    shapes += [None if one is None else one.shape for one in operands.flat()[1:]]  # type: ignore[misc]
    return [projected.new_empty(shape) for shape, is_wanted in zip(shapes, arguments[-1], strict=True) if is_wanted]


# Backward needs the projection, but often not the results. Apart, a compiled checkpoint recomputes only what is needed.
_PROJECT = register("_linear_project(Tensor x, Tensor?[] downs) -> Tensor", _project, _fake_project)
_FORWARD = register(
    f"_linear_forward(Tensor projected, {_ARGUMENTS}, int[] layers) -> Tensor[]", _forward, _fake_forward
)
_BACKWARD = register(
    f"_linear_backward(Tensor projected, Tensor?[] d_results, {_ARGUMENTS}, bool[] wanted) -> Tensor[]",
    _backward,
    _fake_backward,
)


def _reachable(wanted: Operands, settings: Settings, d_results: Sequence[Tensor | None]) -> Operands:
    """Leaves out what only layers with no gradient would give."""
    of_layers = [d_result is not None for d_result in d_results]
    of_adapters = [of_layers[owner] for owner in settings.owners]
    reached = Operands(any(of_layers), of_layers, of_layers, of_layers, of_adapters, of_adapters, of_adapters)
    return wanted.like([one and other for one, other in zip(wanted.flat(), reached.flat(), strict=True)])


class _Layers(torch.autograd.Function):
    """Saves the weights themselves, and no cast or decoded copy. So it follows a weight that has been moved."""

    @staticmethod
    def forward(
        ctx: Any, form: Operands, settings: Settings, known: Sequence[Tensor | None], *flat: Any
    ) -> tuple[Tensor, ...]:
        missing = [layer for layer, result in enumerate(known) if result is None]
        project, forward = (_project, _forward) if is_unobserved(flat) else (_PROJECT, _FORWARD)
        projected = project(form.x, form.downs)
        computed = forward(projected, *form, *settings, missing)
        ctx.settings, ctx.wanted = settings, form.like(ctx.needs_input_grad[3:])
        ctx.set_materialize_grads(False)
        if any(ctx.wanted.weights) or any(ctx.wanted.downs) or any(ctx.wanted.ups):
            ctx.save_for_backward(projected, *flat)
        else:  # only its dtype is needed
            ctx.save_for_backward(projected, form.x.new_empty(0), *flat[1:])
        rest = iter(computed)
        return tuple(next(rest) if result is None else result for result in known)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        projected, *flat = ctx.saved_tensors
        operands, wanted = ctx.wanted.like(flat), _reachable(ctx.wanted, ctx.settings, d_results).flat()
        given = [d_result for d_result in d_results if d_result is not None]
        is_plain = torch.is_grad_enabled() or any(map(torch_internals.is_batched, given))
        if torch.is_grad_enabled() and any(ctx.wanted.ups):  # a second derivative goes through the projection
            projected = products.project(operands.x, operands.downs)
        backward = _backward if is_plain or is_unobserved([*flat, *given]) else _BACKWARD
        found = iter(backward(projected, list(d_results), *operands, *ctx.settings, wanted))
        return None, None, None, *[next(found) if is_wanted else None for is_wanted in wanted]


def run_layers(
    operands: Operands, settings: Settings, dtype: torch.dtype, known: Sequence[Tensor | None] | None = None
) -> list[Tensor]:
    """Returns each layer's result for an x of any leading dimensions. Results that are `known` are not computed."""
    leading = operands.x.shape[:-1]
    rows = math.prod(leading)
    operands = operands._replace(
        x=operands.x.to(dtype).reshape(rows, operands.x.shape[-1]),
        lows=[None if low is None else low.to(dtype).reshape(rows, low.shape[-1]) for low in operands.lows],
    )
    flat = operands.flat()
    refuse_forward_mode(flat)
    known = [None if one is None else one.view(rows, one.shape[-1]) for one in known or [None] * len(operands.weights)]
    results = _Layers.apply(operands, settings, known, *flat)
    return [result.view(*leading, result.shape[-1]) for result in results]
