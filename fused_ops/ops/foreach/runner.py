"""The one runner of every elementwise list operator."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fused_ops.abi.foreach import READS_FIRST, SCALAR_INDEX
from fused_ops.backends.calls import Argument
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.batch import Batch, Walk
from fused_ops.ops.foreach import scalars as scalar_forms
from fused_ops.ops.foreach.operators import ListOperator
from fused_ops.runtime import memory
from fused_ops.runtime.launch import announce_torch
from fused_ops.runtime.scope import context_for

NamedLists = Mapping[str, Sequence[Tensor]]
_INPUT_DTYPES = ("FIRST", "SECOND", "THIRD")


@functools.lru_cache(maxsize=64)
def walk_of(operator: ListOperator, some_are_new: bool = False) -> Walk:
    given = _INPUT_DTYPES[: len(operator.inputs)]
    if not operator.result.read:
        given += ("OUT",)
    arguments: dict[str, Argument] = {name: None for name in (*_INPUT_DTYPES, "OUT") if name not in given}
    arguments |= {"FORMULA": operator.formula.name, "SOME_ARE_NEW": some_are_new}
    return Walk(operator.formula.kernel, dtype_parameters=given, arguments=tuple(arguments.items()))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def run_batch(
    operator: ListOperator, batch: Batch, scalars: Tensor | None, reads_first: Sequence[bool] | None = None
) -> None:
    """`scalars` is flat, and on the batch's device. Where `reads_first` is false, the first input counts as zeros."""
    one_each = scalars is not None and scalars.numel() > 1
    if batch.has_kernels:
        tags = {}
        if one_each:  # a tag is otherwise 0
            tags[SCALAR_INDEX] = tuple(range(len(batch.lists[0])))
        if reads_first is not None:
            tags[READS_FIRST] = tuple(map(int, reads_first))
        batch.run(walk_of(operator, reads_first is not None), tags, scalars)
    elif announce_torch(operator.formula.kernel):
        for entry, tensors in batch.entries():
            values = [_widened(tensors[role.name]) for role in operator.inputs]
            if reads_first is not None and not reads_first[entry]:
                values[0] = torch.zeros_like(values[0])
            if scalars is not None:
                values.append(_widened(scalars[entry if one_each else 0]))
            tensors[operator.result.name].copy_(operator.formula.in_torch(*values))


def run(
    operator: ListOperator,
    lists: NamedLists,
    scalars: scalar_forms.Checked | None = None,
    reads_first: Sequence[bool] | None = None,
) -> None:
    """`lists` has one for each of the operator's roles."""
    ordered = [lists[role.name] for role in operator.roles]
    name, flat, also_read = operator.scalars or "", scalars, []
    if isinstance(scalars, Tensor):
        scalar_forms.check(name, scalars, len(ordered[0]))
        backend = None if scalars.is_cpu else context_for(scalars.device).executor
        flat = memory.readable(name, scalars, backend).detach().reshape(-1)
        also_read.append((name, scalars))
    with engine.batches(operator.roles, ordered, also_read=also_read) as batches:
        placed = [None if flat is None else scalar_forms.for_batch(name, flat, batch) for batch in batches]
        for batch in batches:
            batch.prepare(operator.name, walk_of(operator, reads_first is not None))
        for batch, local in zip(batches, placed, strict=True):
            run_batch(operator, batch, local, reads_first)
