"""Each family from diffusers' own classes, with a tiny config and no weight left at zero."""

import diffusers
import torch
from support import DEVICE

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}


def _dit():
    model = diffusers.DiTTransformer2DModel(**HEADS, sample_size=8, num_embeds_ada_norm=10)
    return model, {"hidden_states": (2, 4, 8, 8), "class_labels": torch.tensor([1, 7])}


def _pixart():
    model = diffusers.PixArtTransformer2DModel(**HEADS, sample_size=8, cross_attention_dim=32, caption_channels=8)
    return model, {"hidden_states": (2, 4, 8, 8), "encoder_hidden_states": (2, 5, 8)}


def _sd3(**extra):
    sizes = {"joint_attention_dim": 8, "caption_projection_dim": 32, "pooled_projection_dim": 8, "in_channels": 4}
    model = diffusers.SD3Transformer2DModel(**HEADS, **sizes, sample_size=8, pos_embed_max_size=8, **extra)
    return model, {"hidden_states": (2, 4, 8, 8), "encoder_hidden_states": (2, 5, 8), "pooled_projections": (2, 8)}


def _flux():
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.FluxTransformer2DModel(**HEADS | {"num_layers": 1}, **sizes, num_single_layers=1)
    inputs = {"hidden_states": (2, 9, 4), "encoder_hidden_states": (2, 5, 8), "pooled_projections": (2, 8)}
    return model, inputs | {"img_ids": (9, 3), "txt_ids": (5, 3), "timestep": torch.tensor([0.25, 0.5])}


def _wan(per_token):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 32}
    model = diffusers.WanTransformer3DModel(**HEADS, **sizes, cross_attn_norm=not per_token)
    timestep = {"timestep": torch.arange(16).view(2, 8)} if per_token else {}
    return model, {"hidden_states": (2, 4, 2, 4, 4), "encoder_hidden_states": (2, 5, 8), **timestep}


def _ltx():
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8}
    inputs = {
        "hidden_states": (2, 8, 4),
        "encoder_hidden_states": (2, 5, 8),
        "encoder_attention_mask": torch.ones(2, 5),
    }
    return diffusers.LTXVideoTransformer3DModel(**HEADS, **sizes), inputs | {"num_frames": 2, "height": 2, "width": 2}


FAMILIES = {
    "dit": _dit,
    "pixart": _pixart,
    "sd3": _sd3,
    "sd3.5": lambda: _sd3(dual_attention_layers=(0,), qk_norm="rms_norm"),
    "flux": _flux,
    "wan2.1": lambda: _wan(False),
    "wan2.2": lambda: _wan(True),
    "ltx": _ltx,
}


def make(family):
    """The model, in eval mode since DiT drops labels at random, and its inputs."""
    model, inputs = FAMILIES[family]()
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.05 * torch.randn_like(param))
    inputs = {"timestep": torch.tensor([3, 8])} | inputs
    inputs = {name: torch.randn(value) if isinstance(value, tuple) else value for name, value in inputs.items()}
    return model.eval().to(DEVICE), {name: v.to(DEVICE) if torch.is_tensor(v) else v for name, v in inputs.items()}


def outcome(model, inputs, run=None):
    """The output and every gradient."""
    dtype = next(p for p in model.parameters()).dtype
    inputs = {name: v.to(dtype) if torch.is_tensor(v) and v.is_floating_point() else v for name, v in inputs.items()}
    leaves = {"input": inputs["hidden_states"].detach().requires_grad_()}
    out = (model if run is None else run)(**inputs | {"hidden_states": leaves["input"]}, return_dict=False)[0]
    leaves |= {name: param for name, param in model.named_parameters() if param.requires_grad}
    seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    grads = torch.autograd.grad(out, list(leaves.values()), seed, allow_unused=True)
    return {"out": out.detach()} | {name: grad for name, grad in zip(leaves, grads, strict=True) if grad is not None}
