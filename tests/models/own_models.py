"""Small denoisers with the habits of the trainers' own model code. They need no other library."""

import copy
import functools

import torch
import torch.nn.functional as F
from support import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_ops

HEADS, HEAD = 2, 8
WIDTH = HEADS * HEAD
# What one block launches in forward
FUSED = [
    "ada_layer_norm",
    "norm_rope",
    "norm_rope",
    "gated_residual_ada_layer_norm",
    "gated_activation",
    "gated_residual",
]


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + torch.randn(width) / 4), 1e-6

    def scaled(self, x):
        return x * torch.rsqrt(torch.square(x).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.scaled(x.float()).type_as(x) * self.weight


def rotated(x, angles):
    """It reads the head's size from x, so that a graph break makes that dynamic."""
    first, second = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2).unbind(-1)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(3).type_as(x)


class Processor:
    def __call__(self, attention, x, angles):
        q, k, v = attention.q(x), attention.k(x), attention.v(x)
        q, k, v = (one.unflatten(-1, (HEADS, -1)) for one in (q, k, v))
        q, k = rotated(attention.norm_q(q), angles), rotated(attention.norm_k(k), angles)
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return attention.out(out.transpose(1, 2).flatten(2))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm_q, self.norm_k, self.processor = Norm(HEAD), Norm(HEAD), Processor()

    def forward(self, x, angles):
        return self.processor(self, x, angles)


class Layers(nn.Module):
    def __init__(self, attention=Attention):
        super().__init__()
        self.modulation, self.attention = nn.Linear(WIDTH, 6 * WIDTH), attention()
        self.norm1, self.norm2 = (nn.LayerNorm(WIDTH, elementwise_affine=False) for _ in range(2))
        self.up, self.drop, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Dropout(0.25), nn.Linear(2 * WIDTH, WIDTH)

    def compute(self, x, time, angles):
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(time)[:, None].chunk(6, -1)
        x = x + gate1 * self.attention(self.norm1(x) * (1 + scale1) + shift1, angles)
        gate, up = self.up(self.norm2(x) * (1 + scale2) + shift2).chunk(2, -1)
        return x + gate2 * self.down(self.drop(F.silu(gate) * up))


class Block(Layers):
    def forward(self, x, time, angles):
        return self.compute(x, time, angles)


class SelfCheckpointingBlock(Layers):
    def forward(self, x, time, angles):
        return checkpoint(self.compute, x, time, angles, use_reentrant=False)


class PartlyCheckpointingBlock(Layers):
    def forward(self, x, time, angles):
        return self.norm1(checkpoint(self.compute, x, time, angles, use_reentrant=False)) * (1 + time[:, None])


class SelfCheckpointingAttention(Attention):
    def attend(self, x, angles):
        return self.processor(self, x, angles)

    def forward(self, x, angles):
        return checkpoint(self.attend, x, angles, use_reentrant=False)


class Denoiser(nn.Module):
    def __init__(self, block=Block, depth=2, reentrant=None):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.reentrant = reentrant

    def forward(self, x, timestep, angles):
        for block in self.blocks:
            run = (
                block if self.reentrant is None else functools.partial(checkpoint, block, use_reentrant=self.reentrant)
            )
            x = run(x, timestep, angles)
        return x


def make(block=Block, **options):
    """Returns a model, its patched copy, and that one's report."""
    model = Denoiser(block, **options).to(DEVICE)
    twin = copy.deepcopy(model)
    return model, twin, fused_ops.patch(twin)


def inputs(batch=2, tokens=5):
    generator = torch.Generator().manual_seed(tokens)
    shapes = [(batch, tokens, WIDTH), (batch, WIDTH), (tokens, HEAD // 2)]
    x, time, angles = (torch.randn(shape, generator=generator).to(DEVICE) for shape in shapes)
    return x.requires_grad_(), time, angles


def loss_of(model, given):
    torch.manual_seed(0)
    return model(*given).float().square().mean()


def outcome(model, given=None, between=lambda: None):
    """Returns the loss and all gradients, and the operators that forward launched."""
    given = given or inputs()
    leaves = [leaf for leaf in (*given, *model.parameters()) if leaf.requires_grad]
    for leaf in leaves:
        leaf.grad = None
    with fused_ops.record_launches() as launches:
        loss = loss_of(model, given)
    between()
    loss.backward()
    launched = [one.kernel.removesuffix("_forward") for one in launches if one.kernel.endswith("_forward")]
    return [loss.detach(), *[leaf.grad for leaf in leaves]], launched


def compare(model, twin, given=None):
    """Returns what the twin launched."""
    (expected, _), (got, launched) = outcome(model, given), outcome(twin, given)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    return launched


class Adapter(nn.Module):
    """Takes a layer's forward, and lives outside the model."""

    def __init__(self, layer):
        super().__init__()
        self.down, self.up = nn.Linear(layer.in_features, 2, bias=False), nn.Linear(2, layer.out_features, bias=False)
        self.base, self.multiplier = layer.forward, 0.5
        layer.forward = self.forward

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * self.multiplier
