"""How an elementwise list operator is declared, becomes a torch.library op, and runs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.abi import Role
from fused_ops.backends.calls import Argument, JitFunction
from fused_ops.checks import check_list, check_tensors
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.configs import list_kernel
from fused_ops.multi_tensor.engine import Batch, Walk
from fused_ops.multi_tensor.layout import check_metas
from fused_ops.multi_tensor.snapshots import meta_of
from fused_ops.ops.foreach import scalars as scalar_forms
from fused_ops.runtime import memory
from fused_ops.runtime.launch import announce_torch
from fused_ops.runtime.registration import Op, is_unobserved, refuse_derivatives, register
from fused_ops.runtime.scope import context_for
from fused_ops.runtime.specs import register_kernel

# The kernel's tags
SCALAR_INDEX = 0  # where the entry's scalar is
READS_FIRST = 1  # 0 if the entry's first tensor is new, and so counts as zeros

NamedLists = Mapping[str, Sequence[Tensor]]
_INPUT_DTYPES = ("FIRST", "SECOND", "THIRD")
_ELEMENTWISE = JitFunction("fused_ops.ops.foreach.kernels", "elementwise")


class Formula:
    """Declares a formula and registers its kernel. `name` names that kernel, and picks the branch in `kernels.py`.

    `in_torch` serves the torch backend. It is given an entry's inputs, and then its scalar, in float32 or int32.
    """

    def __init__(self, name: str, in_torch: Callable[..., Tensor], revision: int = 1) -> None:
        self.name, self.in_torch = name, in_torch
        self.kernel = register_kernel(list_kernel(name, revision, function=_ELEMENTWISE))


class ListOperator:
    """Describes an operator by its lists, in the caller's order. If it writes none of them, it returns a new list."""

    def __init__(self, name: str, formula: Formula, arguments: tuple[Role, ...], scalars: str | None = None) -> None:
        self.name, self.formula, self.arguments = name, formula, arguments
        self.scalars = scalars  # the name of that argument, if it has one
        self.returns_results = not any(role.written for role in arguments)
        self.inputs = tuple(role for role in arguments if role.read)
        outputs = tuple(role for role in arguments if not role.read)
        if self.returns_results:
            outputs = (Role("out", written=True, read=False, same_dtype=True),)
        self.roles = self.inputs + outputs  # in the kernel's order
        self.result = (outputs or self.inputs)[0]


LIST_OPERATORS: dict[str, ListOperator] = {}  # the public ones, by name
_OPS: dict[str, Op] = {}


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
    """Runs the operator on one batch.

    `scalars` is flat, and on the batch's device. Where `reads_first` is false, the first input counts as zeros.
    """
    one_each = scalars is not None and scalars.numel() > 1
    if batch.has_kernels:
        tags = {}
        if one_each:  # a tag is otherwise 0
            tags[SCALAR_INDEX] = tuple(range(len(batch.layout.metas[0].shapes)))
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
    out_is_new: bool = False,
) -> None:
    """Runs the operator. `lists` has a list for each of its roles, and so has the outputs too."""
    ordered = [lists[role.name] for role in operator.roles]
    name, flat, also_read = operator.scalars or "", scalars, []
    if isinstance(scalars, Tensor):
        scalar_forms.check(name, scalars, len(ordered[0]))
        backend = None if scalars.is_cpu else context_for(scalars.device).executor
        flat = memory.readable(name, scalars, backend).detach().reshape(-1)
        also_read.append((name, scalars))
    with engine.Batches(operator.roles, ordered, also_read=also_read, last_is_new=out_is_new) as batches:
        walk, placed = walk_of(operator, reads_first is not None), []
        for batch in batches:
            placed.append((batch, None if flat is None else scalar_forms.for_batch(name, flat, batch)))
            batch.prepare(operator.name, walk)
        for batch, local in placed:
            run_batch(operator, batch, local, reads_first)


def _allocate_and_run(operator: ListOperator, lists: NamedLists, scalars: scalar_forms.Checked | None) -> list[Tensor]:
    if not operator.returns_results:
        run(operator, lists, scalars)
        return []
    lead = operator.inputs[0].name
    try:
        out = list(map(torch.empty_like, lists[lead]))
    except (TypeError, RuntimeError):
        check_tensors(lead, lists[lead])
        raise
    device = None
    for tensor in out:
        if tensor.device != device:
            device = tensor.device
            executor = context_for(device).executor
        executor.prepare_output(tensor)
    run(operator, {**lists, operator.result.name: out}, scalars, out_is_new=True)
    return out


def _schema(operator: ListOperator) -> str:
    parameters = [f"{'Tensor(a!)[]' if role.written else 'Tensor[]'} {role.name}" for role in operator.arguments]
    if operator.scalars:
        parameters.append(f"Tensor {operator.scalars}")
    return f"{operator.name}({', '.join(parameters)}) -> {'Tensor[]' if operator.returns_results else '()'}"


def declare(name: str, formula: Formula, arguments: tuple[Role, ...], scalars: str | None = None) -> ListOperator:
    """Registers its op, and gives it a place in `fused-ops check`, `bench`, `tune` and `audit`."""
    operator = ListOperator(name, formula, arguments, scalars)

    def unpacked(given: Sequence[Any]) -> tuple[NamedLists, Tensor | None]:
        return dict(zip([role.name for role in arguments], given, strict=False)), given[-1] if scalars else None

    def implementation(*given: Any) -> list[Tensor] | None:
        results = _allocate_and_run(operator, *unpacked(given))
        return results if operator.returns_results else None

    def fake(*given: Any) -> list[Tensor] | None:
        lists, scalar_tensor = unpacked(given)
        roles = [role for role in operator.roles if role.name in lists]
        lead = lists[roles[0].name]
        if scalars and scalar_tensor is not None:
            scalar_forms.check(scalars, scalar_tensor, len(lead))
        check_metas(roles, [meta_of(lists[role.name]) for role in roles])
        return list(map(torch.empty_like, lead)) if operator.returns_results else None

    _OPS[name] = register(_schema(operator), implementation, fake, uploads=True)
    LIST_OPERATORS[name] = operator
    return operator


def declare_twins(
    formula: Formula, inputs: tuple[Role, ...], scalars: str = "scalars"
) -> tuple[ListOperator, ListOperator]:
    """Declares the operator that returns its results, and the one that stores them in its first list."""
    first, *others = inputs
    return (
        declare(formula.name, formula, inputs, scalars),
        declare(f"{formula.name}_", formula, (dataclasses.replace(first, written=True), *others), scalars),
    )


def call(operator: ListOperator, scalars: object = None, **lists: Sequence[Tensor]) -> list[Tensor]:
    """Checks the arguments and runs the operator. Returns its results, if it returns any."""
    everything: list[Tensor] = []
    for name, tensors in lists.items():
        check_list(name, tensors)
        everything += tensors
    checked = None
    if operator.scalars:
        checked = scalar_forms.checked(operator.scalars, scalars, len(lists[operator.inputs[0].name]))
    if isinstance(checked, Tensor):
        everything.append(checked)
    is_direct = is_unobserved(everything)
    if not is_direct:  # the op's schema would word this badly. Otherwise the engine checks, once for each layout
        for name, tensors in lists.items():
            check_tensors(name, tensors)
    refuse_derivatives(operator.name, everything)
    if is_direct:
        return _allocate_and_run(operator, lists, checked)
    arguments: list[object] = [lists[role.name] for role in operator.arguments]
    if checked is not None:
        arguments.append(scalar_forms.as_tensor(checked))
    results = _OPS[operator.name](*arguments)
    return results if operator.returns_results else []
