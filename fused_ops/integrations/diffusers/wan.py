"""Wan 2.1 and 2.2, Wan Animate and ChronoEdit.

Modulation is float32, per sample or per token, and the stream keeps its own dtype.
"""

from typing import Any

import torch
from torch import Tensor

from fused_ops.integrations.diffusers.fusions import ada_norm, gated_add, gated_add_norm
from fused_ops.integrations.diffusers.rule import Rule


def block_forward(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
) -> Tensor:
    table = self.scale_shift_table + temb.float()
    shift, scale, gate, ff_shift, ff_scale, ff_gate = table.unbind(2) if temb.dim() == 4 else table.chunk(6, dim=1)

    update = self.attn1(ada_norm(self.norm1, hidden_states, scale, shift, keep_dtype=True), None, None, rotary_emb)
    if type(self.norm2) is torch.nn.Identity:
        x = gated_add(hidden_states, update, gate, keep_dtype=True)
        normed = self.norm2(x)
    else:
        normed, x = gated_add_norm(self.norm2, hidden_states, update, gate, keep_dtype=True)
    update = self.attn2(normed, encoder_hidden_states, None, None)
    normed, x = gated_add_norm(self.norm3, x, update, None, ff_scale, ff_shift, keep_dtype=True)
    return gated_add(x, self.ffn(normed), ff_gate, keep_dtype=True)


RULES = [
    Rule(
        classes=(
            "transformers.transformer_wan.WanTransformerBlock",
            "transformers.transformer_wan_animate.WanTransformerBlock",
            "transformers.transformer_chronoedit.WanTransformerBlock",
        ),
        digests=("2819293e161d",),
        forward=block_forward,
        norms=("norm1", "norm2", "norm3"),
    ),
]
