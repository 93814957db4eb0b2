"""DTensor parameters, as FSDP2 and tensor parallelism make them. The kernels see only the local shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.ops.list_norms.squares import sum_of_squares
from fused_ops.ops.registration import is_unobserved


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def any_distributed(tensors: Sequence[Tensor]) -> bool:
    return not is_unobserved(tensors) and any(is_distributed(tensor) for tensor in tensors)


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def placed_like(grad: Any, param: Any) -> Tensor:
    """Tensor parallelism can leave a gradient as partial sums."""
    if is_distributed(param) and grad.placements != param.placements:
        return grad.redistribute(placements=param.placements)
    return grad


def reshard_modules() -> None:
    """Make FSDP2 gather its parameters afresh. After a forward with no backward, it keeps the root's gathered."""
    # An optimizer is not told its model, and only this private registry lists the sharded modules.
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    for module in list(_module_state_mapping):
        if isinstance(module, FSDPModule):
            module.reshard()


def _sharded_dims(tensor: Any) -> tuple[int, ...]:
    return tuple(dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate())


def element_offset(param: Any) -> int:
    """Where the shard starts in the whole parameter. Rounding under FSDP then matches a single process's."""
    offset = 0
    if is_distributed(param):
        for mesh_dim in _sharded_dims(param):
            dim, mesh = param.placements[mesh_dim].dim, param.device_mesh
            rows_per_rank = -(-param.shape[dim] // mesh.size(mesh_dim))
            offset += mesh.get_local_rank(mesh_dim) * rows_per_rank * param.stride(dim)
    return offset


def global_sum_of_squares(grads: Sequence[Any], grad_scale: Tensor | None) -> Tensor:
    """Over every shard, with replicas counted once. The same on every rank."""
    by_sharding: dict[Any, list[Tensor]] = {}
    for grad in grads:
        sharding = (grad.device_mesh, _sharded_dims(grad)) if is_distributed(grad) else (None, ())
        by_sharding.setdefault(sharding, []).append(local(grad))
    totals = []
    for (mesh, mesh_dims), shards in by_sharding.items():
        total = sum_of_squares(shards, grad_scale)
        for mesh_dim in mesh_dims:
            total = total.to(mesh.device_type)  # offloaded shards are on the CPU
            torch.distributed.all_reduce(total, group=mesh.get_group(mesh_dim))
        totals.append(total)
    return sum((total.to(totals[0].device) for total in totals[1:]), totals[0])
