"""Models at their real width, with random weights, and inputs for them."""

import copy
import importlib.util
from typing import Any

import torch
from fused_ops_autotune.benchmarking import dit_blocks
from fused_ops_autotune.machine import CpuWork

import fused_ops
from fused_ops import ArgumentError

NAMES = ("dit-xl", "flux1", "wan-1.3b", "dit-blocks")


def build_model(
    name: str, blocks: int, device: torch.device, work: CpuWork | None
) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Builds it in bfloat16.

    The batch and sequence are the model's usual ones on an accelerator, and smaller on a CPU.
    """
    if name not in NAMES:
        raise ArgumentError(f"model is {name!r}; expected one of {', '.join(NAMES)}")

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16)

    torch.manual_seed(0)
    if name == "dit-blocks":
        batch, tokens = {None: (32, 256), CpuWork.REAL: (4, 256), CpuWork.TINY: (2, 16)}[work]
        with device:
            inputs = {"hidden_states": noise(batch, tokens, dit_blocks.WIDTH)}
            return dit_blocks.DitBlocks(blocks).bfloat16(), inputs | {"condition": noise(batch, dit_blocks.WIDTH)}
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
            video = {None: (21, 60, 104), CpuWork.REAL: (2, 32, 64), CpuWork.TINY: (2, 4, 8)}[work]
            text = 8 if work is CpuWork.TINY else 512
            model = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=blocks)
            inputs = {"hidden_states": noise(1, 16, *video), "encoder_hidden_states": noise(1, text, 4096)}
            inputs |= {"timestep": torch.randint(1000, (1,))}
    return model.bfloat16(), inputs | {"return_dict": False}


def patched_twin(model: torch.nn.Module) -> torch.nn.Module:
    """Returns a patched copy that shares the model's weights and buffers."""
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]})
    if isinstance(twin, dit_blocks.DitBlocks):
        twin.fused = True
    else:
        fused_ops.patch(twin)
    return twin
