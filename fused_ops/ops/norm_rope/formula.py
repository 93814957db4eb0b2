"""The kernels' formulas in plain PyTorch, for what the kernels cannot serve. They compute in float32 too."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.ops.norm_rope.records import BIASES, STREAMS, WEIGHTS, BackwardInputs, Operands, Options, is_across_heads


class _Normalised(NamedTuple):
    x_hat: Tensor  # [B, S, N, D], or [B, S, 1, N * D] across heads
    statistics: list[Tensor]


def _normalised(x: Tensor, options: Options, across: bool) -> _Normalised:
    x_hat = x.float().flatten(2)[:, :, None] if across else x.float()
    statistics = []
    if options.norm == "layer":
        statistics.append(x_hat.mean(-1, keepdim=True))
        x_hat = x_hat - statistics[0]
    if options.norm is not None:
        statistics.append(torch.rsqrt(x_hat.square().mean(-1, keepdim=True) + options.eps))
        x_hat = x_hat * statistics[-1]
    return _Normalised(x_hat, statistics)


def _partners(x: Tensor, interleaved: bool) -> Tensor:
    """Returns each element's partner, negated for the first of a pair."""
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _at_full_width(table: Tensor, rotary: int, interleaved: bool) -> Tensor:
    table = table.float() if table.dim() == 4 else table.float()[None, :, None]
    if table.shape[-1] == rotary:
        return table
    return table.repeat_interleave(2, -1) if interleaved else torch.cat([table, table], -1)


def _turned(x: Tensor, cos: Tensor | None, sin: Tensor | None, options: Options, transposed: bool) -> Tensor:
    if cos is None or sin is None:
        return x
    rotary = options.rotary_dim or x.shape[-1]
    cos, sin = (_at_full_width(table, rotary, options.interleaved) for table in (cos, sin))
    before, rows, after = x.split([options.start, cos.shape[1], x.shape[1] - options.start - cos.shape[1]], 1)
    turning, still = rows.split([rotary, x.shape[-1] - rotary], -1)
    if transposed:
        turning = turning * cos - _partners(turning * sin, options.interleaved)
    else:
        turning = turning * cos + _partners(turning, options.interleaved) * sin
    return torch.cat([before, torch.cat([turning, still], -1), after], 1)


def forward(operands: Operands, options: Options) -> dict[str, Tensor]:
    across, streams, statistics = is_across_heads(operands), [], []
    for names in zip(STREAMS, WEIGHTS, BIASES, strict=True):
        x, weight, bias = (getattr(operands, name) for name in names)
        if x is not None:
            x_hat, own = _normalised(x, options, across)
            x_hat = x_hat if weight is None else x_hat * weight
            streams.append((x_hat if bias is None else x_hat + bias).reshape(x.shape))
            statistics.append(torch.stack(own)[..., 0] if own else x_hat.new_empty((0, *x_hat.shape[:-1])))
    out = _turned(torch.cat(streams, 1), operands.cos, operands.sin, options, transposed=False)
    return {"out": out, "statistics": torch.cat(statistics, 2)}


def backward(inputs: BackwardInputs, options: Options) -> dict[str, Tensor]:
    """Returns every gradient that the operands could have."""
    across, gradients = is_across_heads(inputs), {}
    joined = _turned(inputs.d_out.float(), inputs.cos, inputs.sin, options, transposed=True)
    parts = joined.split([inputs.x.shape[1], joined.shape[1] - inputs.x.shape[1]], 1)
    for dy, x_name, weight_name, bias_name in zip(parts, STREAMS, WEIGHTS, BIASES, strict=True):
        x, weight = getattr(inputs, x_name), getattr(inputs, weight_name)
        if x is None:
            continue
        x_hat, statistics = _normalised(x, options, across)
        dy = dy.reshape(x_hat.shape)
        gradients[weight_name], gradients[bias_name] = (dy * x_hat).sum((0, 1, 2)), dy.sum((0, 1, 2))
        dx = dy if weight is None else dy * weight
        if options.norm is not None:
            level = dx.mean(-1, keepdim=True) if options.norm == "layer" else 0
            dx = (dx - level - x_hat * (dx * x_hat).mean(-1, keepdim=True)) * statistics[-1]
        gradients[x_name] = dx.reshape(x.shape)
    return gradients
