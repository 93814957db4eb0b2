"""The launches that add up the squares of a list, in an order that no tuned table can change, and their formulas."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.abi import Role
from fused_ops.backends.base import Traffic
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.configs import ListProblem
from fused_ops.multi_tensor.engine import Batch, Walk
from fused_ops.ops import shards
from fused_ops.ops.list_norms.configs import CHUNK_SQUARES, TENSOR_NORMS, TOTAL_SQUARES
from fused_ops.runtime import memory
from fused_ops.runtime.launch import announce_torch, launch
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext, Plan
from fused_ops.runtime.registration import is_unobserved, register

NORM_INDEX = 0  # the tag that says where an entry's norm goes
_ROLES = (Role("grads"),)
_PARTIALS_AT_ONCE = 256  # few tensors have more chunks


class Clipping(NamedTuple):
    """Holds what the launch that adds up the squares can work out too."""

    max_norm: float
    norm: Tensor
    factor: Tensor  # float32: what to multiply the gradients by

    def fill_in(self, squares: Tensor) -> None:
        """Works out the norm and the factor in PyTorch."""
        norm = squares.sqrt()
        self.norm.copy_(norm)
        self.factor.copy_((self.max_norm / (norm + 1e-6)).clamp(max=1))


@functools.lru_cache(maxsize=64)
def squares_walk(first: int) -> Walk:
    """Returns the walk that sums each chunk. `first` is where the batch's chunks start among the partial sums."""
    return Walk(CHUNK_SQUARES, dtype_parameters=("GRADS",), arguments=(("first", first),))


def by_device(batches: Sequence[Batch]) -> list[list[Batch]]:
    groups: dict[torch.device, list[Batch]] = {}
    for batch in batches:
        groups.setdefault(batch.context.device, []).append(batch)
    return list(groups.values())


def added(parts: Sequence[Tensor]) -> Tensor:
    """Adds the sums on the first one's device."""
    total = parts[0]
    for part in parts[1:]:
        total = total + part.to(total.device)
    return total


def _chunk_squares(batches: Sequence[Batch], grad_scale: Tensor | None) -> tuple[Tensor, int]:
    """Returns each chunk's sum, and the number of chunks."""
    walks, count = [], 0
    for batch in batches:
        walks.append(squares_walk(count))
        count += batch.plan(walks[-1]).chunks
    partials = torch.empty(max(count, 1), dtype=torch.float32, device=batches[0].context.device)
    for batch, walk in zip(batches, walks, strict=True):
        batch.run(walk, {}, partials, grad_scale)
    return partials, count


@functools.lru_cache(maxsize=64)
def _plan_total(count: int, max_norm: float, context: LaunchContext) -> Plan:
    problem = ListProblem(variant="", per_element=Traffic(read=4, written=0), entries=1, total_elements=count)
    configured = look_up(TOTAL_SQUARES, problem, context)
    arguments = {"count": count, "max_norm": max_norm, "BLOCK": configured.config.block}
    return configured.plan(arguments, tasks=1, workspace_bytes=4 * count)


def _device_total(batches: Sequence[Batch], grad_scale: Tensor | None, clipping: Clipping | None = None) -> Tensor:
    context = batches[0].context
    grad_scale = memory.scalar_on(context.device, "grad_scale", grad_scale)
    if batches[0].has_kernels:
        partials, count = _chunk_squares(batches, grad_scale)
        total = partials.new_empty(())
        if clipping is None:
            launch(_plan_total(count, 0.0, context), partials, total, None, None)
        else:
            launch(_plan_total(count, clipping.max_norm, context), partials, total, clipping.norm, clipping.factor)
        return total
    if not announce_torch(CHUNK_SQUARES):
        return torch.zeros((), dtype=torch.float32, device=context.device)
    divisor = 1 if grad_scale is None else grad_scale
    grads = [tensors["grads"] for batch in batches for _, tensors in batch.entries()]
    return torch.stack([(grad.float() / divisor).square().sum() for grad in grads]).sum()


def find_clipping(batches: Sequence[Batch], clipping: Clipping) -> None:
    """Fills in the norm of all the batches together, and the factor that clips them."""
    groups = by_device(batches)
    if len(groups) == 1 and batches[0].has_kernels:
        _device_total(batches, None, clipping)
    else:
        clipping.fill_in(added([_device_total(group, None) for group in groups]))


def _sum_of_squares(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    with engine.Batches(_ROLES, (grads,)) as batches:
        for batch in batches:
            batch.prepare("clip_grad_norm_", squares_walk(0))
        return added([_device_total(group, grad_scale) for group in by_device(batches)])


_OP = register(
    "_sum_of_squares(Tensor[] grads, Tensor? grad_scale) -> Tensor",
    _sum_of_squares,
    lambda grads, _: grads[0].new_empty((), dtype=torch.float32),
    uploads=True,
)


def sum_of_squares(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    """Returns the sum for grads / grad_scale, in float32 on the first gradient's device. `grads` is not empty."""
    return (_sum_of_squares if is_unobserved([*grads, grad_scale]) else _OP)(grads, grad_scale)


def global_sum_of_squares(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    """Sums over every shard, with replicas counted once. Every rank gets the same result."""
    by_sharding: dict[shards.Sharding, list[Tensor]] = {}
    for grad in grads:
        by_sharding.setdefault(shards.sharding_of(grad), []).append(shards.local(grad))
    return added(
        [shards.summed_over(sharding, sum_of_squares(local, grad_scale)) for sharding, local in by_sharding.items()]
    )


@functools.lru_cache(maxsize=64)
def _plan_norms(entries: int, chunk: int, chunks: int, context: LaunchContext) -> Plan:
    problem = ListProblem(variant="", per_element=Traffic(read=4, written=0), entries=entries, total_elements=chunks)
    arguments = {"entries": entries, "LISTS": 1, "CHUNK": chunk, "BLOCK": _PARTIALS_AT_ONCE}
    return look_up(TENSOR_NORMS, problem, context).plan(arguments, tasks=entries, workspace_bytes=4 * chunks)


def write_norms(batch: Batch, norms: Tensor) -> None:
    """Stores the norm of each of the batch's tensors at its entry's place in `norms`."""
    if batch.has_kernels:
        planned = batch.plan(squares_walk(0))
        partials = norms.new_empty(max(planned.chunks, 1))
        manifest = batch.run(squares_walk(0), {NORM_INDEX: tuple(range(len(norms)))}, partials, None)
        launch(
            _plan_norms(len(batch.sublist.entries), planned.chunk, planned.chunks, batch.context),
            manifest,
            partials,
            norms,
        )
    elif announce_torch(CHUNK_SQUARES):
        for entry, tensors in batch.entries():
            norms[entry] = tensors["x"].float().square().sum().sqrt()
