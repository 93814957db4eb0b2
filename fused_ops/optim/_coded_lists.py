"""Gathers the lists of an Adam step in which some moments are 8-bit."""

from typing import Any

from fused_ops.ops.adam import block_order
from fused_ops.ops.adam.moment_codes import SCALE_LISTS, STATE_KEYS
from fused_ops.ops.adam.rule import ADAM
from fused_ops.ops.steps.records import Entries, Lists
from fused_ops.optim import _coded_state, _lists
from fused_ops.optim._lists import Active

State = dict[str, Any]


def _in_block_order(chosen: Active, states: list[State], coded: list[int]) -> tuple[Active, list[State]]:
    """Puts views in place of the tensors whose codes have another order of dimensions."""
    params, grads, states = list(chosen.params), list(chosen.grads), list(states)
    for place in coded:
        state = states[place]
        if state["block_order"] not in block_order.CONTIGUOUS:
            order = block_order.to_dims(state["block_order"])
            params[place], grads[place] = params[place].permute(order), grads[place].permute(order)
            states[place] = state | {key: state[key].permute(order) for key in ("ema", "compensation") if key in state}
    return Active(params=params, grads=grads, entries=chosen.entries), states


def gathered(chosen: Active, states: list[State]) -> tuple[Lists, Entries]:
    """Raises KeyError if any state is missing, or has floats that are yet to be coded."""
    if any(map(_coded_state.has_assigned_floats, states)):
        raise KeyError("exp_avg")
    are_coded = [_coded_state.is_coded(state) for state in states]
    coded = [place for place, is_coded in enumerate(are_coded) if is_coded]
    chosen, states = _in_block_order(chosen, states, coded)
    lists = _lists.gathered([one for one in ADAM.state if one.is_optional], chosen, states)
    kinds = list(zip(states, are_coded, strict=True))
    for name, key in (("exp_avgs", "exp_avg"), ("exp_avg_sqs", "exp_avg_sq")):
        lists[name] = [state[STATE_KEYS[name] if is_coded else key] for state, is_coded in kinds]
    for name in SCALE_LISTS:
        lists[name] = [states[place][STATE_KEYS[name]] for place in coded]
    owners = {**chosen.entries.owners, **{name: coded for name in SCALE_LISTS}}  # noqa: C420 (torch.compile)
    return lists, Entries(groups=chosen.entries.groups, offsets=chosen.entries.offsets, owners=owners)
