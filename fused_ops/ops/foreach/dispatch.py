"""The elementwise list operators as torch.library ops, and the way from a public function to them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.abi.roles import Role
from fused_ops.checks import check_list, check_tensors
from fused_ops.multi_tensor.layout import check_metas
from fused_ops.multi_tensor.snapshots import meta_of
from fused_ops.ops.foreach import scalars as scalar_forms
from fused_ops.ops.foreach.operators import Formula, ListOperator
from fused_ops.ops.foreach.runner import NamedLists, run
from fused_ops.runtime.registration import Op, is_unobserved, refuse_derivatives, register
from fused_ops.runtime.scope import context_for

LIST_OPERATORS: dict[str, ListOperator] = {}  # the public ones, by name
_OPS: dict[str, Op] = {}


def _run(operator: ListOperator, lists: NamedLists, scalars: scalar_forms.Checked | None) -> list[Tensor]:
    if not operator.returns_results:
        run(operator, lists, scalars)
        return []
    out = list(map(torch.empty_like, lists[operator.inputs[0].name]))
    backends = {device: context_for(device).executor for device in {tensor.device for tensor in out}}
    for tensor in out:
        backends[tensor.device].prepare_output(tensor)
    run(operator, {**lists, operator.result.name: out}, scalars)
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
        results = _run(operator, *unpacked(given))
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
        declare(f"{formula.name}_", formula, (first._replace(written=True), *others), scalars),
    )


def checked_arguments(
    operator: ListOperator, lists: NamedLists, scalars: object
) -> tuple[list[Tensor], scalar_forms.Checked | None]:
    """Makes the checks that the op's schema cannot word well, and returns all the tensors, and the scalars."""
    everything: list[Tensor] = []
    for name, tensors in lists.items():
        check_list(name, tensors)
        check_tensors(name, tensors)
        everything += tensors
    checked = None
    if operator.scalars:
        checked = scalar_forms.checked(operator.scalars, scalars, len(lists[operator.inputs[0].name]))
    if isinstance(checked, Tensor):
        everything.append(checked)
    refuse_derivatives(operator.name, everything)
    return everything, checked


def call(operator: ListOperator, scalars: object = None, **lists: Sequence[Tensor]) -> list[Tensor]:
    """Returns the results, if the operator returns any."""
    everything, checked = checked_arguments(operator, lists, scalars)
    if is_unobserved(everything):
        return _run(operator, lists, checked)
    arguments: list[object] = [lists[role.name] for role in operator.arguments]
    if checked is not None:
        arguments.append(scalar_forms.as_tensor(checked))
    results = _OPS[operator.name](*arguments)
    return results if operator.returns_results else []
