"""Gathers parameters, gradients and state into the lists of one step. This is much of a step's host time."""

import operator
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.ops.steps.records import Entries
from fused_ops.ops.steps.rule import COMPENSATION, EMA, Rule, State
from fused_ops.optim import _state
from fused_ops.optim._options import ParamGroup


class Active(NamedTuple):
    """Holds the parameters to step, of all groups."""

    params: list[Tensor]
    grads: list[Tensor]
    entries: Entries


def active(rule: Rule, param_groups: Sequence[ParamGroup], only: Container[int] | None = None) -> Active:
    """Returns those that have gradients. `only` narrows them down, by their numbers in the optimizer."""
    params: list[Tensor] = []
    grads: list[Tensor] = []
    groups: list[int] = []
    owners: dict[str, list[int]] = {role.name: [] for role in rule.roles if role.optional}
    first = 0  # the number of the group's first parameter
    for index, group in enumerate(param_groups):
        members = group["params"]
        if only is None:
            own_grads = [param.grad for param in members]
        else:
            own_grads = [param.grad if number in only else None for number, param in enumerate(members, first)]
        first += len(members)
        if not all([grad is not None for grad in own_grads]):  # noqa: C419 (a list is faster)
            kept = [place for place, grad in enumerate(own_grads) if grad is not None]
            members, own_grads = [members[place] for place in kept], [own_grads[place] for place in kept]
        places = range(len(params), len(params) + len(members))
        params.extend(members)
        grads.extend(own_grads)
        groups.extend([index] * len(members))
        for one in rule.state:
            if one.is_optional and (one.is_wanted is None or one.is_wanted(group)):
                owners[one.list_name].extend([k for k in places if _state.shape_of(one, params[k]) is not None])
        if group["ema_decay"] is not None:
            owners[EMA.list_name].extend(places)
        if group["rounding"] == "kahan":
            owners[COMPENSATION.list_name].extend([k for k in places if _state.is_compensated(params[k], group)])
    return Active(params=params, grads=grads, entries=Entries(groups=groups, offsets=[0] * len(params), owners=owners))


def states_of(params: list[Tensor], state: dict[Tensor, dict[str, Any]]) -> list[dict[str, Any]]:
    """Hashing a tensor runs Python, so state that is in the order of the parameters is not looked up."""
    is_eager = not torch.compiler.is_compiling()
    if is_eager and len(params) == len(state) and all(map(operator.is_, params, state)):
        return list(state.values())
    return [state[param] for param in params]


def gathered(declared: Sequence[State], chosen: Active, states: list[dict[str, Any]]) -> dict[str, list[Tensor]]:
    """Raises KeyError if any state is missing."""
    lists = {"params": chosen.params, "grads": chosen.grads, "steps": [state["step"] for state in states]}
    for one in (*declared, EMA, COMPENSATION):
        key, owners = one.key, chosen.entries.owners.get(one.list_name)
        lists[one.list_name] = [state[key] for state in states] if owners is None else [states[k][key] for k in owners]
    return lists
