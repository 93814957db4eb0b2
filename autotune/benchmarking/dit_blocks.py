"""DiT-XL's transformer blocks in plain PyTorch, for timing whole steps on a machine without diffusers."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fused_ops

WIDTH = 1152
_HEADS = 16
_EPS = 1e-6


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Linear(WIDTH, 6 * WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))

    def _attend(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.projection(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, condition: Tensor, fused: bool) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(F.silu(condition))[:, None].chunk(6, dim=-1)
        if fused:
            update = self._attend(fused_ops.ada_layer_norm(x, scale1, shift1, eps=_EPS))
            normed, x = fused_ops.gated_residual_ada_layer_norm(x, update, gate1, scale2, shift2, eps=_EPS)
            return fused_ops.gated_residual(x, self.mlp(normed), gate2)
        x = x + gate1 * self._attend(F.layer_norm(x, (WIDTH,), eps=_EPS) * (1 + scale1) + shift1)
        return x + gate2 * self.mlp(F.layer_norm(x, (WIDTH,), eps=_EPS) * (1 + scale2) + shift2)


class DitBlocks(nn.Module):
    """With `fused` set, it makes the calls that `patch` gives diffusers' block."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block() for _ in range(blocks))
        self.fused = False
        self._is_checkpointed = False

    def enable_gradient_checkpointing(self) -> None:
        self._is_checkpointed = True

    def forward(self, hidden_states: Tensor, condition: Tensor) -> tuple[Tensor]:
        for block in self.blocks:
            if self._is_checkpointed:
                hidden_states = checkpoint(block, hidden_states, condition, self.fused, use_reentrant=False)
            else:
                hidden_states = block(hidden_states, condition, self.fused)
        return (hidden_states,)
