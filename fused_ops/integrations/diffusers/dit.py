"""DiT and PixArt, which are two modes of one diffusers block."""

from typing import Any

from torch import Tensor

from fused_ops.integrations.diffusers.fusions import ada_norm, feed_forward, gated_add, gated_add_norm
from fused_ops.integrations.diffusers.rule import Rule


def _obstacle(block: Any) -> str | None:
    if block.norm_type not in ("ada_norm_zero", "ada_norm_single"):
        return f"its norm_type is {block.norm_type!r}, which has no gates"
    if block.pos_embed is not None:
        return "it adds positional embeddings after its norms"
    if block.norm_type == "ada_norm_zero" and block.attn2 is not None:
        return "it is a DiT block with cross-attention"
    return None


def block_forward(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Any = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    class_labels: Tensor | None = None,
    added_cond_kwargs: dict[str, Tensor] | None = None,
) -> Any:
    x, extra = hidden_states, cross_attention_kwargs or {}
    if x.dim() != 3 or "gligen" in extra or "scale" in extra:
        return NotImplemented

    if self.norm_type == "ada_norm_zero":
        normed, *chunks = self.norm1(x, timestep, class_labels, hidden_dtype=x.dtype)
        attention_gate, shift, scale, ff_gate = (chunk[:, None] for chunk in chunks)
        ff_norm = self.norm3
    else:
        table = self.scale_shift_table[None] + timestep.reshape(x.shape[0], 6, -1)
        first_shift, first_scale, attention_gate, shift, scale, ff_gate = table.chunk(6, dim=1)
        normed = ada_norm(self.norm1, x, first_scale, first_shift)
        ff_norm = self.norm2

    context = encoder_hidden_states if self.only_cross_attention else None
    update = self.attn1(normed, encoder_hidden_states=context, attention_mask=attention_mask, **extra)
    if self.attn2 is not None:
        x, attention_gate = gated_add(x, update, attention_gate), None
        update = self.attn2(
            x, encoder_hidden_states=encoder_hidden_states, attention_mask=encoder_attention_mask, **extra
        )
    normed, x = gated_add_norm(ff_norm, x, update, attention_gate, scale, shift)
    return gated_add(x, feed_forward(self, self.ff, normed), ff_gate)


RULES = [
    Rule(
        classes=("attention.BasicTransformerBlock",),
        digests=("a865dd4a5e4d",),
        forward=block_forward,
        norms=("norm1", "norm2", "norm3"),
        obstacle=_obstacle,
    ),
]
