"""Results in tensors that the caller supplies, for `aclnn`: written directly where that is safe, or else copied."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.overlap import Located, overlaps_itself, refuse_overlap, shared_memory
from fused_ops.ops.foreach import operators as foreach
from fused_ops.ops.foreach.functions import ADDCMUL
from fused_ops.ops.modulation.formula import Operands
from fused_ops.rows.dispatch import call
from fused_ops.rows.launching import forward
from fused_ops.rows.operands import Settings
from fused_ops.rows.operator import RowOperator
from fused_ops.runtime import memory, scope
from fused_ops.runtime.addresses import address_of
from fused_ops.runtime.registration import is_unobserved, needs_gradient, refuse_derivatives, register

_Named = Mapping[str, Tensor]


def _check_writable(outs: _Named) -> None:
    for name, out in outs.items():
        if torch.is_grad_enabled() and out.requires_grad:
            raise ArgumentError(f"{name} requires grad; expected an output that autograd does not track")
        for part in memory.parts(out):
            memory.check(name, part, written=True)
            if not part.is_contiguous() and overlaps_itself(part.shape, part.stride()):
                raise ArgumentError(f"{name} is written, but some of its elements share memory; expected no overlap")


def _check_when_run(outs: Sequence[Tensor], names: Sequence[str]) -> Tensor:
    _check_writable(dict(zip(names, outs, strict=True)))
    return outs[0].new_ones((), dtype=torch.bool)


_CHECK_WHEN_RUN = register(
    "_check_outputs(Tensor[] outs, str[] names) -> Tensor",
    _check_when_run,
    lambda outs, names: outs[0].new_empty((), dtype=torch.bool),
)


def _permit(outs: _Named) -> Tensor | None:
    """A traced tensor has no memory yet, so the graph gets an op that checks it. Each write waits for the result."""
    if not (outs and torch.compiler.is_compiling()):
        return None
    return _CHECK_WHEN_RUN([out.detach() for out in outs.values()], list(outs))


def _check_distinct(outs: _Named) -> None:
    """Checks all that can be known of tensors that have no addresses yet."""
    earlier: dict[Tensor, str] = {}
    for name, out in outs.items():
        if out in earlier and out.numel():
            raise shared_memory(earlier[out], name, written=earlier[out])
        earlier[out] = name


@functools.lru_cache(maxsize=64)
def _refuse_overlap(located: tuple[Located, ...], written: tuple[bool, ...], entries: tuple[int, ...]) -> None:
    starts, sizes = [one.region.address for one in located], [one.region.span_bytes() for one in located]
    refuse_overlap(np.array(starts), np.array(sizes), np.array(written), np.array(entries), located.__getitem__)


def _check_apart(outs: _Named, inputs: _Named, entries: Mapping[str, int]) -> None:
    """An output may have exactly the elements of an input of the same entry."""
    if torch.compiler.is_compiling():
        return
    located = []
    for name, tensor in {**outs, **inputs}.items():
        for part in memory.parts(tensor):
            memory.check(name, part)
            if not torch_internals.is_zero_tensor(part):
                located.append(Located.of(name, part))
    written = tuple([one.name in outs for one in located])
    _refuse_overlap(tuple(located), written, tuple([entries.get(one.name, -1) for one in located]))


def _is_plain(out: Tensor) -> bool:
    return out.is_contiguous() and not memory.needs_copy(out, scope.context_for(out.device).executor)


def _copy(out: Tensor, result: Tensor, permit: Tensor | None) -> Tensor:
    if permit is not None:
        result = torch.where(permit.to(result.device), result, 0)
    return out if scope.is_dry_run() else out.copy_(result)


def rows_into(
    operator: RowOperator, operands: Operands[Tensor], settings: Settings, outs: Mapping[str, Tensor | None]
) -> list[Tensor]:
    """`outs` has an item for each result, starting with "out", which may be x itself. Any may be None."""
    given = {name: out for name, out in outs.items() if out is not None}
    direct, permit = None, _permit(given)
    if given:
        inputs = {operator.labels[name]: tensor for name, tensor in operands.given().items()}
        _check_writable(given)
        _check_distinct(given)
        _check_apart(given, inputs, entries={"out": 0, "x": 0})
    if "out" in given and is_unobserved([*operands, given["out"]]) and not needs_gradient(operands):
        in_place = address_of(given["out"]) == address_of(operands.x)
        if _is_plain(given["out"]) and not in_place:
            direct = given["out"]

    if direct is None:
        results = call(operator, operands, settings, with_stats=True)
    else:
        results = list(forward(operator, operands, settings, with_stats=True, out=direct).values())
        torch.autograd.graph.increment_version(direct)
    return [
        result.to(results[0].dtype) if out is None else out if out is result else _copy(out, result, permit)
        for out, result in zip(outs.values(), results, strict=True)
    ]


def _prefix(out: Tensor, lead: Tensor) -> Tensor | None:
    """Returns the elements of `out` that take a result shaped as `lead`, if they are a view."""
    if out.shape == lead.shape:
        return out
    if torch.compiler.is_compiling() or not _is_plain(out):
        return None
    return out.view(-1)[: lead.numel()].view(lead.shape)


def _by_name(name: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{name}[{index}]": tensor for index, tensor in enumerate(tensors)}


def addcmul_into(
    x1: Sequence[Tensor], x2: Sequence[Tensor], x3: Sequence[Tensor], scalars: Tensor, outs: Sequence[Tensor]
) -> None:
    """Each result goes to the first elements of its `out`, in logical order. The lists' types have been checked."""
    lists = {"x1": x1, "x2": x2, "x3": x3}
    refuse_derivatives(ADDCMUL.name, [*x1, *x2, *x3, scalars])
    named_outs = _by_name("out", outs)
    _check_writable(named_outs)
    _check_distinct(named_outs)
    prefixes = [_prefix(out, lead) for out, lead in zip(outs, x1, strict=True)]
    awkward = [index for index, prefix in enumerate(prefixes) if prefix is None]
    targets = [out if prefix is None else prefix for out, prefix in zip(outs, prefixes, strict=True)]
    is_direct = is_unobserved([*x1, *x2, *x3, *outs, scalars])
    if awkward or not is_direct:  # otherwise the engine sees every output, and checks
        inputs = {**_by_name("x1", x1), **_by_name("x2", x2), **_by_name("x3", x3), "scalars": scalars}
        entries = {f"{name}[{index}]": index for name in (*lists, "out") for index in range(len(x1))}
        _check_apart(_by_name("out", targets), inputs, entries)
    if not is_direct:
        _copy_prefixes(outs, foreach.call(ADDCMUL, scalars, **lists), _permit(named_outs))
        return
    for index in awkward:
        targets[index] = torch.empty_like(x1[index])
    foreach.run(ADDCMUL, lists | {"out": targets}, scalars)
    _copy_prefixes([outs[index] for index in awkward], [targets[index] for index in awkward], None)


def _copy_prefixes(outs: Sequence[Tensor], results: Sequence[Tensor], permit: Tensor | None) -> None:
    for out, result in zip(outs, results, strict=True):
        _copy(out, torch.cat([result.reshape(-1), out.reshape(-1)[result.numel() :]]).view(out.shape), permit)
