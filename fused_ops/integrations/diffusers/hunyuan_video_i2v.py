"""HunyuanVideo's image-to-video blocks, where the first frame's tokens have a modulation of their own.

Each fused call runs on the two slices of the stream, which costs less memory than a modulation for every token. A norm
that has to be called must see the whole stream once, so then diffusers' own forward runs.
"""

from typing import Any

import torch
from torch import Tensor

from fused_ops.integrations.diffusers import norms
from fused_ops.integrations.diffusers.fusions import ada_norm, finish_zero_stream, gated_add, gated_add_norm
from fused_ops.integrations.diffusers.hunyuan_video import attend, parted, single_branch
from fused_ops.integrations.diffusers.rule import Rule


def _zero(module: Any, x: Tensor, condition: Tensor, first_condition: Tensor, count: int, chunks: int) -> Any:
    """Returns the modulated stream, then the chunks that the later frames have left, then those of the first frame."""
    if norms.obstacle(module.norm) is not None:
        return NotImplemented
    shift, scale, *others = module.linear(module.silu(condition)).chunk(chunks, dim=1)
    first_shift, first_scale, *first_others = module.linear(module.silu(first_condition)).chunk(chunks, dim=1)
    first = ada_norm(module.norm, x[:, :count], first_scale[:, None], first_shift[:, None])
    later = ada_norm(module.norm, x[:, count:], scale[:, None], shift[:, None])
    return torch.cat([first, later], dim=1), *others, *first_others


def zero(self: Any, hidden_states: Tensor, emb: Tensor, token_replace_emb: Tensor, first_frame_num_tokens: int) -> Any:
    return _zero(self, hidden_states, emb, token_replace_emb, first_frame_num_tokens, chunks=6)


def zero_single(
    self: Any, hidden_states: Tensor, emb: Tensor, token_replace_emb: Tensor, first_frame_num_tokens: int
) -> Any:
    return _zero(self, hidden_states, emb, token_replace_emb, first_frame_num_tokens, chunks=3)


def _joined_sum(first: Tensor, later: Tensor, update: Tensor, first_gate: Tensor, gate: Tensor) -> Tensor:
    count = first.shape[1]
    return torch.cat(
        [gated_add(first, update[:, :count], first_gate), gated_add(later, update[:, count:], gate)], dim=1
    )


def _finish_video(block: Any, x: Tensor, update: Tensor, chunks: list[Tensor], count: int | None) -> Tensor:
    gate, shift, scale, ff_gate = (chunk[:, None] for chunk in chunks[:4])
    first_gate, first_shift, first_scale, first_ff_gate = (chunk[:, None] for chunk in chunks[4:])
    first_normed, first = gated_add_norm(
        block.norm2, x[:, :count], update[:, :count], first_gate, first_scale, first_shift
    )
    later_normed, later = gated_add_norm(block.norm2, x[:, count:], update[:, count:], gate, scale, shift)
    return _joined_sum(first, later, block.ff(torch.cat([first_normed, later_normed], dim=1)), first_ff_gate, ff_gate)


def double_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    freqs_cis: Any = None,
    token_replace_emb: Tensor | None = None,
    num_tokens: int | None = None,
) -> Any:
    if norms.obstacle(self.norm2) is not None:
        return NotImplemented
    video, text = hidden_states, encoder_hidden_states
    normed, *chunks = self.norm1(video, temb, token_replace_emb, num_tokens)
    normed_text, *text_chunks = self.norm1_context(text, emb=temb)
    update, text_update = attend(self, normed, normed_text, attention_mask, freqs_cis)
    video = _finish_video(self, video, update, chunks, num_tokens)
    return video, finish_zero_stream(self.norm2_context, self.ff_context, text, text_update, text_chunks)


def single_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
    token_replace_emb: Tensor | None = None,
    num_tokens: int | None = None,
) -> tuple[Tensor, Tensor]:
    x = torch.cat([hidden_states, encoder_hidden_states], dim=1)
    normed, gate, first_gate = self.norm(x, temb, token_replace_emb, num_tokens)
    update = single_branch(self, normed, encoder_hidden_states, attention_mask, image_rotary_emb)
    x = _joined_sum(x[:, :num_tokens], x[:, num_tokens:], update, first_gate[:, None], gate[:, None])
    return parted(x, encoder_hidden_states)


_PREFIX = "transformers.transformer_hunyuan_video.HunyuanVideoTokenReplace"
RULES = [
    Rule(classes=(f"{_PREFIX}AdaLayerNormZero",), digests=("1749629b8889",), forward=zero, norms=("norm",)),
    Rule(
        classes=(f"{_PREFIX}AdaLayerNormZeroSingle",), digests=("830f9d6dff79",), forward=zero_single, norms=("norm",)
    ),
    Rule(
        classes=(f"{_PREFIX}TransformerBlock",),
        digests=("5ce803c80a6d",),
        forward=double_forward,
        norms=("norm2", "norm2_context"),
    ),
    Rule(classes=(f"{_PREFIX}SingleTransformerBlock",), digests=("17b20ab036b2",), forward=single_forward),
]
