"""DTensor parameters, as FSDP2 and tensor parallelism make them. The kernels see only the local shards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.ops.registration import is_unobserved
from fused_ops.runtime.strides import contiguous_strides

# Importing DTensor would take longer than importing this library, so it is known by its attributes.
_MaybeDTensor = Any


class Sharding(NamedTuple):
    mesh: Any  # None for a plain tensor
    mesh_dims: tuple[int, ...]  # along which ranks hold different values


def is_distributed(tensor: _MaybeDTensor) -> bool:
    return hasattr(tensor, "device_mesh")


def any_distributed(tensors: Sequence[Tensor]) -> bool:
    return not is_unobserved(tensors) and any(is_distributed(tensor) for tensor in tensors)


def local(tensor: _MaybeDTensor) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def placed_like(grad: _MaybeDTensor, param: _MaybeDTensor) -> Tensor:
    """Tensor parallelism can leave a gradient as partial sums."""
    if is_distributed(param) and grad.placements != param.placements:
        return grad.redistribute(placements=param.placements)
    return grad


def without_partial_sums(tensor: _MaybeDTensor) -> Tensor:
    if not is_distributed(tensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    return tensor.redistribute(placements=[Replicate() if one.is_partial() else one for one in tensor.placements])


def replicated(value: Tensor, like: _MaybeDTensor) -> Tensor:
    """A value that every rank has, as a DTensor on that one's mesh."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(value, like.device_mesh)


def keeps_rows_whole(tensor: _MaybeDTensor) -> bool:
    return all(placement.is_replicate() or getattr(placement, "dim", None) == 0 for placement in tensor.placements)


def spread_like(shard: Tensor, shape: Sequence[int], like: _MaybeDTensor) -> Tensor:
    """This rank's part of a contiguous tensor of that shape, placed as `like` is. Beside a plain tensor, itself."""
    if not is_distributed(like):
        return shard
    from torch.distributed.tensor import DTensor

    strides = tuple(contiguous_strides(shape))
    return DTensor.from_local(shard, like.device_mesh, like.placements, shape=torch.Size(shape), stride=strides)


def reshard_modules() -> None:
    """Make FSDP2 gather its parameters afresh. After a forward with no backward, it keeps the root's gathered."""
    # An optimizer is not told its model, and only this private registry lists the sharded modules.
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    for module in list(_module_state_mapping):
        if isinstance(module, FSDPModule):
            module.reshard()


def _sharded_dims(tensor: _MaybeDTensor) -> tuple[int, ...]:
    return tuple(dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate())


def element_offset(param: _MaybeDTensor) -> int:
    """Where the shard starts in the whole parameter. Rounding under FSDP then matches a single process's."""
    offset = 0
    if is_distributed(param):
        for mesh_dim in _sharded_dims(param):
            dim, mesh = param.placements[mesh_dim].dim, param.device_mesh
            rows_per_rank = -(-param.shape[dim] // mesh.size(mesh_dim))
            offset += mesh.get_local_rank(mesh_dim) * rows_per_rank * param.stride(dim)
    return offset


def sharding_of(tensor: _MaybeDTensor) -> Sharding:
    return Sharding(tensor.device_mesh, _sharded_dims(tensor)) if is_distributed(tensor) else Sharding(None, ())


def summed_over(sharding: Sharding, value: Tensor) -> Tensor:
    """The sum of the values of the ranks that hold different shards."""
    for mesh_dim in sharding.mesh_dims:
        value = value.to(sharding.mesh.device_type)  # offloaded shards are on the CPU
        torch.distributed.all_reduce(value, group=sharding.mesh.get_group(mesh_dim))
    return value
