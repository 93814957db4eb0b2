"""Oracles for `norm_rope` and the activations, element by element in float64, and their comparison with ours."""

import torch
import torch.nn.functional as F
from support import assert_accurate, exact, randn
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_ops


def _normalised(x, weight, bias, eps, norm):
    size = next((len(one) for one in (weight, bias) if one is not None), x.shape[-1])
    rows = x.reshape(*x.shape[:2], x.shape[2] * x.shape[3] // size, size)
    if norm == "layer":
        rows = F.layer_norm(rows, (size,), weight, bias, eps)
    elif norm == "rms":
        rows = F.rms_norm(rows, (size,), weight, eps)
    return rows.reshape(x.shape)


def rope_oracle(x, cos=None, sin=None, weight=None, bias=None, eps=1e-6, *, norm="rms", interleaved=True, **where):
    streams = x if isinstance(x, tuple) else (x,)
    weights, biases = (one if isinstance(one, tuple) else (one,) * len(streams) for one in (weight, bias))
    y = torch.cat([_normalised(*one, eps, norm) for one in zip(streams, weights, biases, strict=True)], 1)
    if cos is None:
        return y
    cos, sin = (table if table.dim() == 4 else table[None, :, None] for table in (cos, sin))
    rotary, start = where.get("rotary_dim") or y.shape[-1], where.get("start", 0)
    out, tokens = y.clone(), slice(start, start + cos.shape[1])
    for pair in range(rotary // 2):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + rotary // 2)
        of_a, of_b = (a, b) if cos.shape[-1] == rotary else (pair, pair)
        out[:, tokens, :, a] = y[:, tokens, :, a] * cos[..., of_a] - y[:, tokens, :, b] * sin[..., of_a]
        out[:, tokens, :, b] = y[:, tokens, :, b] * cos[..., of_b] + y[:, tokens, :, a] * sin[..., of_b]
    return out


def gated_oracle(x, up=None, *, activation="silu", gate_first=True):
    if up is None:
        half = x.shape[-1] // 2
        x, up = (x[..., :half], x[..., half:]) if gate_first else (x[..., half:], x[..., :half])
    if activation == "silu":
        return F.silu(x) * up
    return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def gelu_oracle(x, prefix=None):
    activated = x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
    return activated if prefix is None else torch.cat([prefix, activated], -1)


ORACLES = {"norm_rope": rope_oracle, "gated_activation": gated_oracle, "gelu_tanh": gelu_oracle}


def compare(op, frozen=(), assertion=assert_accurate, function=None, **given):
    """Compares the result and every gradient with float64's. `frozen` has arguments' names, or the tensors."""

    def leaf_of(name):
        is_frozen = name in ("cos", "sin") or any(one == name for one in frozen if isinstance(one, str))
        return lambda tensor: tensor.detach().requires_grad_(not is_frozen and not any(tensor is one for one in frozen))

    given = {name: tree_map_only(torch.Tensor, leaf_of(name), value) for name, value in given.items()}
    wide = tree_map_only(torch.Tensor, lambda tensor: exact(tensor).requires_grad_(tensor.requires_grad), given)
    out, expected = (function or getattr(fused_ops, op))(**given), ORACLES[op](**wide)
    assert out.is_contiguous()
    assert out.dtype == tree_leaves(given["x"])[0].dtype
    assertion(out, expected, 1e-6)
    seed = randn(*out.shape, dtype=out.dtype)
    out.backward(seed)
    expected.backward(exact(seed))
    for ours, theirs in zip(tree_leaves(given), tree_leaves(wide), strict=True):
        if torch.is_tensor(ours) and ours.requires_grad:
            assertion(ours.grad, theirs.grad, 1e-5)
