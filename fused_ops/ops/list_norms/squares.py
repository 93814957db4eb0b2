"""The sum of squares behind gradient clipping, in an order that no tuned table can change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops import reference
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.batch import Batch, Walk
from fused_ops.multi_tensor.layout import Role
from fused_ops.ops.registration import is_unobserved, register
from fused_ops.runtime import memory
from fused_ops.runtime.launch import announce_torch, launch, plan_launch
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.tiling import Problem

_ROLES = (Role("grads"),)


def scalar_on(device: torch.device, name: str, tensor: Tensor | None) -> Tensor | None:
    """A one-element tensor as float32 on the device. Only a move to the CPU waits."""
    if tensor is None:
        return None
    if tensor.numel() != 1:
        raise ArgumentError(f"{name} has shape {list(tensor.shape)}; expected one element")
    return memory.readable(name, tensor).detach().to(device, torch.float32, non_blocking=device.type != "cpu")


def _device_total(batches: Sequence[Batch], grad_scale: Tensor | None) -> Tensor:
    site = batches[0].site
    grad_scale = scalar_on(site.device, "grad_scale", grad_scale)
    if not batches[0].has_kernels:
        grads = (
            [grad for batch in batches for _, (grad,) in batch.entries()]
            if announce_torch(site, "chunk_squares")
            else []
        )
        return reference.sum_of_squares(grads, grad_scale, site.device)

    walks, count = [], 0
    for batch in batches:
        walks.append(Walk("chunk_squares", "lists.squares.chunk_squares", (("first", count),)))
        count += batch.plan(walks[-1]).chunks
    partials = torch.empty(max(count, 1), dtype=torch.float32, device=site.device)
    for batch, walk in zip(batches, walks, strict=True):
        batch.run(walk, (), partials, grad_scale)
    problem = Problem("total_squares", "", (1, count), reads=4)
    choice = look_up(problem, site)
    arguments = {"count": count, "BLOCK": choice[0]["block"]}
    total = partials.new_empty(())
    launch(
        plan_launch(site, problem, choice, "lists.squares.total_squares", 1, arguments, partials.nbytes),
        partials,
        total,
    )
    return total


def _sum_of_squares(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    with engine.batches(_ROLES, (grads,)) as batches:
        devices = dict.fromkeys(batch.site.device for batch in batches)
        total, *others = [_device_total([b for b in batches if b.site.device == d], grad_scale) for d in devices]
    for other in others:
        total = total + other.to(total.device)
    return total


_OP = register(
    "_sum_of_squares(Tensor[] grads, Tensor? grad_scale) -> Tensor",
    _sum_of_squares,
    lambda grads, _: grads[0].new_empty((), dtype=torch.float32),
    uploads=True,
)


def sum_of_squares(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    """Of grads / grad_scale, as a float32 scalar on the first gradient's device. `grads` is not empty."""
    return (_sum_of_squares if is_unobserved([*grads, grad_scale]) else _OP)(grads, grad_scale)
