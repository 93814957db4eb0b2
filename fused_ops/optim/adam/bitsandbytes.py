"""Reads the state of bitsandbytes' AdamW8bit, without that package.

Each moment is uint8 codes into a table of 256 values, with a scale for each block. A small tensor has float32 moments.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.optim import checkpoints
from fused_ops.optim.adam import coded_state
from fused_ops.optim.adam.rule import ADAM
from fused_ops.optim.groups import ParamGroup
from fused_ops.optim.state import float_dtype
from fused_ops.runtime.addresses import contiguous_strides
from fused_ops.sizes import ceil_div

_NESTED = "__bnb_optimizer_quant_state__"  # old releases have its entries beside the step
_BLOCKS = (256, 2048)  # of new releases, and of old ones


class _Moment(NamedTuple):
    codes: Tensor  # flat
    table: Tensor
    scales: Tensor
    block: int

    def at(self, indices: Tensor) -> Tensor:
        return self.table[self.codes[indices].long()] * self.scales[indices // self.block]


def is_theirs(saved: object) -> bool:
    return isinstance(saved, dict) and (_NESTED in saved or "state1" in saved)


def _moment(name: str, entries: dict[str, Any], number: int, param: Tensor) -> _Moment:
    keys = [f"{kind}{number}" for kind in ("state", "qmap", "absmax")]
    checkpoints.check_keys(name, entries, keys)
    codes, table, scales = (entries[key] for key in keys)
    codes_name, table_name, scales_name = (f"in {name}, the saved {key}" for key in keys)
    checkpoints.check_saved(codes_name, codes, param.shape, param.device, [torch.uint8])
    checkpoints.check_saved(table_name, table, [256], param.device, [torch.float32])
    fitting = [block for block in _BLOCKS if getattr(scales, "shape", None) == (ceil_div(param.numel(), block),)]
    block = fitting[0] if fitting else _BLOCKS[0]
    checkpoints.check_saved(scales_name, scales, [ceil_div(param.numel(), block)], param.device, [torch.float32])
    if not codes.is_contiguous():
        raise ArgumentError(f"{codes_name} is not contiguous, so the order of its blocks is unknown")
    return _Moment(codes.view(-1), table.to(codes.device), scales.to(codes.device), block)


def converted(name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
    """Returns the state under our keys. No more than a small piece of it is ever held in another form."""
    checkpoints.check_keys(f"in {name}, {_NESTED}", saved.get(_NESTED, {}), ())
    entries = saved | dict(saved.get(_NESTED, {}))
    checkpoints.check_keys(name, entries, ("step", "state1", "state2"))
    if shards.is_distributed(param):
        raise ArgumentError(f"{name} is of bitsandbytes, and cannot be loaded into a sharded parameter")
    if getattr(entries["state1"], "dtype", None) != torch.uint8:
        return {"step": entries["step"], "exp_avg": entries["state1"], "exp_avg_sq": entries["state2"]}

    moments = [_moment(name, entries, number, param) for number in (1, 2)]
    gets_codes = coded_state.gets_codes(param, group)
    order = coded_state.memory_order(param) if gets_codes else range(param.dim())
    shape, strides = ([values[dim] for dim in order] for values in (param.shape, contiguous_strides(param.shape)))

    def between(start: int, stop: int) -> list[Tensor]:
        places = torch.unravel_index(torch.arange(start, stop, device=moments[0].codes.device), shape)
        indices = torch.stack([place * stride for place, stride in zip(places, strides, strict=True)]).sum(0)
        m, v = (moment.at(indices) for moment in moments)
        return [m.where(v > 0, 0.0), v]  # over a v that was coded as zero, it would give a step of m / eps

    if gets_codes:
        return {"step": entries["step"], **coded_state.from_pieces(between, param, group["eps"])}
    dtype = float_dtype(ADAM.state[0], param, group)
    floats = {key: torch.empty(param.shape, dtype=dtype, device=param.device) for key in checkpoints.MOMENTS}
    for start, stop in coded_state.pieces(param.numel()):
        for moment, values in zip(floats.values(), between(start, stop), strict=True):
            moment.view(-1)[start:stop] = values
    return {"step": entries["step"], **floats}
