"""Models as a trainer's own code has them, which `patch` knows nothing about."""

import torch
import torch.nn.functional as F
from rotary_spellings import as_complex, by_matrices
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
    """Has two modulated norms and two gates."""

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


HEADS = 2


def _attend(q, k, v):
    """Takes [B, N, S, D]."""
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(q), -1, WIDTH)


class HeadNorm(nn.Module):
    def __init__(self, width=WIDTH // HEADS):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(torch.mean(wide**2, dim=-1, keepdim=True) + 1e-6)).to(dtype=x.dtype) * self.scale


class FluxLikeBlock(nn.Module):
    """Has two streams, one projection for q, k and v, heads first, and a table of 2 x 2 matrices."""

    def __init__(self):
        super().__init__()
        self.modulation, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.norms = nn.ModuleList(HeadNorm() for _ in range(4))

    def forward(self, x, condition, matrices):
        shift, scale, gate = self.modulation(condition)[:, None].chunk(3, dim=-1)
        streams = condition[:, None].expand(-1, 3, -1), (1 + scale) * F.layer_norm(x, (WIDTH,)) + shift
        text, image = (
            project(one).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            for project, one in zip(self.qkv, streams, strict=True)
        )
        q = torch.cat((self.norms[0](text[0]), self.norms[1](image[0])), dim=2)
        k = torch.cat((self.norms[2](text[1]), self.norms[3](image[1])), dim=2)
        attended = _attend(by_matrices(q, matrices), by_matrices(k, matrices), torch.cat((text[2], image[2]), dim=2))
        return x + gate * self.out(attended[:, 3:])


class WanLikeBlock(nn.Module):
    """Has a norm across heads, a rotation in float64, and a gated MLP."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(1, 6, WIDTH) / 4)
        self.q, self.k, self.v, self.gate, self.up = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.norm_q, self.norm_k = HeadNorm(WIDTH), HeadNorm(WIDTH)

    def forward(self, x, condition, turns):
        e, heads = (self.table + condition[:, None]).chunk(6, dim=1), (*x.shape[:2], HEADS, -1)
        y = F.layer_norm(x.float(), (WIDTH,)) * (1 + e[1]) + e[0]
        q = as_complex(self.norm_q(self.q(y)).view(heads), turns, torch.float64)
        k = as_complex(self.norm_k(self.k(y)).view(heads), turns, torch.float64)
        x = x + _attend(*(one.transpose(1, 2) for one in (q, k, self.v(y).view(heads)))) * e[2]
        y = F.layer_norm(x.float(), (WIDTH,)) * (1 + e[4]) + e[3]
        return x + F.silu(self.gate(y)) * self.up(y) * e[5]
