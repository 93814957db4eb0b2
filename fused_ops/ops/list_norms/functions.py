"""`foreach_norm` and `clip_grad_norm_`."""

import math
import types
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.abi import Role
from fused_ops.checks import FLOATS, check_list, check_tensors
from fused_ops.errors import ArgumentError, SharedMemory
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.layout import check_metas
from fused_ops.multi_tensor.snapshots import meta_of
from fused_ops.ops import shards
from fused_ops.ops.foreach.functions import MUL_, foreach_mul_
from fused_ops.ops.foreach.operators import ListOperator, run_batch, walk_of
from fused_ops.ops.foreach.scalars import number_as_tensor
from fused_ops.ops.list_norms.squares import (
    Clipping,
    added,
    by_device,
    find_clipping,
    global_sum_of_squares,
    squares_walk,
    write_norms,
)
from fused_ops.runtime import memory, scope
from fused_ops.runtime.registration import is_unobserved, refuse_derivatives, register

NORM_ROLES = (Role("x"),)
CLIP_ROLES = (Role("grads", written=True),)
_SCALE = ListOperator("clip_grad_norm_", MUL_.formula, CLIP_ROLES, scalars="factor")


def _no_norms() -> Tensor:
    return torch.empty(0, dtype=torch.float32, device="cpu")


def _norms(x: Sequence[Tensor]) -> Tensor:
    with engine.Batches(NORM_ROLES, (x,)) as batches:
        for batch in batches:
            batch.prepare("foreach_norm", squares_walk(0))
        groups, parts = by_device(batches), []
        for group in groups:
            # Each device fills in the norms of its own tensors.
            allocate = torch.empty if len(groups) == 1 else torch.zeros
            parts.append(allocate(len(x), dtype=torch.float32, device=group[0].context.device))
            for batch in group:
                write_norms(batch, parts[-1])
        return added(parts) if parts else _no_norms()


def _fake_norms(x: Sequence[Tensor]) -> Tensor:
    check_metas(NORM_ROLES, [meta_of(x)])
    return x[0].new_empty(len(x), dtype=torch.float32) if x else _no_norms()


_NORM_OP = register("foreach_norm(Tensor[] x) -> Tensor", _norms, _fake_norms, uploads=True)


def foreach_norm(x: Sequence[Tensor]) -> Tensor:
    """Computes each tensor's 2-norm, with two launches for each device and dtype.

    Args:
        x: Tensors of any shapes and devices, each float32, float16 or bfloat16.

    Returns:
        A float32 tensor of shape `[len(x)]`, on the first tensor's device.

    Raises:
        ArgumentError: If a tensor has another dtype, or requires grad outside `torch.no_grad()`.
    """
    check_list("x", x)
    check_tensors("x", x)
    refuse_derivatives("foreach_norm", x)
    return _norms(x) if is_unobserved(x) else _NORM_OP(x)


def norms_of_whole_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Returns what `foreach_norm` does, where each DTensor counts with all its shards. It is the same on every rank."""
    if not shards.any_distributed(tensors):
        return _norms(tensors) if is_unobserved(tensors) else _NORM_OP(tensors)
    squares = foreach_norm([shards.local(tensor) for tensor in tensors]).square()
    shardings = [shards.sharding_of(tensor) for tensor in tensors]
    for sharding in dict.fromkeys(shardings):
        is_own = torch.tensor([one == sharding for one in shardings], device="cpu").to(
            squares.device, non_blocking=True
        )
        squares = torch.where(is_own, shards.summed_over(sharding, squares.clone()).to(squares.device), squares)
    return squares.sqrt()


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


def _clip_by_kernels(grads: Sequence[Tensor], max_norm: float, error_if_nonfinite: bool) -> Tensor:
    with engine.Batches(CLIP_ROLES, (grads,)) as batches:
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
        return _clip_by_kernels(grads, _number(max_norm), error_if_nonfinite)
    except SharedMemory:  # autograd gives the two terms of a sum one gradient, if both are views
        if scope.is_dry_run():
            return _new_clipping(grads, 0.0).norm
        holders: list[Any] = [types.SimpleNamespace(grad=grad) for grad in grads]  # all that torch reads of a parameter
        return torch.nn.utils.clip_grad_norm_(holders, _number(max_norm), error_if_nonfinite=error_if_nonfinite)


def _fake_clip(grads: Sequence[Tensor], max_norm: Tensor, error_if_nonfinite: bool) -> Tensor:
    check_metas(CLIP_ROLES, [meta_of(grads)])
    return _new_clipping(grads, 0.0).norm


_CLIP_OP = register(
    "clip_grad_norm_(Tensor(a!)[] grads, Tensor max_norm, bool error_if_nonfinite) -> Tensor",
    _clip,
    _fake_clip,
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
        return _CLIP_OP(grads, limit, error_if_nonfinite)
