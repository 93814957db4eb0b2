"""`foreach_norm`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.abi.foreach import NORM_INDEX
from fused_ops.abi.roles import Role
from fused_ops.backends.base import Traffic
from fused_ops.checks import check_list, check_tensors
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.batch import Batch
from fused_ops.multi_tensor.layout import check_metas
from fused_ops.multi_tensor.snapshots import meta_of
from fused_ops.multi_tensor.specs import ListProblem
from fused_ops.ops import shards
from fused_ops.ops.list_norms.specs import CHUNK_SQUARES, TENSOR_NORMS
from fused_ops.ops.list_norms.squares import added, by_device, squares_walk
from fused_ops.runtime.launch import announce_torch, launch
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext, Plan
from fused_ops.runtime.registration import is_unobserved, refuse_derivatives, register

ROLES = (Role("x"),)
_PARTIALS_AT_ONCE = 256  # few tensors have more chunks


@functools.lru_cache(maxsize=64)
def _plan_norms(entries: int, chunk: int, chunks: int, context: LaunchContext) -> Plan:
    problem = ListProblem(variant="", per_element=Traffic(read=4, written=0), entries=entries, total_elements=chunks)
    arguments = {"entries": entries, "LISTS": len(ROLES), "CHUNK": chunk, "BLOCK": _PARTIALS_AT_ONCE}
    return look_up(TENSOR_NORMS, problem, context).plan(arguments, tasks=entries, workspace_bytes=4 * chunks)


def _write_norms(batch: Batch, norms: Tensor) -> None:
    if batch.has_kernels:
        planned = batch.plan(squares_walk())
        partials = norms.new_empty(max(planned.chunks, 1))
        manifest = batch.run(squares_walk(), {NORM_INDEX: tuple(range(len(norms)))}, partials, None)
        launch(
            _plan_norms(len(batch.sublist.entries), planned.chunk, planned.chunks, batch.context),
            manifest,
            partials,
            norms,
        )
    elif announce_torch(CHUNK_SQUARES):
        for entry, tensors in batch.entries():
            norms[entry] = tensors["x"].float().square().sum().sqrt()


def _no_norms() -> Tensor:
    return torch.empty(0, dtype=torch.float32, device="cpu")


def _norms(x: Sequence[Tensor]) -> Tensor:
    with engine.batches(ROLES, (x,)) as batches:
        for batch in batches:
            batch.prepare("foreach_norm", squares_walk())
        groups, parts = by_device(batches), []
        for group in groups:
            # Each device fills in the norms of its own tensors.
            allocate = torch.empty if len(groups) == 1 else torch.zeros
            parts.append(allocate(len(x), dtype=torch.float32, device=group[0].context.device))
            for batch in group:
                _write_norms(batch, parts[-1])
        return added(parts) if parts else _no_norms()


def _fake(x: Sequence[Tensor]) -> Tensor:
    check_metas(ROLES, [meta_of(x)])
    return x[0].new_empty(len(x), dtype=torch.float32) if x else _no_norms()


_OP = register("foreach_norm(Tensor[] x) -> Tensor", _norms, _fake, uploads=True)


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
    return _norms(x) if is_unobserved(x) else _OP(x)


def norms_of_whole_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Returns what `foreach_norm` does, where each DTensor counts with all its shards. It is the same on every rank."""
    if not shards.any_distributed(tensors):
        return _norms(tensors) if is_unobserved(tensors) else _OP(tensors)
    squares = foreach_norm([shards.local(tensor) for tensor in tensors]).square()
    shardings = [shards.sharding_of(tensor) for tensor in tensors]
    for sharding in dict.fromkeys(shardings):
        is_own = torch.tensor([one == sharding for one in shardings], device="cpu").to(
            squares.device, non_blocking=True
        )
        squares = torch.where(is_own, shards.summed_over(sharding, squares.clone()).to(squares.device), squares)
    return squares.sqrt()
