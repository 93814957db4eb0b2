"""HunyuanVideo 1 and 1.5. The first and final norms are shared AdaLN modules."""

from typing import Any

import torch
from torch import Tensor

from fused_ops.integrations.diffusers.fusions import (
    ada_norm,
    attended_and_activated,
    finish_zero_stream,
    gated_add,
    gated_add_norm,
)
from fused_ops.integrations.diffusers.rule import Rule


def refiner_forward(self: Any, hidden_states: Tensor, temb: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    normed = ada_norm(self.norm1, hidden_states)
    update = self.attn(hidden_states=normed, encoder_hidden_states=None, attention_mask=attention_mask)
    gate, ff_gate = self.norm_out(temb)
    normed, x = gated_add_norm(self.norm2, hidden_states, update, gate)
    return gated_add(x, self.ff(normed), ff_gate)


def attend(block: Any, video: Tensor, text: Tensor, mask: Tensor | None, rotary: Any) -> tuple[Tensor, Tensor]:
    return block.attn(hidden_states=video, encoder_hidden_states=text, attention_mask=mask, image_rotary_emb=rotary)


def double_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    freqs_cis: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    video, text = hidden_states, encoder_hidden_states
    normed, *chunks = self.norm1(video, emb=temb)
    normed_text, *text_chunks = self.norm1_context(text, emb=temb)
    update, text_update = attend(self, normed, normed_text, attention_mask, freqs_cis)
    video = finish_zero_stream(self.norm2, self.ff, video, update, chunks)
    return video, finish_zero_stream(self.norm2_context, self.ff_context, text, text_update, text_chunks)


def parted(x: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
    """Splits a single block's tokens into those of the video and those of the text."""
    return x[:, : -text.shape[1]], x[:, -text.shape[1] :]


def single_branch(block: Any, normed: Tensor, text: Tensor, mask: Tensor | None, rotary: Any) -> Tensor:
    """Returns what a single block adds to its stream, before the gate."""

    def attend_to_both() -> Tensor:
        return torch.cat(attend(block, *parted(normed, text), mask, rotary), dim=1)

    return block.proj_out(attended_and_activated(attend_to_both, block.act_mlp, block.proj_mlp(normed)))


def single_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    x = torch.cat([hidden_states, encoder_hidden_states], dim=1)
    normed, gate = self.norm(x, emb=temb)
    update = single_branch(self, normed, encoder_hidden_states, attention_mask, image_rotary_emb)
    return parted(gated_add(x, update, gate[:, None]), encoder_hidden_states)


RULES = [
    Rule(
        classes=(
            "transformers.transformer_hunyuan_video.HunyuanVideoIndividualTokenRefinerBlock",
            "transformers.transformer_hunyuan_video15.HunyuanVideo15IndividualTokenRefinerBlock",
        ),
        digests=("fc15e477f331",),
        forward=refiner_forward,
        norms=("norm1", "norm2"),
    ),
    Rule(
        classes=(
            "transformers.transformer_hunyuan_video.HunyuanVideoTransformerBlock",
            "transformers.transformer_hunyuan_video15.HunyuanVideo15TransformerBlock",
        ),
        digests=("d8ba4420ec7f",),
        forward=double_forward,
        norms=("norm2", "norm2_context"),
    ),
    Rule(
        classes=("transformers.transformer_hunyuan_video.HunyuanVideoSingleTransformerBlock",),
        digests=("dc80ca44d4e6",),
        forward=single_forward,
    ),
]
