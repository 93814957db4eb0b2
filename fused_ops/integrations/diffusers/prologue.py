"""What lies between the projections and attention, as all the families' processors share it.

As in `fusions`, whatever the kernels cannot take runs as the eager expression, and that is decided on every call.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops.integrations.diffusers import fusions, norms
from fused_ops.ops.norm_rope.checks import TABLE_DTYPES, WIDEST_HEAD
from fused_ops.ops.norm_rope.operator import NORM_ROPE
from fused_ops.ops.norm_rope.records import Operands, Options


class Table(NamedTuple):
    """Turns neighbouring elements of the first T tokens. Each is [B or 1, T, N or 1, D or D / 2]."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def of_rows(cls, rotary: Sequence[Tensor] | None, device: torch.device) -> "Table | None":
        """Takes what diffusers' `apply_rotary_emb` does."""
        if rotary is None:
            return None
        cos, sin = rotary
        return cls(cos[None, :, None].to(device), sin[None, :, None].to(device))

    @classmethod
    def of_complex(cls, turns: Tensor) -> "Table":
        """`turns` is [B or 1, T, D / 2]."""
        return cls(turns.real[:, :, None], turns.imag[:, :, None])


class Heads(NamedTuple):
    """Holds one stream's q or k."""

    x: Tensor  # [B, S, N, D]
    norm: Any  # a module, or None


def _norm_is_fusable(heads: Heads, across: bool) -> bool:
    x, norm = heads
    if norm is None or not fusions.is_fusable(norm, x.flatten(2) if across else x):
        return False
    return norm.weight is not None or not across  # a weight's size is what tells `norm_rope` the extent


def _are_alike(first: Heads, last: Heads) -> bool:
    def settings(heads: Heads) -> tuple[object, ...]:
        norm = heads.norm
        return type(norm), norm.eps, norm.weight is None, norms.bias_of(norm) is None, _input_of(heads).dtype

    return settings(first) == settings(last)


def _input_of(heads: Heads) -> Tensor:
    return fusions.promoted_unless_autocast(heads.x, norms.promoting_weight(heads.norm))


def _normalised(heads: Heads, across: bool) -> Tensor:
    if heads.norm is None:
        return heads.x
    return heads.norm(heads.x.flatten(2)).reshape(heads.x.shape) if across else heads.norm(heads.x)


def _kernels_take(streams: Sequence[Tensor], table: Table | None) -> bool:
    lead = streams[0]
    if not all(fusions.fit(x) and x.dtype == lead.dtype and x.shape[-1] <= WIDEST_HEAD for x in streams):
        return False
    if table is None:
        return True
    return lead.shape[-1] % 2 == 0 and all(
        one.dtype in TABLE_DTYPES and not one.requires_grad and not hasattr(one, "device_mesh") and one.shape[1] > 1
        for one in table
    )


def _turned_eagerly(x: Tensor, table: Table) -> Tensor:
    cos, sin = (one if one.shape[-1] == x.shape[-1] else one.repeat_interleave(2, -1) for one in table)
    turning = x if cos.shape[1] == 1 else x[:, : cos.shape[1]]
    even, odd = turning.unflatten(-1, (-1, 2)).unbind(-1)
    turned = turning * cos + torch.stack([-odd, even], -1).flatten(3) * sin
    return torch.cat([turned.to(x.dtype), x[:, turning.shape[1] :]], 1)


def _launch(streams: Sequence[Tensor], fused_norms: Sequence[Any], table: Table | None) -> Tensor:
    tensors = dict(zip(("x", "last_x"), streams, strict=False)) | ({} if table is None else table._asdict())
    kind, eps = None, 0.0
    for prefix, norm in zip(("", "last_"), fused_norms, strict=False):
        tensors |= {f"{prefix}weight": norm.weight, f"{prefix}bias": norms.bias_of(norm)}
        kind, eps = "rms" if norms.is_rms(norm) else "layer", float(norm.eps)
    out, *_ = fusions.launch(NORM_ROPE, Operands(**tensors), *Options(eps, kind, True, None, 0))
    return out


def prepared(streams: Sequence[Heads], table: Table | None, across: bool = False) -> Tensor:
    """Returns the streams normalised, joined and turned. With `across`, a norm spans all the heads of a token."""
    if all(_norm_is_fusable(heads, across) for heads in streams) and _are_alike(streams[0], streams[-1]):
        inputs = [_input_of(heads) for heads in streams]
        if _kernels_take(inputs, table):
            return _launch(inputs, [heads.norm for heads in streams], table)
    normed = [_normalised(heads, across) for heads in streams]
    if table is None:
        return joined(normed)
    return _launch(normed, [], table) if _kernels_take(normed, table) else _turned_eagerly(joined(normed), table)


def normalised_heads(norm: Any, x: Tensor) -> Any:
    """Returns NotImplemented unless x's dimensions lie in memory in their own order, as the result's will."""
    is_in_order = x.stride(3) == 1 and x.stride(0) >= x.stride(1)
    return _launch([x], [norm], None) if is_in_order and _kernels_take([x], None) else NotImplemented


def require_rows(table: Table | None, tokens: int) -> None:
    """diffusers' own product would refuse a table of another length, which here would turn only some tokens."""
    if table is not None and table.cos.shape[1] != tokens and table.cos.shape[1] != 1:
        raise RuntimeError(f"the rotary embedding has {table.cos.shape[1]} positions, for {tokens} tokens")


def joined(streams: Sequence[Tensor]) -> Tensor:
    return streams[0] if len(streams) == 1 else torch.cat(list(streams), 1)


def home_of(processor: Any, function: str) -> Any:
    """Returns a function as the processor's own code would find it, since users replace those."""
    return processor._fused_ops_globals[function]


def attend(processor: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_parallel: bool = True) -> Tensor:
    """Returns [B, S, N * D], from the attention backend that the processor has, if it has the choice."""
    if not hasattr(processor, "_attention_backend"):
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), attn_mask=mask)
        return out.transpose(1, 2).flatten(2).to(q.dtype)
    options = {"attn_mask": mask, "backend": processor._attention_backend}
    if hasattr(processor, "_parallel_config"):
        options["parallel_config"] = processor._parallel_config if is_parallel else None
    return home_of(processor, "dispatch_attention_fn")(q, k, v, **options).flatten(2).to(q.dtype)


class Stream(NamedTuple):
    """Holds the projections of one stream's tokens, each [B, S, N * D], and their norms."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_norm: Any
    k_norm: Any

    @classmethod
    def main(cls, attn: Any, x: Tensor) -> "Stream":
        return cls(attn.to_q(x), attn.to_k(x), attn.to_v(x), attn.norm_q, attn.norm_k)

    @classmethod
    def added(cls, attn: Any, x: Tensor) -> "Stream":
        return cls(attn.add_q_proj(x), attn.add_k_proj(x), attn.add_v_proj(x), attn.norm_added_q, attn.norm_added_k)


def joint_attention(
    processor: Any, attn: Any, streams: Sequence[Stream], table: Table | None, mask: Tensor | None
) -> Tensor:
    """Each head has a norm of its own."""
    # Under tensor parallelism, a projection has only some of the heads.
    heads = (-1, attn.head_dim if hasattr(attn, "head_dim") else attn.inner_dim // attn.heads)
    q = prepared([Heads(stream.q.unflatten(-1, heads), stream.q_norm) for stream in streams], table)
    k = prepared([Heads(stream.k.unflatten(-1, heads), stream.k_norm) for stream in streams], table)
    return attend(processor, q, k, joined([stream.v.unflatten(-1, heads) for stream in streams]), mask)


def parted(x: Tensor, first_tokens: int) -> tuple[Tensor, Tensor]:
    """One split has a cheaper backward than two slices."""
    first, last = x.split([first_tokens, x.shape[1] - first_tokens], 1)
    return first.contiguous(), last.contiguous()


def projected_out(attn: Any, x: Tensor) -> Tensor:
    """Returns x through the output projection, and the dropout if there is one."""
    x = attn.to_out[0](x)
    return attn.to_out[1](x) if len(attn.to_out) > 1 else x
