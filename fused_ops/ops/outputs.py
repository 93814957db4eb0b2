"""Results in tensors that the caller supplies, for `aclnn`: written directly where that is safe, or else copied."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.overlap import Region, overlapping_pairs, overlaps_itself
from fused_ops.ops.foreach import functions as foreach
from fused_ops.ops.registration import is_unobserved, register
from fused_ops.ops.rows.dispatch import call, needs_gradient
from fused_ops.ops.rows.forward import forward
from fused_ops.ops.rows.operators import Operands, RowOperator
from fused_ops.runtime import memory, scope

_Named = Mapping[str, Tensor]


def _shared(written: str, other: str) -> ArgumentError:
    return ArgumentError(f"{written} and {other} share memory, and {written} is written; expected no overlap")


def _check_writable(outs: _Named) -> None:
    for name, out in outs.items():
        if torch.is_grad_enabled() and out.requires_grad:
            raise ArgumentError(f"{name} requires grad; expected an output that autograd does not track")
        for part in memory.parts(out):
            memory.check(name, part, written=True)
            if overlaps_itself(part.shape, part.stride()):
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
    """All that can be known of tensors that have no addresses yet."""
    earlier: dict[Tensor, str] = {}
    for name, out in outs.items():
        if out in earlier and out.numel():
            raise _shared(earlier[out], name)
        earlier[out] = name


def _check_apart(outs: _Named, inputs: _Named, may_replace: Callable[[str, str], bool]) -> None:
    """An output may have exactly the elements of an input that it `may_replace`."""
    if torch.compiler.is_compiling():
        return
    names, tensors = [], []
    for name, tensor in {**outs, **inputs}.items():
        for part in memory.parts(tensor):
            memory.check(name, part)
            if not part._is_zerotensor():
                names.append(name)
                tensors.append(part)
    regions = [Region.of(tensor) for tensor in tensors]
    starts, sizes = np.array([r.address for r in regions]), np.array([r.span_bytes() for r in regions])
    for pair in overlapping_pairs(starts, sizes, np.array([name in outs for name in names]), regions.__getitem__):
        out, other = sorted(pair)
        in_place = may_replace(names[out], names[other]) and regions[out].same_elements(regions[other])
        if tensors[out].device == tensors[other].device and not in_place:
            raise _shared(names[out], names[other])


def _is_plain(out: Tensor) -> bool:
    return out.is_contiguous() and not memory.needs_copy(out, scope.site_for(out.device).runner)


def _copy(out: Tensor, result: Tensor, permit: Tensor | None) -> Tensor:
    if permit is not None:
        result = torch.where(permit.to(result.device), result, 0)
    return out if scope.is_dry_run() else out.copy_(result)


def rows_into(operator: RowOperator, operands: Operands, eps: float, outs: Mapping[str, Tensor | None]) -> list[Tensor]:
    """`outs` has an item for each result, starting with "out", which may be x itself. Any may be None."""
    given = {name: out for name, out in outs.items() if out is not None}
    inputs = {name: tensor for name, tensor in zip(operator.names, operands, strict=True) if tensor is not None}
    direct, permit = None, _permit(given)
    if given:
        _check_writable(given)
        _check_distinct(given)
        _check_apart(given, inputs, lambda out, other: (out, other) == ("out", "x"))
    if "out" in given and is_unobserved([*operands, given["out"]]) and not needs_gradient(operands):
        in_place = given["out"].data_ptr() == inputs["x"].data_ptr()
        if _is_plain(given["out"]) and not in_place:
            direct = given["out"]

    if direct is None:
        results = call(operator, operands, eps, with_stats=True)
    else:
        results = [result for result in forward(operator, operands, eps, True, direct) if result is not None]
        torch.autograd.graph.increment_version(direct)
    return [
        result.to(results[0].dtype) if out is None else out if out is result else _copy(out, result, permit)
        for out, result in zip(outs.values(), results, strict=True)
    ]


def _prefix(out: Tensor, lead: Tensor) -> Tensor | None:
    """The elements of `out` that take a result shaped as `lead`, if they are a view."""
    if out.shape == lead.shape:
        return out
    if torch.compiler.is_compiling() or not _is_plain(out):
        return None
    return out.view(-1)[: lead.numel()].view(lead.shape)


def _by_name(name: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{name}[{index}]": tensor for index, tensor in enumerate(tensors)}


def _same_entry(name: str, other: str) -> bool:
    return name.partition("[")[2] == other.partition("[")[2]


def addcmul_into(
    x1: Sequence[Tensor], x2: Sequence[Tensor], x3: Sequence[Tensor], scalars: Tensor, outs: Sequence[Tensor]
) -> None:
    """Each result goes to the first elements of its `out`, in logical order."""
    foreach.prepare(x1, x2, x3, scalars)
    _check_writable(_by_name("out", outs))
    _check_distinct(_by_name("out", outs))
    prefixes = [_prefix(out, lead) for out, lead in zip(outs, x1, strict=True)]
    awkward = [index for index, prefix in enumerate(prefixes) if prefix is None]
    targets = [out if prefix is None else prefix for out, prefix in zip(outs, prefixes, strict=True)]
    is_direct = is_unobserved([*x1, *x2, *x3, *outs, scalars])
    if awkward or not is_direct:  # otherwise the engine sees every output, and checks
        inputs = _by_name("x1", x1) | _by_name("x2", x2) | _by_name("x3", x3) | {"scalars": scalars}
        _check_apart(_by_name("out", targets), inputs, _same_entry)
    if not is_direct:
        _copy_prefixes(outs, foreach.foreach_addcmul(x1, x2, x3, scalars), _permit(_by_name("out", outs)))
        return
    for index in awkward:
        targets[index] = torch.empty_like(x1[index])
    foreach.addcmul_into(x1, x2, x3, scalars, targets)
    _copy_prefixes([outs[index] for index in awkward], [targets[index] for index in awkward], None)


def _copy_prefixes(outs: Sequence[Tensor], results: Sequence[Tensor], permit: Tensor | None) -> None:
    for out, result in zip(outs, results, strict=True):
        _copy(out, torch.cat([result.reshape(-1), out.reshape(-1)[result.numel() :]]).view(out.shape), permit)
