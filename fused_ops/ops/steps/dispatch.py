"""A step as one torch.library op, for every rule. Its lists, and their owners, are passed end to end."""

import itertools
from collections.abc import Sequence
from typing import Any

from fused_ops.abi.roles import Role
from fused_ops.ops.steps import step
from fused_ops.ops.steps.groups import FlatGroups, Group, flatten, unflatten
from fused_ops.ops.steps.records import CONTROL_TENSORS, Control, Entries, Lists, Report
from fused_ops.ops.steps.rule import RULES, Rule
from fused_ops.runtime.registration import constant, is_unobserved, register

# Name -> type in the schema
_PARAMETERS = {
    **{"rule": "str", "written": "Tensor(written!)[]", "read": "Tensor[]"},
    **dict.fromkeys(("lengths", "owners", "groups", "offsets"), "int[]"),
    **{"group_floats": "float[]", "group_tensors": "Tensor?[]", "group_integers": "int[]"},
    **{"count_steps": "bool", "max_norm": "float"},
    **dict.fromkeys(CONTROL_TENSORS, "Tensor?"),
    **{name: f"Tensor({name}!)?" for name in Report._fields},
}


def _roles(rule: Rule, count_steps: bool) -> tuple[Role, ...]:
    return rule.counting_roles if count_steps else rule.roles


def _implementation(*arguments: Any) -> None:
    given = dict(zip(_PARAMETERS, arguments, strict=True))
    rule, lists, owners = RULES[given["rule"]], {}, {}
    written, read, owned = iter(given["written"]), iter(given["read"]), iter(given["owners"])
    for role, length in zip(_roles(rule, given["count_steps"]), given["lengths"], strict=True):
        lists[role.name] = list(itertools.islice(written if role.written else read, length))
        if role.optional:
            owners[role.name] = list(itertools.islice(owned, length))
    step.run(
        rule,
        lists,
        Entries(groups=given["groups"], offsets=given["offsets"], owners=owners),
        unflatten(FlatGroups(*map(given.__getitem__, FlatGroups._fields)), rule.settings),
        Control(*map(given.__getitem__, Control._fields)),
        Report(*map(given.__getitem__, Report._fields)),
    )


_SCHEMA = f"_optimizer_step_({', '.join(f'{kind} {name}' for name, kind in _PARAMETERS.items())}) -> ()"
_OP = register(_SCHEMA, _implementation, lambda *_: None, uploads=True)


def step_(
    rule: Rule, lists: Lists, entries: Entries, groups: Sequence[Group], control: Control, report: Report
) -> None:
    """Checks no hyperparameter's range: that is the caller's choice."""
    if is_unobserved(itertools.chain(*lists.values(), [tensor for _, tensor in step.scalars_of(groups, control)])):
        step.run(rule, lists, entries, groups, control, report)
        return
    roles, flat = _roles(rule, control.count_steps), flatten(groups, rule.settings)
    _OP(
        rule=rule.name,
        written=[tensor for role in roles if role.written for tensor in lists.get(role.name, ())],
        read=[tensor for role in roles if not role.written for tensor in lists.get(role.name, ())],
        lengths=[len(lists.get(role.name, ())) for role in roles],
        owners=[place for role in roles if role.optional for place in entries.owners.get(role.name, ())],
        groups=list(entries.groups),
        offsets=list(entries.offsets),
        count_steps=control.count_steps,
        max_norm=constant(control.max_norm),
        **{name: getattr(flat, name) for name in FlatGroups._fields},
        **control.tensors(),
        **{name: getattr(report, name) for name in Report._fields},
    )
