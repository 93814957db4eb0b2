"""Gathers parameters, gradients and state into the lists of one Adam step. This is much of a step's host time."""

import operator
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.abi.adam import OPTIONAL_LISTS, SCALE_LISTS, Lists
from fused_ops.ops.adam import block_order
from fused_ops.ops.adam.moment_codes import STATE_KEYS
from fused_ops.ops.adam.records import Entries
from fused_ops.optim import _adam_state, _coded_state
from fused_ops.optim._options import ParamGroup

State = dict[str, Any]


class Active(NamedTuple):
    """The parameters to step, of all groups."""

    params: list[Tensor]
    grads: list[Tensor]
    entries: Entries


def active(param_groups: Sequence[ParamGroup], only: Container[int] | None = None) -> Active:
    """Those that have gradients. `only` narrows them down, by their numbers in the optimizer."""
    params: list[Tensor] = []
    grads: list[Tensor] = []
    groups: list[int] = []
    owners: dict[str, list[int]] = {name: [] for name in OPTIONAL_LISTS}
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
        if group["amsgrad"]:
            owners["max_exp_avg_sqs"].extend(places)
        if group["ema_decay"] is not None:
            owners["emas"].extend(places)
        if group["rounding"] == "kahan":
            owners["compensations"].extend([k for k in places if _adam_state.is_compensated(params[k], group)])
    entries = Entries(groups=groups, offsets=[0] * len(params), owners=owners)
    return Active(params=params, grads=grads, entries=entries)


def states_of(params: list[Tensor], state: dict[Tensor, State]) -> list[State]:
    """Hashing a tensor runs Python, so state that is in the order of the parameters is not looked up."""
    is_eager = not torch.compiler.is_compiling()
    if is_eager and len(params) == len(state) and all(map(operator.is_, params, state)):
        return list(state.values())
    return [state[param] for param in params]


def _lists(chosen: Active, states: list[State], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor]) -> Lists:
    owners = chosen.entries.owners
    return Lists(
        params=chosen.params,
        grads=chosen.grads,
        exp_avgs=exp_avgs,
        exp_avg_sqs=exp_avg_sqs,
        steps=[state["step"] for state in states],
        max_exp_avg_sqs=[states[place]["max_exp_avg_sq"] for place in owners["max_exp_avg_sqs"]],
        emas=[states[place]["ema"] for place in owners["emas"]],
        compensations=[states[place]["compensation"] for place in owners["compensations"]],
    )


def of_floats(chosen: Active, states: list[State]) -> tuple[Lists, Entries]:
    """Raises KeyError if any state is missing, or is 8-bit."""
    moments = [state["exp_avg"] for state in states], [state["exp_avg_sq"] for state in states]
    return _lists(chosen, states, *moments), chosen.entries


def _in_block_order(chosen: Active, states: list[State], coded: list[int]) -> tuple[Active, list[State]]:
    """With views in place of the tensors whose codes have another order of dimensions."""
    params, grads, states = list(chosen.params), list(chosen.grads), list(states)
    for place in coded:
        state = states[place]
        if state["block_order"] not in block_order.CONTIGUOUS:
            order = block_order.to_dims(state["block_order"])
            params[place], grads[place] = params[place].permute(order), grads[place].permute(order)
            states[place] = state | {key: state[key].permute(order) for key in ("ema", "compensation") if key in state}
    return Active(params=params, grads=grads, entries=chosen.entries), states


def of_any_kind(chosen: Active, states: list[State]) -> tuple[Lists, Entries]:
    """Raises KeyError if any state is missing, or has floats that are yet to be coded."""
    if any(map(_coded_state.has_assigned_floats, states)):
        raise KeyError("exp_avg")
    are_coded = [_coded_state.is_coded(state) for state in states]
    coded = [place for place, is_coded in enumerate(are_coded) if is_coded]
    chosen, states = _in_block_order(chosen, states, coded)
    kinds = list(zip(states, are_coded, strict=True))
    exp_avgs = [state[STATE_KEYS["exp_avgs"] if is_coded else "exp_avg"] for state, is_coded in kinds]
    exp_avg_sqs = [state[STATE_KEYS["exp_avg_sqs"] if is_coded else "exp_avg_sq"] for state, is_coded in kinds]
    scales: dict[str, Any] = {name: [states[place][STATE_KEYS[name]] for place in coded] for name in SCALE_LISTS}
    owners = {**chosen.entries.owners, **{name: coded for name in SCALE_LISTS}}  # noqa: C420 (torch.compile)
    return _lists(chosen, states, exp_avgs, exp_avg_sqs)._replace(**scales), chosen.entries._replace(owners=owners)
