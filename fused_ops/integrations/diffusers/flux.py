"""FLUX.1, and the models built like it: LongCat-Image, Ovis-Image and Bria.

Their first and final norms are shared AdaLN modules.
"""

from typing import Any

import torch
from torch import Tensor

from fused_ops.integrations.diffusers.activations import is_plain_silu
from fused_ops.integrations.diffusers.fusions import (
    attended_and_activated,
    finish_zero_stream,
    gated,
    gated_add,
    kept_finite,
)
from fused_ops.integrations.diffusers.rule import GATED_ACTIVATION, NORMS_AND_GATES, Rule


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
    image = finish_zero_stream(self.norm2, self.ff, hidden_states, update, chunks)
    if ip_adapter:
        image = image + ip_adapter[0]
    text = finish_zero_stream(self.norm2_context, self.ff_context, encoder_hidden_states, text_update, text_chunks)
    return kept_finite(text), image


def _parted(x: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
    return x[:, : text.shape[1]], x[:, text.shape[1] :]


def joined_forward(
    self: Any,
    hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> Tensor:
    """Computes a single block whose caller has joined the text to the image."""
    normed, gate = self.norm(hidden_states, emb=temb)

    def attend() -> Tensor:
        return self.attn(hidden_states=normed, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))

    update = self.proj_out(attended_and_activated(attend, self.act_mlp, self.proj_mlp(normed)))
    return kept_finite(gated_add(hidden_states, update, gate[:, None]))


def single_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    x = torch.cat([encoder_hidden_states, hidden_states], dim=1)
    return _parted(joined_forward(self, x, temb, image_rotary_emb, joint_attention_kwargs), encoder_hidden_states)


def ovis_single_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """Ovis's single block has a gated MLP."""
    x = torch.cat([encoder_hidden_states, hidden_states], dim=1)
    normed, gate = self.norm(x, emb=temb)
    packed = self.proj_mlp(normed)
    if is_plain_silu(self.act_mlp):
        wide = gated(packed, None, "silu", gate_first=False)
    else:
        value, mlp_gate = packed.split(self.mlp_hidden_dim, dim=-1)
        wide = self.act_mlp(mlp_gate) * value
    attended = self.attn(hidden_states=normed, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))
    update = self.proj_out(torch.cat([attended, wide], dim=2))
    return _parted(kept_finite(gated_add(x, update, gate[:, None])), encoder_hidden_states)


# Bria's blocks are FLUX.1's, with another name for the last argument.
def bria_double_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    return double_forward(self, hidden_states, encoder_hidden_states, temb, image_rotary_emb, attention_kwargs)


def bria_single_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    return single_forward(self, hidden_states, encoder_hidden_states, temb, image_rotary_emb, attention_kwargs)


RULES = [
    Rule(
        classes=(
            "transformers.transformer_flux.FluxTransformerBlock",
            "transformers.transformer_bria_fibo.BriaFiboTransformerBlock",
            "transformers.transformer_longcat_image.LongCatImageTransformerBlock",
            "transformers.transformer_ovis_image.OvisImageTransformerBlock",
        ),
        digests=("106c7dcd9bb8",),
        forward=double_forward,
        norms=("norm2", "norm2_context"),
    ),
    Rule(
        classes=(
            "transformers.transformer_flux.FluxSingleTransformerBlock",
            "transformers.transformer_longcat_image.LongCatImageSingleTransformerBlock",
        ),
        digests=("53b475dcfd48",),
        forward=single_forward,
    ),
    Rule(
        classes=("transformers.transformer_bria.BriaTransformerBlock",),
        digests=("6587ecb17b84",),
        forward=bria_double_forward,
        norms=("norm2", "norm2_context"),
    ),
    Rule(
        classes=("transformers.transformer_bria.BriaSingleTransformerBlock",),
        digests=("32e0bd879f72",),
        forward=bria_single_forward,
    ),
    Rule(
        classes=("transformers.transformer_bria_fibo.BriaFiboSingleTransformerBlock",),
        digests=("9a573946d096",),
        forward=joined_forward,
    ),
    Rule(
        classes=("transformers.transformer_ovis_image.OvisImageSingleTransformerBlock",),
        digests=("c6d0e922a547",),
        forward=ovis_single_forward,
        fuses=(NORMS_AND_GATES, GATED_ACTIVATION),
    ),
]
