"""Results in tensors that the caller supplies, for `aclnn`: written directly where that is safe, or else copied."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops.checks import check_storage
from fused_ops.ops.lists import foreach
from fused_ops.ops.registration import is_unobserved
from fused_ops.ops.rows.dispatch import call, needs_gradient
from fused_ops.ops.rows.forward import forward
from fused_ops.ops.rows.operators import Operands, RowOperator
from fused_ops.runtime import scope
from fused_ops.runtime.overlap import Region, overlap, overlaps_itself


def _check_writable(outs: Mapping[str, Tensor]) -> None:
    for name, out in outs.items():
        check_storage(name, out)
        if overlaps_itself(out.shape, out.stride()):
            raise ArgumentError(f"{name} is written, but some of its elements share memory; expected no overlap")
        if torch.is_grad_enabled() and out.requires_grad:
            raise ArgumentError(f"{name} requires grad; expected an output that autograd does not track")


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and not first.is_meta and overlap(Region.of(first), Region.of(second))


def _is_plain(out: Tensor) -> bool:
    return out.is_contiguous() and not out.is_neg() and not scope.site_for(out.device).runner.has_private_format(out)


def _copy(out: Tensor, result: Tensor) -> Tensor:
    return out if scope.is_dry_run() else out.copy_(result)


def rows_into(operator: RowOperator, operands: Operands, eps: float, outs: Mapping[str, Tensor | None]) -> list[Tensor]:
    """`outs` has an item for each result, starting with "out", which may be x itself. Any may be None."""
    given = {name: out for name, out in outs.items() if out is not None}
    direct = None
    if given and is_unobserved([*operands, *given.values()]):
        _check_writable(given)
        inputs = {name: tensor for name, tensor in zip(operator.names, operands, strict=True) if tensor is not None}
        in_place = "out" in given and Region.of(given["out"]).same_elements(Region.of(inputs["x"]))
        pairs = [*itertools.combinations(given.items(), 2), *itertools.product(given.items(), inputs.items())]
        for (name, out), (other_name, other) in pairs:
            if not (in_place and (name, other_name) == ("out", "x")) and _share_memory(out, other):
                raise ArgumentError(f"{name} and {other_name} share memory, and {name} is written; expected no overlap")
        if "out" in given and _is_plain(given["out"]) and not in_place and not needs_gradient(operands):
            direct = given["out"]

    if direct is None:
        results = call(operator, operands, eps, with_stats=True)
    else:
        results = [result for result in forward(operator, operands, eps, True, direct) if result is not None]
        torch.autograd.graph.increment_version(direct)
    return [
        result.to(results[0].dtype) if out is None else out if out is result else _copy(out, result)
        for out, result in zip(outs.values(), results, strict=True)
    ]


def addcmul_into(
    x1: Sequence[Tensor], x2: Sequence[Tensor], x3: Sequence[Tensor], scalars: Tensor, outs: Sequence[Tensor]
) -> None:
    """Each result goes to the first elements of its `out`, in logical order."""
    if not is_unobserved([*x1, *x2, *x3, *outs, scalars]):
        _copy_prefixes(outs, foreach.foreach_addcmul(x1, x2, x3, scalars))
        return
    foreach.prepare(x1, x2, x3, scalars)
    _check_writable({f"out[{index}]": out for index, out in enumerate(outs)})
    targets, awkward = [], {}
    for index, (out, lead) in enumerate(zip(outs, x1, strict=True)):
        if out.shape == lead.shape:
            targets.append(out)
        elif _is_plain(out):
            targets.append(out.view(-1)[: lead.numel()].view(lead.shape))
        else:
            awkward[index] = torch.empty_like(lead)
            targets.append(awkward[index])
    for index in awkward:  # the engine sees only their stand-ins
        for name, tensors in (("out", outs), ("x1", x1), ("x2", x2), ("x3", x3), ("scalars", [scalars])):
            for position, other in enumerate(tensors):
                if (name, position) != ("out", index) and _share_memory(outs[index], other):
                    raise ArgumentError(f"out[{index}] and {name}[{position}] share memory; expected no overlap")
    foreach.addcmul_into(x1, x2, x3, scalars, targets)
    _copy_prefixes([outs[index] for index in awkward], list(awkward.values()))


def _copy_prefixes(outs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for out, result in zip(outs, results, strict=True):
        _copy(out, torch.cat([result.reshape(-1), out.reshape(-1)[result.numel() :]]).view(out.shape))
