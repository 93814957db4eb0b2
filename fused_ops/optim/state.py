"""Makes the state of a rule and of the shared options, and gathers it into a step. That is much of the host time."""

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.ops import shards
from fused_ops.optim.groups import Group, ParamGroup
from fused_ops.optim.rule import COMPENSATION, EMA, Rule, State, Step

SHARED_DTYPES = {"ema": torch.float32, "compensation": torch.bfloat16}


def float_dtype(one: State, param: Tensor, group: ParamGroup) -> torch.dtype:
    """Returns the dtype of state that is kept as floats."""
    if one.shape_for is not None or group["state_dtype"] == torch.int8:
        return torch.float32
    return group["state_dtype"] or (torch.float32 if param.dtype == torch.float16 else param.dtype)


def _is_compensated(param: Tensor, group: ParamGroup) -> bool:
    return group["rounding"] == "kahan" and param.dtype != torch.float32


def _shape_of(one: State, param: Tensor) -> Sequence[int] | None:
    """Returns the state's shape, or None if this parameter keeps no such state."""
    return param.shape if one.shape_for is None else one.shape_for(param.shape)


def required_keys(rule: Rule, param: Tensor) -> list[str]:
    """Returns the keys that a parameter has once it has been stepped, whatever its group's options."""
    return ["step", *[one.key for one in rule.state if one.is_wanted is None and _shape_of(one, param) is not None]]


def template_for(one: State, param: Tensor) -> Tensor:
    """Returns a tensor with the state's shape, layout and device."""
    shape = _shape_of(one, param)
    if shape is None or (one.role.is_elementwise and tuple(shape) == param.shape):
        return param
    return torch.empty(tuple(shape), dtype=torch.float32, device=param.device)


def dtypes_by_key(declared: Sequence[State], param: Tensor, group: ParamGroup) -> dict[str, torch.dtype]:
    """Returns the state that the group's options call for, apart from the count."""
    dtypes = {
        one.key: float_dtype(one, param, group)
        for one in declared
        if _shape_of(one, param) is not None and (one.is_wanted is None or one.is_wanted(group))
    }
    if group["ema_decay"] is not None:
        dtypes["ema"] = SHARED_DTYPES["ema"]
    if _is_compensated(param, group):
        dtypes["compensation"] = SHARED_DTYPES["compensation"]
    return dtypes


def fill_state(declared: Sequence[State], param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
    """Makes whatever the state lacks."""
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.float32, device=shards.local(param).device)
    by_key = {one.key: one for one in declared}
    for key, dtype in dtypes_by_key(declared, param, group).items():
        if key not in state:
            state[key] = torch.zeros_like(template_for(by_key[key], param) if key in by_key else param, dtype=dtype)
            if key == "ema":
                state[key].copy_(param.detach())


def step_without_state(
    rule: Rule, param_groups: Sequence[ParamGroup], groups: Sequence[Group], only: Container[int] | None
) -> Step:
    """Returns a step of the parameters that have gradients. `only` narrows them down, by their numbers."""
    params: list[Tensor] = []
    grads: list[Tensor] = []
    group_indices: list[int] = []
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
        entries = range(len(params), len(params) + len(members))
        params.extend(members)
        grads.extend(own_grads)
        group_indices.extend([index] * len(members))
        for one in rule.state:
            if one.is_optional and (one.is_wanted is None or one.is_wanted(group)):
                owners[one.list_name].extend([k for k in entries if _shape_of(one, params[k]) is not None])
        if group["ema_decay"] is not None:
            owners[EMA.list_name].extend(entries)
        if group["rounding"] == "kahan":
            owners[COMPENSATION.list_name].extend([k for k in entries if _is_compensated(params[k], group)])
    return Step(
        rule=rule,
        lists={"params": params, "grads": grads},
        owners={**owners},
        groups=groups,
        group_indices=group_indices,
        offsets=[0] * len(params),
        count_steps=True,
    )


def states_of(params: Sequence[Tensor], state: dict[Tensor, dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns each parameter's state. Hashing a tensor is slow, so state that is in order is not looked up."""
    is_eager = not torch.compiler.is_compiling()
    if is_eager and len(params) == len(state) and all(map(operator.is_, params, state)):
        return list(state.values())
    return [state[param] for param in params]


def add_state(step: Step, declared: Sequence[State], states: Sequence[dict[str, Any]]) -> bool:
    """Adds the lists of the counts, the declared state and the shared state. Returns False if any is missing."""
    try:  # cheaper than looking for each key first
        step.lists["steps"] = [state["step"] for state in states]
        for one in (*declared, EMA, COMPENSATION):
            key, name = one.key, one.list_name
            owners = step.owners.get(name)
            step.lists[name] = [state[key] for state in states] if owners is None else [states[k][key] for k in owners]
    except KeyError:
        return False
    return True
