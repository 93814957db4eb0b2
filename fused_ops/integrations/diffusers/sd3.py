"""Stable Diffusion 3 and 3.5. Their first and final norms are shared AdaLN modules."""

from functools import partial
from typing import Any

from torch import Tensor

from fused_ops.integrations.diffusers.fusions import feed_forward, finish_zero_stream, gated_add
from fused_ops.integrations.diffusers.rule import Rule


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
    image = finish_zero_stream(self.norm2, partial(feed_forward, self, self.ff), image, update, chunks)
    if self.context_pre_only:
        return None, image
    return finish_zero_stream(
        self.norm2_context, partial(feed_forward, self, self.ff_context), text, text_update, text_chunks
    ), image


RULES = [
    Rule(
        classes=("attention.JointTransformerBlock",),
        digests=("0605fe1320ed",),
        forward=block_forward,
        norms=("norm2", "norm2_context"),
    ),
]
