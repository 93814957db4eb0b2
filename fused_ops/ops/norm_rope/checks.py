"""The arguments that `norm_rope` accepts."""

import torch

from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape
from fused_ops.errors import ArgumentError
from fused_ops.ops.norm_rope.records import BIASES, TABLES, WEIGHTS, Operands, Options, is_across_heads, tokens_of
from fused_ops.rows.records import given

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
