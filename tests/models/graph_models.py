"""Models as a trainer's own code has them, which `patch` knows nothing about."""

import torch
import torch.nn.functional as F
from support import DEVICE, randn
from torch import nn

WIDTH = 32
DEPTH = 2


class WrittenRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(WIDTH) + 0.5), 1e-6

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).type_as(x) * self.weight


def modulate(x, shift, scale):
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


class Block(nn.Module):
    """Two modulated norms and two gates."""

    def __init__(self, make_norm, dropout):
        super().__init__()
        self.norm1, self.norm2 = make_norm(), make_norm()
        self.modulation = nn.Linear(WIDTH, 6 * WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout))

    def attend(self, x):
        return F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, dim=-1))[:, 0]

    def forward(self, x, condition):
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(condition).chunk(6, dim=1)
        x = x + gate1.unsqueeze(1) * self.attend(modulate(self.norm1(x), shift1, scale1))
        return x + gate2.unsqueeze(1) * self.mlp(modulate(self.norm2(x), shift2, scale2))


def call_plainly(block, *inputs):
    return block(*inputs)


class Transformer(nn.Module):
    def __init__(self, make_norm, call_block, dropout, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Block(make_norm, dropout) for _ in range(depth))
        self.call_block = call_block

    def forward(self, x, condition):
        for block in self.blocks:
            x = self.call_block(block, x, condition)
        return x


NORMS = {"layer": lambda: nn.LayerNorm(WIDTH, elementwise_affine=False), "rms": WrittenRMSNorm}


def make_model(norm="layer", call_block=call_plainly, dropout=0.0, depth=DEPTH):
    return Transformer(NORMS[norm], call_block, dropout, depth).to(DEVICE)


def make_inputs(batch=2, tokens=5, dtype=torch.float32):
    shapes = {"x": (batch, tokens, WIDTH), "condition": (batch, WIDTH)}
    return {name: randn(*shape, dtype=dtype).requires_grad_() for name, shape in shapes.items()}


def count_norms(launched):
    return sum(name.endswith("_norm") for name in launched)
