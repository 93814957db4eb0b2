"""What `norm_rope` computes: its arguments, the checks of those, and the formula in plain PyTorch.

The formula computes in float32, as the kernels do.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape
from fused_ops.errors import ArgumentError
from fused_ops.rows.operands import given

STREAMS = ("x", "last_x")
WEIGHTS = ("weight", "last_weight")
BIASES = ("bias", "last_bias")
TABLES = ("cos", "sin")


class Operands(NamedTuple):
    """The second of two streams, and its weight and bias, are called `last`."""

    x: Any
    last_x: Any = None
    weight: Any = None
    last_weight: Any = None
    bias: Any = None
    last_bias: Any = None
    cos: Any = None
    sin: Any = None


class BackwardInputs(NamedTuple):
    d_out: Any
    x: Any
    last_x: Any
    weight: Any
    last_weight: Any
    bias: Any
    last_bias: Any
    cos: Any
    sin: Any
    statistics: Any  # [count, B, S, N or 1]: the mean if the norm has one, and then 1 / standard deviation


class Options(NamedTuple):
    eps: float
    norm: str | None
    interleaved: bool
    rotary_dim: int | None
    start: int

    @property
    def statistics(self) -> int:
        return {None: 0, "rms": 1, "layer": 2}[self.norm]


def is_across_heads(operands: Operands | BackwardInputs) -> bool:
    """Returns whether one norm spans all the heads. It takes tensors, or their `Meta`."""
    first = operands.bias if operands.weight is None else operands.weight
    return first is not None and bool(first.shape[0] != operands.x.shape[-1])


def tokens_of(operands: Operands | BackwardInputs) -> int:
    return operands.x.shape[1] + (0 if operands.last_x is None else operands.last_x.shape[1])


TABLE_DTYPES = (*FLOATS, torch.float64)
WIDEST_HEAD = 2048  # a head must fit on every chip
# What errors call the operands of a second stream.
_LABELS = {"last_x": "x[1]", "last_weight": "weight[1]", "last_bias": "bias[1]"}


def _check_streams(metas: Operands) -> None:
    x, last = metas.x, metas.last_x
    if len(x.shape) != 4 or x.shape[-1] > WIDEST_HEAD:
        raise ArgumentError(f"x has shape {list(x.shape)}; expected [B, S, N, D], with D at most {WIDEST_HEAD}")
    if last is not None:
        check_shape("x[1]", last.shape, (x.shape[0], *last.shape[1:2], *x.shape[2:]))
        check_dtype("x[1]", last.dtype, (x.dtype,))


def _check_affine(metas: Operands, norm: str | None) -> None:
    if norm not in (None, "rms", "layer"):
        raise ArgumentError(f'norm is {norm!r}; expected "rms", "layer" or None')
    for first_name, last_name in (WEIGHTS, BIASES):
        first, last = getattr(metas, first_name), getattr(metas, last_name)
        if (last is not None) != (first is not None and metas.last_x is not None):
            raise ArgumentError(f"{first_name} is not given for each stream of x; expected one for each, or none")
    if (metas.weight is not None and norm is None) or (metas.bias is not None and norm != "layer"):
        raise ArgumentError(f"a {'weight' if metas.bias is None else 'bias'} was given, but norm={norm!r} has none")
    _, _, heads, width = metas.x.shape
    present = {name: meta for name, meta in given(metas).items() if name in (*WEIGHTS, *BIASES)}
    for name, meta in present.items():
        check_shape(_LABELS.get(name, name), meta.shape, (width,), (heads * width,))
    for name, meta in present.items():
        check_shape(_LABELS.get(name, name), meta.shape, (heads * width if is_across_heads(metas) else width,))


def _check_tables(metas: Operands, options: Options) -> None:
    if (metas.cos is None) != (metas.sin is None):
        raise ArgumentError("only one of cos and sin was given; expected both, or neither")
    if metas.cos is None:
        return
    batch, _, heads, width = metas.x.shape
    rotary = width if options.rotary_dim is None else options.rotary_dim
    if not 0 < rotary <= width or rotary % 2:
        raise ArgumentError(f"{rotary} elements of a head would turn; expected an even rotary_dim from 2 to {width}")
    shape = metas.cos.shape
    check_shape("sin", metas.sin.shape, shape)
    broadcasts = len(shape) == 4 and (shape[0] == 1 or shape[0] == batch) and (shape[2] == 1 or shape[2] == heads)
    if not (len(shape) == 2 or broadcasts) or (shape[-1] != rotary and shape[-1] != rotary // 2):
        raise ArgumentError(
            f"cos has shape {list(shape)}; expected [T, W] or [{batch} or 1, T, {heads} or 1, W], "
            f"where W is {rotary} or {rotary // 2}"
        )
    end = options.start + shape[0 if len(shape) == 2 else 1]
    if options.start < 0 or end > tokens_of(metas):
        raise ArgumentError(f"tokens {options.start} to {end} would turn; expected some of the {tokens_of(metas)} of x")


def check_metas(metas: Operands, options: Options) -> None:
    for name, meta in given(metas).items():
        check_dtype(_LABELS.get(name, name), meta.dtype, TABLE_DTYPES if name in TABLES else FLOATS)
        check_device(_LABELS.get(name, name), meta.device, "x", metas.x.device)
    _check_streams(metas)
    _check_affine(metas, options.norm)
    _check_tables(metas, options)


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
