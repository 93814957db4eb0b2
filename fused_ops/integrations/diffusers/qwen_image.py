"""Qwen-Image and its editing models."""

from typing import Any

import torch
from torch import Tensor

from fused_ops.integrations.diffusers.fusions import Modulation, ada_norm, finish_stream, kept_finite
from fused_ops.integrations.diffusers.rule import Rule


def _modulations(packed: Tensor, index: Tensor | None = None) -> tuple[Modulation, Modulation]:
    """Returns attention's and the MLP's.

    With `index`, the batch holds two sets, and each token chooses between them.
    """
    chunks = list(packed[:, None].chunk(6, dim=-1))
    if index is not None:
        halves = (chunk.chunk(2, dim=0) for chunk in chunks)
        chunks = [torch.where(index[..., None] == 0, first, second) for first, second in halves]
    return Modulation(*chunks[:3]), Modulation(*chunks[3:])


def block_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    image, text = hidden_states, encoder_hidden_states
    attention, mlp = _modulations(self.img_mod(temb), modulate_index)
    # The second half of such a batch is for the reference images' tokens. That option came in diffusers 0.37.
    text_condition = temb.chunk(2, dim=0)[0] if getattr(self, "zero_cond_t", False) else temb
    text_attention, text_mlp = _modulations(self.txt_mod(text_condition))
    update, text_update = self.attn(
        hidden_states=ada_norm(self.img_norm1, image, attention.scale, attention.shift),
        encoder_hidden_states=ada_norm(self.txt_norm1, text, text_attention.scale, text_attention.shift),
        encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = finish_stream(self.img_norm2, self.img_mlp, image, update, attention.gate, mlp)
    text = finish_stream(self.txt_norm2, self.txt_mlp, text, text_update, text_attention.gate, text_mlp)
    return kept_finite(text), kept_finite(image)


RULES = [
    Rule(
        classes=("transformers.transformer_qwenimage.QwenImageTransformerBlock",),
        digests=("400c314c67ef", "b792f85ff2b7"),
        forward=block_forward,
        norms=("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"),
        inlined={"_modulate": ("85479cee08d6", "3bed9e354428")},
    ),
]
