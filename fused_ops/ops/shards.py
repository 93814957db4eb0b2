"""DTensor parameters, as FSDP2 and tensor parallelism make them. The kernels see only the local shards."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.errors import ArgumentError
from fused_ops.runtime.registration import is_unobserved

# Importing DTensor would take longer than importing this library, so it is known by its attributes.
_MaybeDTensor = Any


class Sharding(NamedTuple):
    mesh: Any  # None for a plain tensor
    mesh_dims: tuple[int, ...]  # along which ranks hold different values


def world_size() -> int:
    """Returns the number of ranks, or 0 without a process group."""
    is_initialized = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_initialized else 0


def refuse_fsdp1(params: Iterable[Tensor], feature: str, reason: str) -> None:
    if any(map(torch_internals.is_fsdp1, params)):
        raise ArgumentError(f"{feature} cannot be used with FSDP1 (FullyShardedDataParallel). {reason}. FSDP2 works")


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
    """Returns a value that every rank has, as a DTensor on the given one's mesh."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(value, like.device_mesh)


def pieces_along(tensor: _MaybeDTensor, dim: int) -> int:
    """Returns the number of shards into which that dimension is cut."""
    if not is_distributed(tensor):
        return 1
    mesh_dims = [mesh_dim for mesh_dim in _sharded_dims(tensor) if tensor.placements[mesh_dim].dim == dim]
    return math.prod([tensor.device_mesh.size(mesh_dim) for mesh_dim in mesh_dims])


def zeros(shape: Sequence[int], dtype: torch.dtype, like: _MaybeDTensor, by_rows: bool = False) -> Tensor:
    """Returns contiguous zeros, spread over the ranks as `like` is. `by_rows` shards them along dimension 0 instead."""
    if not is_distributed(like):
        return torch.zeros(shape, dtype=dtype, device=like.device)
    from torch.distributed.tensor import Shard, distribute_tensor

    placements = list(like.placements)
    for mesh_dim in _sharded_dims(like):
        if by_rows or placements[mesh_dim].dim >= len(shape):
            placements[mesh_dim] = Shard(0)
    # From the meta device, since torch would move any other shard to the mesh's device, even an offloaded one.
    outline = distribute_tensor(torch.empty(shape, device="meta"), like.device_mesh, placements, src_data_rank=None)
    return torch.zeros_like(outline, dtype=dtype, device=local(like).device)


def gathered(tensor: _MaybeDTensor) -> Tensor:
    """Returns the whole tensor, on the device of this rank's shard."""
    if not is_distributed(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor().to(local(tensor).device).contiguous()


def copy_own_part(tensor: _MaybeDTensor, whole: Tensor) -> None:
    from torch.distributed.tensor import distribute_tensor

    local(tensor).copy_(local(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)))


def wait_for_offloading(params: Sequence[_MaybeDTensor]) -> None:
    """Up to torch 2.11, FSDP2 runs a parameter's hooks while its gradient is still being copied to the host."""
    offloaded = [param for param in params if is_distributed(param) and local(param).is_cpu]
    for device_type in {param.device_mesh.device_type for param in offloaded} - {"cpu"}:
        torch.get_device_module(device_type).synchronize()


def reshard_modules() -> None:
    """Makes FSDP2 gather its parameters afresh. After a forward with no backward, it keeps the root's gathered."""
    from torch.distributed.fsdp import FSDPModule

    for module in torch_internals.composed_modules():  # an optimizer is not told its model
        if isinstance(module, FSDPModule):
            module.reshard()


def _sharded_dims(tensor: _MaybeDTensor) -> tuple[int, ...]:
    return tuple(dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate())


def element_offset(param: _MaybeDTensor) -> int:
    """Returns where the shard starts in the whole parameter. Rounding under FSDP then matches a single process's."""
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
    """Returns the sum of the values of the ranks that hold different shards."""
    for mesh_dim in sharding.mesh_dims:
        value = value.to(sharding.mesh.device_type)  # offloaded shards are on the CPU
        torch.distributed.all_reduce(value, group=sharding.mesh.get_group(mesh_dim))
    return value


def summed_over_group(group: Any, value: Tensor) -> Tensor:
    if value.is_cpu and "cpu" not in torch.distributed.get_backend_config(group):  # offloaded shards
        value = value.to(torch.accelerator.current_accelerator())
    torch.distributed.all_reduce(value, group=group)
    return value
