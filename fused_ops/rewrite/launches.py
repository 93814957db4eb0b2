"""The functions that a rewritten graph calls as it runs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.ops.linear import products
from fused_ops.ops.linear.autograd import run_layers
from fused_ops.ops.norm_rope import formula
from fused_ops.ops.norm_rope.formula import TABLES, Operands, Options
from fused_ops.rows.dispatch import call
from fused_ops.rows.operands import given
from fused_ops.rows.operator import RowOperator


@functools.cache
def launcher(operator: RowOperator) -> Callable[..., Any]:
    """Returns a function that is called as the operator's op is. It costs less, and has a second derivative."""
    has_one_result = len(operator.results) == 1

    def launch(*arguments: Any) -> Any:
        operands, settings = operator.unpacked(arguments)
        results = call(operator, operands, settings, has_second_derivative=True)
        return results[0] if has_one_result else results

    launch.__name__ = launch.__qualname__ = operator.name
    return launch


class _TableGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, options: Options, *operands: Tensor | None) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*operands)
        ctx.mark_dirty(out)  # or the result would be a view that refuses writes
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        operands, builds_a_graph = Operands(*ctx.saved_tensors), torch.is_grad_enabled()
        # The kernel's backward takes the tables for constants, so a second derivative needs the formula for all.
        names = Operands._fields if builds_a_graph else TABLES
        with torch.enable_grad():
            # Views, since one operand may have been computed from another.
            wanted = {name: one[...] for name, one in given(operands).items() if name in names and one.requires_grad}
            out = formula.forward(operands._replace(**wanted), ctx.options)["out"]
        computed = torch.autograd.grad(out, list(wanted.values()), d_out.float(), create_graph=builds_a_graph)
        gradients = dict(zip(wanted, computed, strict=True))
        return None if builds_a_graph else d_out, None, *map(gradients.get, Operands._fields)


def with_table_gradients(out: Tensor, settings: tuple[Any, ...], *operands: Tensor | None) -> Tensor:
    """Returns the result of `norm_rope`, whose tables then get their gradients from plain PyTorch."""
    return _TableGradients.apply(out, Options(*settings), *operands)


def linears(
    x: Tensor, dtype: torch.dtype, operands: Any, settings: Any, known: Sequence[Tensor | None] | None = None
) -> list[Tensor]:
    """Returns the results of linear layers that share x. The two tuples have the fields of the layers' records."""
    return run_layers(products.Operands(x, *operands), products.Settings(*settings), dtype, known)


def add_adapters(base: Tensor, lows: Sequence[Tensor], ups: Sequence[Tensor], scales: Sequence[float]) -> Tensor:
    """Adds adapters to the result of a layer that is not ours, with no pass to scale or to add."""
    rows = math.prod(base.shape[:-1])
    total = base.reshape(rows, base.shape[-1])
    for low, up, scale in zip(lows, ups, scales, strict=True):
        low = low.to(base.dtype).reshape(rows, low.shape[-1])
        with torch.autocast(base.device.type, enabled=False):
            total = torch.addmm(total, low, up.to(base.dtype).t(), alpha=scale)
    return total.view(base.shape)
