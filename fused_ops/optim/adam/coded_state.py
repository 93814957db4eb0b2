"""A parameter's 8-bit moments, as entries of its state. `moment_codes` has the format of their values.

The keys differ from those of float moments, so that nothing can take one kind for the other. `block_order` lists the
parameter's dimensions from slowest to fastest in memory, as they were when the state was made. The codes are
contiguous, and are those of the parameter permuted so. Nothing depends on the sharding, so blocks mean the same
wherever they are loaded. A rank whose shard would cut a block works on the gathered tensor.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.optim import blank_state, checkpoints
from fused_ops.optim.adam import moment_codes
from fused_ops.optim.adam.moment_codes import BLOCK_SIZE, SCALE_LISTS, STATE_KEYS, Coded
from fused_ops.optim.groups import ParamGroup, Scheduled
from fused_ops.optim.rule import Step
from fused_ops.optim.state import add_state
from fused_ops.runtime.addresses import is_dense

_State = dict[str, Any]

KEYS = (*STATE_KEYS.values(), "block_order")
_FLOAT_KEYS = {*checkpoints.MOMENTS, "max_exp_avg_sq"}
FEWEST_ELEMENTS = 4096  # smaller tensors, such as biases and norms' weights, would save next to nothing
_PIECE = 2**18  # elements that are floats at once while a checkpoint is converted
_MOST_DIMENSIONS = 9  # for which `block_order` has digits


def block_order_of(dims: Sequence[int]) -> int:
    """Returns one integer with a digit for each dimension, counted from 1. torch cannot flatten a tuple in a state."""
    return int("".join(str(dim + 1) for dim in dims))


def dims_of(block_order: int) -> list[int]:
    return [int(digit) - 1 for digit in str(block_order)]


_CONTIGUOUS_ORDERS = tuple(block_order_of(range(rank)) for rank in range(1, _MOST_DIMENSIONS + 1))


def is_coded(state: _State) -> bool:
    return "exp_avg_codes" in state


def _has_whole_blocks_in_a_row(shape: Sequence[int]) -> bool:
    return math.prod(shape[1:]) % BLOCK_SIZE == 0


def shards_cut_blocks(param: Tensor) -> bool:
    """Returns False only if every rank's shard is whole blocks, in order, with the matching shard of the scales."""
    # The scales' last dimension counts blocks along this one of the parameter, and those after it.
    blocks_dim = 1 if _has_whole_blocks_in_a_row(param.shape) else 0
    parts = shards.pieces_along(param, blocks_dim)
    is_even = param.shape[blocks_dim] % parts == 0 and math.prod(param.shape[blocks_dim:]) % (parts * BLOCK_SIZE) == 0
    cuts_later_dim = any(shards.pieces_along(param, dim) > 1 for dim in range(blocks_dim + 1, param.dim()))
    return cuts_later_dim or (parts > 1 and not is_even)


def refuse_fsdp1(params: Sequence[Tensor], group: ParamGroup) -> None:
    if group["state_dtype"] == torch.int8:
        shards.refuse_fsdp1(params, "8-bit moments", "Its checkpoints take only state with a value for each element")


def gets_codes(param: Tensor, group: ParamGroup) -> bool:
    refuse_fsdp1([param], group)
    suits = param.numel() >= FEWEST_ELEMENTS and param.dim() <= _MOST_DIMENSIONS
    return group["state_dtype"] == torch.int8 and suits


def memory_order(param: Tensor) -> tuple[int, ...]:
    if shards.is_distributed(param) or param.is_contiguous() or not is_dense(param.shape, param.stride()):
        return tuple(range(param.dim()))
    return tuple(sorted(range(param.dim()), key=lambda dim: -param.stride()[dim]))


def _scales_shape(shape: Sequence[int]) -> list[int]:
    """The scales have a row for each of the parameter's where possible, so that the two can be sharded alike."""
    if _has_whole_blocks_in_a_row(shape):
        return [shape[0], math.prod(shape[1:]) // BLOCK_SIZE]
    return [-(-math.prod(shape) // BLOCK_SIZE)]


def zeros(param: Tensor) -> _State:
    order = memory_order(param)
    shape = [param.shape[dim] for dim in order]
    by_rows = shards_cut_blocks(param)
    state: _State = {"block_order": block_order_of(order)}
    for key in STATE_KEYS.values():
        if key.endswith("codes"):
            state[key] = shards.zeros(shape, torch.int8, like=param)
        else:
            state[key] = shards.zeros(_scales_shape(shape), torch.float32, like=param, by_rows=by_rows)
    return state


def codes_as_parameter(state: _State) -> Tensor:
    """Returns a view of the codes with the parameter's shape, layout and sharding."""
    order = dims_of(state["block_order"])
    return state["exp_avg_codes"].permute([order.index(dim) for dim in range(len(order))])


def _workable(tensor: Tensor, param: Tensor) -> Tensor:
    """Returns the part of a state tensor that this rank can code by itself."""
    return shards.gathered(tensor) if shards_cut_blocks(param) else shards.local(tensor)


def _write_back(tensor: Tensor, workable: Tensor, param: Tensor) -> None:
    if shards_cut_blocks(param):
        shards.copy_own_part(tensor, workable)


def pieces(count: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + _PIECE, count)) for start in range(0, count, _PIECE))


def _elements(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Returns those elements, in logical order, without a copy of the whole."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    return tensor[torch.unravel_index(torch.arange(start, stop, device=tensor.device), tensor.shape)]


def _check_sharded_alike(name: str, value: Tensor, param: Tensor) -> None:
    if shards.sharding_of(value) != shards.sharding_of(param):
        raise ArgumentError(f"{name} is not sharded as its parameter is")


def _checked(name: str, saved: _State, param: Tensor) -> _State:
    """Returns the saved codes and scales, checked, on the parameter's device."""
    number = saved["block_order"]
    order = dims_of(number) if type(number) is int and 1 <= number < 10**_MOST_DIMENSIONS else []
    if not order or sorted(order) != list(range(param.dim())):
        raise ArgumentError(f"in {name}, block_order is {number!r:.80}; expected an order of {param.dim()} dimensions")
    if shards.is_distributed(param) and number not in _CONTIGUOUS_ORDERS:
        raise ArgumentError(f"{name} has 8-bit moments of a weight in another layout; load a float_state_dict()")
    shape = [param.shape[dim] for dim in order]
    state: _State = {"block_order": number}
    for key in STATE_KEYS.values():
        label, value = f"in {name}, the saved {key}", saved[key]
        if key.endswith("codes"):
            checkpoints.check_saved(label, value, shape, param.device, [torch.int8])
        else:
            checkpoints.check_saved(label, value, _scales_shape(shape), param.device, [torch.float32])
        _check_sharded_alike(label, value, param)
        state[key] = value.to(param.device).contiguous()
    return state


def from_floats(name: str, saved: _State, param: Tensor, eps: Scheduled) -> _State:
    """Codes saved float moments. It rounds to nearest, since this happens only once."""
    for key in checkpoints.MOMENTS:
        checkpoints.check_saved(f"in {name}, the saved {key}", saved[key], param.shape, param.device)
        _check_sharded_alike(f"in {name}, the saved {key}", saved[key], param)
    order = memory_order(param)
    moments = [_workable(saved[key], param).permute(order) for key in checkpoints.MOMENTS]
    return from_pieces(lambda start, stop: [_elements(moment, start, stop) for moment in moments], param, eps)


def from_pieces(moments_between: Callable[[int, int], Sequence[Tensor]], param: Tensor, eps: Scheduled) -> _State:
    """Codes the two moments that the function gives for each run of elements, counted in the order of the blocks."""
    state = zeros(param)
    coded = Coded(*[_workable(state[key], param) for key in STATE_KEYS.values()])
    eps = eps.to(param.device, torch.float32).reshape(()) if isinstance(eps, Tensor) else eps
    for start, stop in pieces(coded.m_codes.numel()):
        m, v = (moment.to(param.device, torch.float32) for moment in moments_between(start, stop))
        m = m.where(v > 0, 0.0)  # over a v that underflowed, it would take up its block's whole range
        halves = torch.full_like(m, 2**15, dtype=torch.int32)
        for target, values in zip(coded.part(start, stop), moment_codes.encode(m, v, halves, halves, eps), strict=True):
            target.copy_(values)
    for key, workable in zip(STATE_KEYS.values(), coded, strict=True):
        _write_back(state[key], workable, param)
    return state


def with_floats(state: _State, param: Tensor) -> _State:
    """Returns a copy with float32 moments in place of the codes. They are on the CPU, unless they are sharded."""
    coded = Coded(*[_workable(state[key], param).contiguous() for key in STATE_KEYS.values()])
    order = dims_of(state["block_order"])
    device = shards.local(param).device if shards.is_distributed(param) else "cpu"
    floats = {
        key: torch.empty_like(codes_as_parameter(state), dtype=torch.float32, device=device)
        for key in checkpoints.MOMENTS
    }
    moments = [_workable(moment, param).permute(order) for moment in floats.values()]
    for start, stop in pieces(coded.m_codes.numel()):
        for moment, values in zip(moments, moment_codes.decode(coded.part(start, stop)), strict=True):
            moment.view(-1)[start:stop] = values
    for moment, workable in zip(floats.values(), moments, strict=True):
        _write_back(moment, workable, param)
    return {key: value for key, value in state.items() if key not in KEYS} | floats


def has_assigned_floats(state: _State) -> bool:
    return is_coded(state) and ("exp_avg" in state or "exp_avg_sq" in state)


def take_assigned_floats(state: _State, param: Tensor, eps: Scheduled) -> None:
    """Codes the moments that a user has assigned to an 8-bit state, as one resets torch's optimizer."""
    assigned = {key: state[key] for key in checkpoints.MOMENTS if key in state}
    state.update(from_floats("the assigned state", with_floats(state, param) | assigned, param, eps))
    for key in assigned:
        del state[key]


def fill(param: Tensor, group: ParamGroup, state: _State) -> None:
    """Makes the codes of a parameter that has no moments yet and is to get codes."""
    if gets_codes(param, group) and not is_coded(state) and not state.keys() & _FLOAT_KEYS:
        state.update(zeros(param))
    if has_assigned_floats(state):
        take_assigned_floats(state, param, group["eps"])


def from_saved(name: str, saved: _State, param: Tensor, group: ParamGroup) -> _State | None:
    """Returns the saved state with checked codes for its moments, or None if they are to be floats."""
    if saved.keys() & set(KEYS):
        checkpoints.check_keys(name, saved, ("step", *KEYS))
        if saved.keys() & _FLOAT_KEYS:
            raise ArgumentError(f"{name} has both 8-bit and float moments; expected one kind")
        state = saved | _checked(name, saved, param)
        blank_state.refuse_blank_moments(name, state)
        return state
    if "exp_avg" not in saved or not gets_codes(param, group):
        return None
    checkpoints.check_keys(name, saved, ("step", *checkpoints.MOMENTS))
    coded = from_floats(name, saved, param, group["eps"])
    blank_state.refuse_blank_moments(name, saved)
    return {key: value for key, value in saved.items() if key not in _FLOAT_KEYS} | coded


def add_to_step(step: Step, states: Sequence[_State]) -> bool:
    """Adds the lists of state in which some moments may be 8-bit. Returns False if any is yet to be made or coded."""
    if any(map(has_assigned_floats, states)):
        return False
    coded = [entry for entry, state in enumerate(states) if is_coded(state)]
    params, grads, states = list(step.lists["params"]), list(step.lists["grads"]), list(states)
    try:
        for name, key in (("exp_avgs", "exp_avg"), ("exp_avg_sqs", "exp_avg_sq")):
            step.lists[name] = [state[STATE_KEYS[name] if is_coded(state) else key] for state in states]
        for name in SCALE_LISTS:
            step.lists[name], step.owners[name] = [states[entry][STATE_KEYS[name]] for entry in coded], coded
        block_orders = [states[entry]["block_order"] for entry in coded]
    except KeyError:
        return False
    for entry, block_order in zip(coded, block_orders, strict=True):
        if block_order not in _CONTIGUOUS_ORDERS:  # the kernel then gets views with the dimensions of the codes
            dims, state = dims_of(block_order), states[entry]
            params[entry], grads[entry] = params[entry].permute(dims), grads[entry].permute(dims)
            states[entry] = state | {key: state[key].permute(dims) for key in ("ema", "compensation") if key in state}
    if not add_state(step, [one for one in step.rule.state if one.is_optional], states):
        return False
    step.lists["params"], step.lists["grads"] = params, grads
    return True
