"""`clip_grad_norm_`."""

import math
import types
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.abi.roles import Role
from fused_ops.checks import FLOATS
from fused_ops.errors import ArgumentError, SharedMemory
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.layout import check_metas
from fused_ops.multi_tensor.snapshots import meta_of
from fused_ops.ops import shards
from fused_ops.ops.foreach.functions import MUL_, foreach_mul_
from fused_ops.ops.foreach.operators import ListOperator
from fused_ops.ops.foreach.runner import run_batch, walk_of
from fused_ops.ops.foreach.scalars import number_as_tensor
from fused_ops.ops.list_norms.squares import Clipping, find_clipping, global_sum_of_squares
from fused_ops.runtime import memory, scope
from fused_ops.runtime.registration import is_unobserved, register

ROLES = (Role("grads", written=True),)
_SCALE = ListOperator("clip_grad_norm_", MUL_.formula, ROLES, scalars="factor")


def _number(max_norm: float | Tensor) -> float:
    if isinstance(max_norm, Tensor):
        memory.check_copyable("max_norm", max_norm)
    return float(max_norm)


def _new_clipping(grads: Sequence[Tensor], max_norm: float) -> Clipping:
    """As in torch, the norm has the gradients' common dtype, and is on the first one's device."""
    dtypes = {grad.dtype for grad in grads}
    dtype, device = grads[0].dtype if len(dtypes) == 1 else torch.float32, grads[0].device
    norm, factor = torch.empty((), dtype=dtype, device=device), torch.empty((), dtype=torch.float32, device=device)
    return Clipping(max_norm=max_norm, norm=norm, factor=factor)


def _refuse_non_finite(norm: Tensor) -> None:
    if not scope.is_dry_run() and not math.isfinite(value := norm.item()):
        raise RuntimeError(
            f"the gradients' total norm is non-finite ({value}), so they were left as they are. "
            "To scale them all the same, pass error_if_nonfinite=False"
        )


def _by_kernels(grads: Sequence[Tensor], max_norm: float, error_if_nonfinite: bool) -> Tensor:
    with engine.batches(ROLES, (grads,)) as batches:
        for batch in batches:
            batch.prepare(_SCALE.name, walk_of(_SCALE))
        clipping = _new_clipping(grads, max_norm)
        find_clipping(batches, clipping)
        if error_if_nonfinite:
            _refuse_non_finite(clipping.norm)
        for batch in batches:
            run_batch(_SCALE, batch, clipping.factor.view(1).to(batch.context.device))
    return clipping.norm


def _clip(grads: Sequence[Tensor], max_norm: float | Tensor, error_if_nonfinite: bool) -> Tensor:
    if not grads:
        raise ArgumentError("grads is empty; expected at least one tensor")
    try:
        return _by_kernels(grads, _number(max_norm), error_if_nonfinite)
    except SharedMemory:  # autograd gives the two terms of a sum one gradient, if both are views
        if scope.is_dry_run():
            return _new_clipping(grads, 0.0).norm
        holders: list[Any] = [types.SimpleNamespace(grad=grad) for grad in grads]  # all that torch reads of a parameter
        return torch.nn.utils.clip_grad_norm_(holders, _number(max_norm), error_if_nonfinite=error_if_nonfinite)


def _fake(grads: Sequence[Tensor], max_norm: Tensor, error_if_nonfinite: bool) -> Tensor:
    check_metas(ROLES, [meta_of(grads)])
    return _new_clipping(grads, 0.0).norm


_OP = register(
    "clip_grad_norm_(Tensor(a!)[] grads, Tensor max_norm, bool error_if_nonfinite) -> Tensor",
    _clip,
    _fake,
    uploads=True,
)


def _clip_shards(grads: Sequence[Tensor], max_norm: float, error_if_nonfinite: bool) -> Tensor:
    local = [shards.local(grad) for grad in grads]
    clipping = _new_clipping(local, max_norm)
    clipping.fill_in(global_sum_of_squares([shards.without_partial_sums(grad) for grad in grads], None))
    if error_if_nonfinite:
        _refuse_non_finite(clipping.norm)
    foreach_mul_(local, clipping.factor)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(grads)
    return shards.replicated(clipping.norm, like=next(grad for grad in grads if shards.is_distributed(grad)))


def _suits_the_kernels(grads: Sequence[Tensor]) -> bool:
    """torch counts and scales a gradient that is listed twice, twice."""
    are_dense_floats = all([grad.dtype in FLOATS and grad.layout == torch.strided for grad in grads])  # noqa: C419
    return are_dense_floats and 0 < len(set(grads)) == len(grads)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Does what `torch.nn.utils.clip_grad_norm_` does, in three launches and with no wait for the device.

    Gradients that are sparse, complex or float64, or that share memory, are passed on to torch.

    Args:
        parameters: A tensor, or tensors of any shapes, whose gradients are scaled in place. DTensors are supported.
        max_norm: The norm to clip to: a number, or a tensor of one element.
        norm_type: Any other than 2 is passed on to torch.
        error_if_nonfinite: Wait for the norm, and raise if it is NaN or infinite.
        foreach: Read only when the call is passed on to torch.

    Returns:
        The norm of all the gradients before clipping, as a scalar tensor.

    Raises:
        RuntimeError: With `error_if_nonfinite`, if the norm is not finite.
        ArgumentError: If a gradient's memory has been freed, or inside its optimizer's `step_in_backward()`.
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed and isinstance(parameters, types.GeneratorType):
        warnings.warn("parameters is an empty generator, perhaps used up, so nothing is clipped", stacklevel=2)
    with torch.no_grad():
        grads = [parameter.grad for parameter in listed if parameter.grad is not None]
        if float(norm_type) != 2 or not _suits_the_kernels(grads):
            for index, grad in enumerate(grads):
                if grad.layout == torch.strided:
                    memory.check_copyable(f"grads[{index}]", grad, written=True)
            return torch.nn.utils.clip_grad_norm_(listed, _number(max_norm), norm_type, error_if_nonfinite, foreach)
        if is_unobserved(grads):
            return _clip(grads, max_norm, error_if_nonfinite)
        if shards.any_distributed(grads):
            return _clip_shards(grads, _number(max_norm), error_if_nonfinite)
        limit = max_norm if isinstance(max_norm, Tensor) else number_as_tensor(max_norm)
        return _OP(grads, limit, error_if_nonfinite)
