"""Stable Diffusion 3 and 3.5. Their first and final norms are shared AdaLN modules."""

from typing import Any

from torch import Tensor

from fused_ops.integrations.rule import Rule
from fused_ops.integrations.sites import feed_forward, gated_add, gated_add_norm


def _finish_stream(block: Any, norm: Any, layer: Any, x: Tensor, update: Tensor, chunks: list[Tensor]) -> Tensor:
    gate, shift, scale, ff_gate = (chunk[:, None] for chunk in chunks)
    normed, x = gated_add_norm(norm, x, update, gate, scale, shift)
    return gated_add(x, feed_forward(block, layer, normed), ff_gate)


def block_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor | None, Tensor]:
    image, text, extra = hidden_states, encoder_hidden_states, joint_attention_kwargs or {}
    normed, *chunks = self.norm1(image, emb=temb)
    if self.context_pre_only:
        normed_text = self.norm1_context(text, temb)
    else:
        normed_text, *text_chunks = self.norm1_context(text, emb=temb)
    update, text_update = self.attn(hidden_states=normed, encoder_hidden_states=normed_text, **extra)
    if self.use_dual_attention:
        first_gate, *chunks, second_normed, second_gate = chunks
        image = gated_add(image, update, first_gate[:, None])
        update, chunks = self.attn2(hidden_states=second_normed, **extra), [second_gate, *chunks]
    image = _finish_stream(self, self.norm2, self.ff, image, update, chunks)
    if self.context_pre_only:
        return None, image
    return _finish_stream(self, self.norm2_context, self.ff_context, text, text_update, text_chunks), image


RULES = [Rule("attention.JointTransformerBlock", ("0605fe1320ed",), block_forward, ("norm2", "norm2_context"))]
