"""LTX-Video, whose blocks use RMS norms."""

from typing import Any

from torch import Tensor

from fused_ops.integrations.diffusers.fusions import ada_norm, gated_add, gated_add_norm
from fused_ops.integrations.diffusers.rule import Rule


def block_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor:
    table = self.scale_shift_table.to(temb.device) + temb.reshape(hidden_states.shape[0], temb.shape[1], 6, -1)
    shift, scale, gate, ff_shift, ff_scale, ff_gate = table.unbind(2)

    normed = ada_norm(self.norm1, hidden_states, scale, shift)
    update = self.attn1(hidden_states=normed, encoder_hidden_states=None, image_rotary_emb=image_rotary_emb)
    x = gated_add(hidden_states, update, gate)
    text = {"encoder_hidden_states": encoder_hidden_states, "attention_mask": encoder_attention_mask}
    normed, x = gated_add_norm(self.norm2, x, self.attn2(x, image_rotary_emb=None, **text), None, ff_scale, ff_shift)
    return gated_add(x, self.ff(normed), ff_gate)


RULES = [
    Rule(
        classes=("transformers.transformer_ltx.LTXVideoTransformerBlock",),
        digests=("9b822ebb7ede", "cb6958acd6e4"),
        forward=block_forward,
        norms=("norm1", "norm2"),
    ),
]
