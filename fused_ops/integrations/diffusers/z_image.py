"""Z-Image. It has scales but no shifts, and normalises each branch's output as well as its input."""

from typing import Any

from torch import Tensor

from fused_ops.integrations.diffusers.fusions import ada_norm, branch_norm, gated_add, gated_add_norm
from fused_ops.integrations.diffusers.rule import Rule


def _block_modulation(block: Any, condition: Any) -> list[Tensor]:
    """Returns the scale and gate of the attention, then those of the MLP, each [B, H]."""
    scale, gate, ff_scale, ff_gate = block.adaLN_modulation(condition).chunk(4, dim=1)
    return [scale, gate.tanh(), ff_scale, ff_gate.tanh()]


def _per_token(noisy: Tensor, clean: Tensor, noise_mask: Tensor, x: Tensor) -> Tensor:
    """Returns a [B, S, H] modulation, in which the tokens of a reference image take `clean`."""
    from diffusers.models.transformers.transformer_z_image import select_per_token

    return select_per_token(noisy, clean, noise_mask, x.shape[1])


def block_forward(
    self: Any,
    x: Tensor,
    attn_mask: Tensor,
    freqs_cis: Tensor,
    adaln_input: Tensor | None = None,
    noise_mask: Tensor | None = None,
    adaln_noisy: Tensor | None = None,
    adaln_clean: Tensor | None = None,
) -> Tensor:
    scale = gate = ff_scale = ff_gate = None
    if self.modulation and noise_mask is None:
        scale, gate, ff_scale, ff_gate = (part[:, None] for part in _block_modulation(self, adaln_input))
    elif self.modulation and noise_mask is not None:
        pairs = zip(_block_modulation(self, adaln_noisy), _block_modulation(self, adaln_clean), strict=True)
        scale, gate, ff_scale, ff_gate = (_per_token(noisy, clean, noise_mask, x) for noisy, clean in pairs)
    update = self.attention(ada_norm(self.attention_norm1, x, scale), attention_mask=attn_mask, freqs_cis=freqs_cis)
    normed, x = gated_add_norm(self.ffn_norm1, x, branch_norm(self.attention_norm2, update), gate, ff_scale)
    return gated_add(x, branch_norm(self.ffn_norm2, self.feed_forward(normed)), ff_gate)


def final_forward(
    self: Any,
    x: Tensor,
    c: Tensor | None = None,
    noise_mask: Tensor | None = None,
    c_noisy: Tensor | None = None,
    c_clean: Tensor | None = None,
) -> Tensor:
    if noise_mask is None:
        scale = self.adaLN_modulation(c)[:, None]
    else:
        scale = _per_token(self.adaLN_modulation(c_noisy), self.adaLN_modulation(c_clean), noise_mask, x)
    return self.linear(ada_norm(self.norm_final, x, scale))


RULES = [
    Rule(
        classes=("transformers.transformer_z_image.ZImageTransformerBlock",),
        digests=("e77af1323d7d", "3842b36f55f6"),
        forward=block_forward,
        norms=("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"),
    ),
    Rule(
        classes=("transformers.transformer_z_image.FinalLayer",),
        digests=("38a273664196", "86d83f20c501"),
        forward=final_forward,
        norms=("norm_final",),
    ),
]
