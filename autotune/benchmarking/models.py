"""Models at their real width, with random weights: plain, patched, or with adapters. Each comes with its inputs."""

import copy
import importlib.util
import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from fused_ops_autotune.machine import CpuWork
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fused_ops import ArgumentError
from fused_ops.patching.blocks import transformer_blocks

DIT_WIDTH = 1152
_DIT_HEADS = 16
_EPS = 1e-6
NAMES = ("dit-xl", "flux1", "wan-1.3b", "dit-blocks")
ADAPTER_RANK = 16
_MODULATION = re.compile("norm|mod")  # in the path of a layer


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Linear(DIT_WIDTH, 6 * DIT_WIDTH)
        self.qkv = nn.Linear(DIT_WIDTH, 3 * DIT_WIDTH)
        self.projection = nn.Linear(DIT_WIDTH, DIT_WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(DIT_WIDTH, 4 * DIT_WIDTH), nn.GELU("tanh"), nn.Linear(4 * DIT_WIDTH, DIT_WIDTH)
        )

    def _attend(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, _DIT_HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.projection(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(F.silu(condition))[:, None].chunk(6, dim=-1)
        x = x + gate1 * self._attend(F.layer_norm(x, (DIT_WIDTH,), eps=_EPS) * (1 + scale1) + shift1)
        return x + gate2 * self.mlp(F.layer_norm(x, (DIT_WIDTH,), eps=_EPS) * (1 + scale2) + shift2)


class DitBlocks(nn.Module):
    """Holds DiT-XL's transformer blocks in plain PyTorch, for a machine without diffusers."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block() for _ in range(blocks))
        self._is_checkpointed = False

    def enable_gradient_checkpointing(self) -> None:
        self._is_checkpointed = True

    def disable_gradient_checkpointing(self) -> None:
        self._is_checkpointed = False

    def forward(self, hidden_states: Tensor, condition: Tensor) -> tuple[Tensor]:
        for block in self.blocks:
            if self._is_checkpointed:
                hidden_states = checkpoint(block, hidden_states, condition, use_reentrant=False)
            else:
                hidden_states = block(hidden_states, condition)
        return (hidden_states,)


def build_model(
    name: str, blocks: int, device: torch.device, work: CpuWork | None, is_long: bool = False
) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Builds it in bfloat16.

    The batch and sequence are the model's usual ones on an accelerator, and smaller on a CPU. There, `is_long` gives a
    video four times the frames, so that attention is most of the work, as it is at the usual size.
    """
    if name not in NAMES:
        raise ArgumentError(f"model is {name!r}; expected one of {', '.join(NAMES)}")

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16)

    torch.manual_seed(0)
    if name == "dit-blocks":
        batch, tokens = {None: (32, 256), CpuWork.REAL: (4, 256), CpuWork.TINY: (2, 16)}[work]
        with device:
            inputs = {"hidden_states": noise(batch, tokens, DIT_WIDTH)}
            return DitBlocks(blocks).bfloat16(), inputs | {"condition": noise(batch, DIT_WIDTH)}
    if importlib.util.find_spec("diffusers") is None:
        raise ArgumentError(f"--model {name} needs diffusers: pip install diffusers, or time dit-blocks")
    import diffusers

    with device:
        if name == "dit-xl":
            batch, side = {None: (32, 32), CpuWork.REAL: (4, 32), CpuWork.TINY: (2, 8)}[work]
            model = diffusers.DiTTransformer2DModel(num_layers=blocks, sample_size=side)
            labels = torch.randint(1000, (2, batch))
            inputs = {"hidden_states": noise(batch, 4, side, side), "timestep": labels[0], "class_labels": labels[1]}
        elif name == "flux1":  # FLUX.1 has two single-stream blocks for each double one
            image, text = {None: (4096, 512), CpuWork.REAL: (1024, 128), CpuWork.TINY: (16, 8)}[work]
            model = diffusers.FluxTransformer2DModel(num_layers=-(-blocks // 3), num_single_layers=blocks * 2 // 3)
            inputs = {"hidden_states": noise(1, image, 64), "encoder_hidden_states": noise(1, text, 4096)}
            inputs |= {"pooled_projections": noise(1, 768), "timestep": torch.rand(1)}
            inputs |= {"img_ids": torch.rand(image, 3), "txt_ids": torch.zeros(text, 3)}
        else:
            video = {None: (21, 60, 104), CpuWork.REAL: (8 if is_long else 2, 32, 64), CpuWork.TINY: (2, 4, 8)}[work]
            text = 8 if work is CpuWork.TINY else 512
            model = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=blocks)
            inputs = {"hidden_states": noise(1, 16, *video), "encoder_hidden_states": noise(1, text, 4096)}
            inputs |= {"timestep": torch.randint(1000, (1,))}
    return model.bfloat16(), inputs | {"return_dict": False}


def tiny_flux(**options: Any) -> nn.Module:
    """Returns a FLUX so narrow that its time is all the host's. It has FLUX.1's blocks, unless the options say."""
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 4}
    return diffusers.FluxTransformer2DModel(**sizes, **options, joint_attention_dim=8, pooled_projection_dim=8)


def tiny_flux_inputs() -> dict[str, Any]:
    inputs = {"hidden_states": torch.randn(1, 9, 4), "encoder_hidden_states": torch.randn(1, 5, 8)}
    inputs |= {"pooled_projections": torch.randn(1, 8), "timestep": torch.rand(1)}
    return inputs | {"img_ids": torch.rand(9, 3), "txt_ids": torch.rand(5, 3)}


def twin_of(model: nn.Module) -> nn.Module:
    """Returns a copy that shares the model's weights and buffers."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]})


class _Float8Linear(nn.Module):
    """Holds float8 weights with a scale for every 64 of a row, as trainers do to save memory."""

    scales: Tensor

    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        groups = dense.weight.detach().float().unflatten(1, (-1, math.gcd(64, dense.in_features)))
        scales = groups.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        self.weight = nn.Parameter((groups / scales).flatten(1).to(torch.float8_e4m3fn), requires_grad=False)
        self.bias = dense.bias
        self.register_buffer("scales", scales.to(dense.weight.dtype))

    def forward(self, x: Tensor) -> Tensor:
        groups = self.weight.to(self.scales.dtype).view(*self.scales.shape[:2], -1)
        return F.linear(x, (groups * self.scales).view(self.weight.shape), self.bias)


class _Adapted(nn.Module):
    """Has a float32 adapter, and casts x up for it, as PEFT does."""

    def __init__(self, base: nn.Linear, rank: int, is_float8: bool) -> None:
        super().__init__()
        self.base, self.scale = _Float8Linear(base) if is_float8 else base, 0.5
        self.down = nn.Linear(base.in_features, rank, bias=False, device=base.weight.device)
        self.up = nn.Linear(rank, base.out_features, bias=False, device=base.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        result = self.base(x)
        return (result + self.up(self.down(x.to(self.down.weight.dtype))) * self.scale).to(result.dtype)


def adapt(block: nn.Module, rank: int, is_float8: bool) -> None:
    """Gives an adapter to each of a block's linear layers that works on tokens, and so to all but the modulation's."""
    for path, module in list(block.named_modules()):
        if isinstance(module, nn.Linear) and not _MODULATION.search(path):
            block.set_submodule(path, _Adapted(module, rank, is_float8))


def with_adapters(model: nn.Module, is_float8: bool = False) -> nn.Module:
    """Returns a copy as most people fine-tune it: frozen, checkpointed, and with adapters in every block.

    Its dense weights share the model's memory. It must run under autocast.
    """
    frozen = {id(param): nn.Parameter(param.detach(), requires_grad=False) for param in model.parameters()}
    adapted: Any = copy.deepcopy(model, frozen)
    for block in transformer_blocks(adapted).values():
        adapt(block, ADAPTER_RANK, is_float8)
    adapted.enable_gradient_checkpointing()
    return adapted
