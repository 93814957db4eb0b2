"""FLUX.2. The model works out the modulation once, and hands it to every block."""

from typing import Any

import torch
from torch import Tensor

from fused_ops.integrations.diffusers.fusions import Modulation, ada_norm, finish_stream, gated_add, kept_finite
from fused_ops.integrations.diffusers.rule import Rule


def _split(packed: Tensor, count: int) -> Any:
    from diffusers.models.transformers.transformer_flux2 import Flux2Modulation

    return Flux2Modulation.split(packed, count)


def double_forward_presplit(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_params_img: Any,
    temb_mod_params_txt: Any,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """In diffusers 0.36, the modulation arrives as a (shift, scale, gate) for each sub-layer."""
    attention, ff = (Modulation(*parts) for parts in temb_mod_params_img)
    text_attention, text_ff = (Modulation(*parts) for parts in temb_mod_params_txt)
    update, text_update = self.attn(
        hidden_states=ada_norm(self.norm1, hidden_states, attention.scale, attention.shift),
        encoder_hidden_states=ada_norm(
            self.norm1_context, encoder_hidden_states, text_attention.scale, text_attention.shift
        ),
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = finish_stream(self.norm2, self.ff, hidden_states, update, attention.gate, ff)
    text = finish_stream(
        self.norm2_context, self.ff_context, encoder_hidden_states, text_update, text_attention.gate, text_ff
    )
    return kept_finite(text), image


def double_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    image_parts, text_parts = _split(temb_mod_img, 2), _split(temb_mod_txt, 2)
    return double_forward_presplit(
        self, hidden_states, encoder_hidden_states, image_parts, text_parts, image_rotary_emb, joint_attention_kwargs
    )


def single_forward_presplit(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod_params: Any,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    x = hidden_states
    if encoder_hidden_states is not None:
        x, text_seq_len = torch.cat([encoder_hidden_states, x], dim=1), encoder_hidden_states.shape[1]
    shift, scale, gate = temb_mod_params
    normed = ada_norm(self.norm, x, scale, shift)
    update = self.attn(hidden_states=normed, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))
    x = kept_finite(gated_add(x, update, gate))
    return (x[:, :text_seq_len], x[:, text_seq_len:]) if split_hidden_states else x


def single_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    (parts,) = _split(temb_mod, 1)
    others = image_rotary_emb, joint_attention_kwargs, split_hidden_states, text_seq_len
    return single_forward_presplit(self, hidden_states, encoder_hidden_states, parts, *others)


_DOUBLE = ("transformers.transformer_flux2.Flux2TransformerBlock",)
_SINGLE = ("transformers.transformer_flux2.Flux2SingleTransformerBlock",)
_DOUBLE_NORMS = ("norm1", "norm1_context", "norm2", "norm2_context")
RULES = [
    Rule(classes=_DOUBLE, digests=("5d3119d86bb8",), forward=double_forward_presplit, norms=_DOUBLE_NORMS),
    Rule(classes=_DOUBLE, digests=("aba3a02e4425",), forward=double_forward, norms=_DOUBLE_NORMS),
    Rule(classes=_SINGLE, digests=("3985f05a9567",), forward=single_forward_presplit, norms=("norm",)),
    Rule(classes=_SINGLE, digests=("f6af5ee07182",), forward=single_forward, norms=("norm",)),
]
