"""A parameter's 8-bit moments, as entries of its state. `abi.moment_codes` has the format of their values.

The keys differ from those of float moments, so that nothing can take one kind for the other. `block_order` lists the
parameter's dimensions from slowest to fastest in memory, as they were when the state was made. The codes are
contiguous, and are those of the parameter permuted so. So blocks mean the same wherever they are loaded.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.abi.moment_codes import SHARED
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.ops.adam import block_order, moment_codes
from fused_ops.ops.adam.groups import Scheduled
from fused_ops.ops.adam.moment_codes import STATE_KEYS, Coded
from fused_ops.optim import _checkpoints
from fused_ops.runtime.strides import is_dense

State = dict[str, Any]

KEYS = (*STATE_KEYS.values(), "block_order")
FEWEST_ELEMENTS = 4096  # smaller tensors, such as biases and norms' weights, would save next to nothing
_PIECE = 2**18  # elements that are floats at once while a checkpoint is converted


def is_coded(state: State) -> bool:
    return "exp_avg_codes" in state


def _has_whole_blocks_in_a_row(shape: Sequence[int]) -> bool:
    return math.prod(shape[1:]) % SHARED == 0


def _can_hold_codes(param: Tensor) -> bool:
    """A sharded parameter can only if no number of ranks would cut a block, so that a checkpoint suits any number."""
    if not shards.is_distributed(param):
        return True
    return shards.keeps_rows_whole(param) and _has_whole_blocks_in_a_row(param.shape)


def suits(param: Tensor) -> bool:
    return param.numel() >= FEWEST_ELEMENTS and param.dim() <= block_order.MOST_DIMENSIONS and _can_hold_codes(param)


def _memory_order(param: Tensor) -> tuple[int, ...]:
    if shards.is_distributed(param) or param.is_contiguous() or not is_dense(param.shape, param.stride()):
        return tuple(range(param.dim()))
    return tuple(sorted(range(param.dim()), key=lambda dim: -param.stride()[dim]))


def _scales_shape(shape: Sequence[int]) -> list[int]:
    """With a row for each of the parameter's where that is possible, so that the two can be sharded alike."""
    if _has_whole_blocks_in_a_row(shape):
        return [shape[0], math.prod(shape[1:]) // SHARED]
    return [-(-math.prod(shape) // SHARED)]


def _zeros_in_order(param: Tensor, order: tuple[int, ...]) -> State:
    own = shards.local(param).permute(order).shape
    whole = [param.shape[dim] for dim in order]
    state: State = {"block_order": block_order.from_dims(order)}
    for key in STATE_KEYS.values():
        if key.endswith("codes"):
            shard = torch.zeros(own, dtype=torch.int8, device=param.device)
            state[key] = shards.spread_like(shard, whole, param)
        else:
            shard = torch.zeros(_scales_shape(own), dtype=torch.float32, device=param.device)
            state[key] = shards.spread_like(shard, _scales_shape(whole), param)
    return state


def zeros(param: Tensor) -> State:
    return _zeros_in_order(param, _memory_order(param))


def _local(state: State) -> Coded:
    return Coded(*[shards.local(state[key]).contiguous() for key in STATE_KEYS.values()])


def _pieces(count: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + _PIECE, count)) for start in range(0, count, _PIECE))


def _elements(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Those in logical order, without a copy of the whole."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    return tensor[torch.unravel_index(torch.arange(start, stop, device=tensor.device), tensor.shape)]


def _check_sharded_alike(name: str, value: Tensor, param: Tensor) -> None:
    if shards.sharding_of(value) != shards.sharding_of(param):
        raise ArgumentError(f"{name} is not sharded as its parameter is")


def loaded(name: str, saved: State, param: Tensor) -> State:
    """The saved codes and scales, checked, on the parameter's device."""
    number = saved["block_order"]
    order = block_order.to_dims(number) if type(number) is int and 1 <= number < 10**block_order.MOST_DIMENSIONS else []
    if not order or sorted(order) != list(range(param.dim())):
        raise ArgumentError(f"in {name}, block_order is {number!r:.80}; expected an order of {param.dim()} dimensions")
    if not _can_hold_codes(param) or (shards.is_distributed(param) and order[0] != 0):
        raise ArgumentError(f"{name} has 8-bit moments, whose blocks these shards would cut; load a float_state_dict()")
    shape = [param.shape[dim] for dim in order]
    state: State = {"block_order": number}
    for key in STATE_KEYS.values():
        label, value = f"in {name}, the saved {key}", saved[key]
        if key.endswith("codes"):
            _checkpoints.check_saved(label, value, shape, param.device, [torch.int8])
        else:
            _checkpoints.check_saved(label, value, _scales_shape(shape), param.device, [torch.float32])
        _check_sharded_alike(label, value, param)
        state[key] = value.to(param.device).contiguous()
    return state


def from_floats(name: str, saved: State, param: Tensor, eps: Scheduled) -> State:
    """Rounded to nearest, since this happens only once."""
    for key in _checkpoints.MOMENTS:
        _checkpoints.check_saved(f"in {name}, the saved {key}", saved[key], param.shape, param.device)
        _check_sharded_alike(f"in {name}, the saved {key}", saved[key], param)
    state = zeros(param)
    coded, order = _local(state), block_order.to_dims(state["block_order"])
    moments = [shards.local(saved[key]).permute(order) for key in _checkpoints.MOMENTS]
    eps = eps.to(param.device, torch.float32).reshape(()) if isinstance(eps, Tensor) else eps
    for start, stop in _pieces(coded.m_codes.numel()):
        m, v = (_elements(moment, start, stop).to(param.device, torch.float32) for moment in moments)
        m = m.where(v > 0, 0.0)  # over a v that underflowed in float16, it would take up its block's whole range
        halves = torch.full_like(m, 2**15, dtype=torch.int32)
        for target, values in zip(coded.part(start, stop), moment_codes.encode(m, v, halves, halves, eps), strict=True):
            target.copy_(values)
    return state


def with_floats(state: State, param: Tensor) -> State:
    """A copy with float32 moments in place of the codes. They are on the CPU, unless they are sharded."""
    coded, order = _local(state), block_order.to_dims(state["block_order"])
    device = param.device if shards.is_distributed(param) else "cpu"
    moments = [torch.empty(coded.m_codes.shape, dtype=torch.float32, device=device) for _ in _checkpoints.MOMENTS]
    for start, stop in _pieces(coded.m_codes.numel()):
        for moment, values in zip(moments, moment_codes.decode(coded.part(start, stop)), strict=True):
            moment.view(-1)[start:stop] = values
    back = [order.index(dim) for dim in range(len(order))]
    floats = [shards.spread_like(moment.permute(back), param.shape, param) for moment in moments]
    others = {key: value for key, value in state.items() if key not in KEYS}
    return others | dict(zip(_checkpoints.MOMENTS, floats, strict=True))
