"""FLUX.1. Its first and final norms are shared AdaLN modules."""

from typing import Any

import torch
from torch import Tensor

from fused_ops.integrations.diffusers.fusions import finish_stream, gated_add
from fused_ops.integrations.diffusers.rule import Rule


def _kept_finite(x: Tensor) -> Tensor:
    return x.clip(-65504, 65504) if x.dtype == torch.float16 else x


def double_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    normed, *chunks = self.norm1(hidden_states, emb=temb)
    normed_text, *text_chunks = self.norm1_context(encoder_hidden_states, emb=temb)
    extra = {"image_rotary_emb": image_rotary_emb, **(joint_attention_kwargs or {})}
    update, text_update, *ip_adapter = self.attn(hidden_states=normed, encoder_hidden_states=normed_text, **extra)
    image = finish_stream(self.norm2, self.ff, hidden_states, update, chunks)
    if ip_adapter:
        image = image + ip_adapter[0]
    text = finish_stream(self.norm2_context, self.ff_context, encoder_hidden_states, text_update, text_chunks)
    return _kept_finite(text), image


def single_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    text_length = encoder_hidden_states.shape[1]
    x = torch.cat([encoder_hidden_states, hidden_states], dim=1)
    normed, gate = self.norm(x, emb=temb)
    wide = self.act_mlp(self.proj_mlp(normed))
    attended = self.attn(hidden_states=normed, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))
    x = _kept_finite(gated_add(x, self.proj_out(torch.cat([attended, wide], dim=2)), gate[:, None]))
    return x[:, :text_length], x[:, text_length:]


RULES = [
    Rule(
        "transformers.transformer_flux.FluxTransformerBlock",
        ("106c7dcd9bb8",),
        double_forward,
        ("norm2", "norm2_context"),
    ),
    Rule("transformers.transformer_flux.FluxSingleTransformerBlock", ("53b475dcfd48",), single_forward),
]
