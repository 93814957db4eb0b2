"""Rotary embeddings as models spell them. Each takes x as [B, S, N, D] or [B, N, S, D], and tables that broadcast."""

import torch


def unbound(x, cos, sin):
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (x.float() * cos + torch.stack([-odd, even], dim=-1).flatten(3).float() * sin).to(x.dtype)


def rotated_half(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def chunked(x, cos, sin):
    """The tables have half the width."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def as_complex(x, turns, dtype=torch.float32):
    pairs = torch.view_as_complex(x.to(dtype).reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


def by_matrices(x, matrices):
    """`matrices` ends in [D / 2, 2, 2]."""
    pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
    return (matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]).reshape(*x.shape).type_as(x)


def assigned(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(x)
    out[..., 0::2] = even * cos - odd * sin
    out[..., 1::2] = even * sin + odd * cos
    return out.type_as(x)


def flipped(x, cos, sin):
    """The sign is in the table."""
    return torch.addcmul(x * cos, x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), sin)


def partly(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat([rotated_half(x[..., :width], cos, sin), x[..., width:]], -1)
