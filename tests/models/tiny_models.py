"""Each family from diffusers' own classes, with a tiny config and no weight left at zero.

A builder returns the model and its inputs, where a shape stands for random values.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import diffusers
import torch
from packaging.version import Version
from support import DEVICE
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_ops

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
ONE_BLOCK = HEADS | {"num_layers": 1}
ROPE = (4, 6, 6)
TIMES = torch.tensor([0.25, 0.5])
TEXT_MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def _dit():
    model = diffusers.DiTTransformer2DModel(**HEADS, sample_size=8, out_channels=4, num_embeds_ada_norm=10)
    return model, {"hidden_states": (2, 4, 8, 8), "class_labels": torch.tensor([1, 7])}


def _pixart():
    model = diffusers.PixArtTransformer2DModel(**HEADS, sample_size=8, cross_attention_dim=32, caption_channels=8)
    return model, {"hidden_states": (2, 4, 8, 8), "encoder_hidden_states": (2, 5, 8)}


def _sd3(**extra):
    sizes = {"joint_attention_dim": 8, "caption_projection_dim": 32, "pooled_projection_dim": 8, "in_channels": 4}
    model = diffusers.SD3Transformer2DModel(**HEADS, **sizes, sample_size=8, pos_embed_max_size=8, **extra)
    return model, {"hidden_states": (2, 4, 8, 8), "encoder_hidden_states": (2, 5, 8), "pooled_projections": (2, 8)}


def _like_flux(name, layers=1, axes=ROPE, **extra):
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "axes_dims_rope": axes, "num_single_layers": layers}
    model = getattr(diffusers, name)(**HEADS | {"num_layers": layers}, **sizes, **extra)
    inputs = {"hidden_states": (2, 9, 4), "encoder_hidden_states": (2, 5, 8), "timestep": TIMES}
    return model, inputs | {"img_ids": (9, len(axes)), "txt_ids": (5, len(axes))}


def _flux(layers=1):
    model, inputs = _like_flux("FluxTransformer2DModel", layers, pooled_projection_dim=8)
    return model, inputs | {"pooled_projections": (2, 8)}


def _flux2():
    model, inputs = _like_flux("Flux2Transformer2DModel", axes=(4, 4, 4, 4), timestep_guidance_channels=8)
    return model, inputs | {"guidance": TIMES}


def _bria_fibo():
    model, inputs = _like_flux("BriaFiboTransformer2DModel", text_encoder_dim=6)
    return model, inputs | {"text_encoder_layers": list(torch.randn(2, 2, 5, 6))}


def _like_wan(name, **extra):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 32}
    model = getattr(diffusers, name)(**HEADS | sizes | extra)
    return model, {"hidden_states": (2, model.config.in_channels, 2, 4, 4), "encoder_hidden_states": (2, 5, 8)}


def _wan_per_token():
    model, inputs = _like_wan("WanTransformer3DModel", cross_attn_norm=False)
    return model, inputs | {"timestep": torch.arange(16).view(2, 8)}


def _wan_animate():
    motion = {"motion_encoder_size": 4, "motion_encoder_channel_sizes": {"4": 4}, "motion_encoder_dim": 6}
    face = {"motion_style_dim": 6, "motion_dim": 3, "face_encoder_hidden_dim": 8, "face_encoder_num_heads": 2}
    sizes = {"num_layers": 1, "in_channels": 12, "latent_channels": 4, "inject_face_latents_blocks": 1}
    model, inputs = _like_wan("WanAnimateTransformer3DModel", **sizes, **motion, **face, image_dim=None)
    return model, inputs | {"pose_hidden_states": (2, 4, 1, 4, 4), "face_pixel_values": (2, 3, 1, 4, 4)}


def _ltx():
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8}
    inputs = {
        "hidden_states": (2, 8, 4),
        "encoder_hidden_states": (2, 5, 8),
        "encoder_attention_mask": torch.ones(2, 5),
    }
    return diffusers.LTXVideoTransformer3DModel(**HEADS, **sizes), inputs | {"num_frames": 2, "height": 2, "width": 2}


def _qwen_image(images=((1, 2, 3),), **extra):
    sizes = {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 8, "axes_dims_rope": ROPE}
    model = diffusers.QwenImageTransformer2DModel(**ONE_BLOCK, **sizes, **extra)
    tokens = sum(frames * height * width for frames, height, width in images)
    inputs = {"hidden_states": (2, tokens, 4), "encoder_hidden_states": (2, 5, 8), "timestep": TIMES}
    if "txt_seq_lens" in inspect.signature(model.forward).parameters:
        inputs["txt_seq_lens"] = [5, 5]
    return model, inputs | {"img_shapes": [list(images)] * 2}


def _z_image():
    sizes = {"in_channels": 4, "dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 8}
    rope = {"axes_dims": list(ROPE), "axes_lens": [96, 8, 8]}
    model = diffusers.ZImageTransformer2DModel(**sizes, **rope, n_layers=1, n_refiner_layers=1)
    images, captions = [torch.randn(4, 1, 4, 6), torch.randn(4, 1, 4, 4)], [torch.randn(5, 8), torch.randn(3, 8)]
    return model, {"x": images, "cap_feats": captions, "t": TIMES}


def _z_image_omni():
    """Each sample has a clean reference image before its noisy one."""
    model, inputs = _z_image()
    pairs = {name: [[torch.randn_like(last), last] for last in inputs[name]] for name in ("x", "cap_feats")}
    return model, inputs | pairs | {"image_noise_mask": [[0, 1]] * 2, "siglip_feats": [None, None]}


def _like_hunyuan_video(name, **extra):
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "rope_axes_dim": ROPE, "patch_size": 2}
    model = getattr(diffusers, name)(**ONE_BLOCK, **sizes, num_refiner_layers=1, **extra)
    inputs = {"hidden_states": (2, 4, 3, 4, 4), "encoder_hidden_states": (2, 5, 8), "encoder_attention_mask": TEXT_MASK}
    return model, inputs


def _hunyuan_video(**extra):
    sizes = {"num_single_layers": 1, "pooled_projection_dim": 8, "guidance_embeds": False}
    model, inputs = _like_hunyuan_video("HunyuanVideoTransformer3DModel", **sizes, **extra)
    return model, inputs | {"pooled_projections": (2, 8)}


def _hunyuan_video_15():
    model, inputs = _like_hunyuan_video("HunyuanVideo15Transformer3DModel", text_embed_2_dim=6, image_embed_dim=6)
    second_text = {"encoder_hidden_states_2": (2, 5, 6), "encoder_attention_mask_2": TEXT_MASK}
    return model, inputs | second_text | {"image_embeds": (2, 3, 6), "timestep": 10 * TIMES}


class Family(NamedTuple):
    build: Callable
    sites: int  # the launches for norms and gates in one patched forward pass
    rotations: int  # the launches of `norm_rope`: two for each self-attention that has a Q/K norm
    since: str = "0.35"  # the first diffusers that has it


ALL_FAMILIES = {
    "dit": Family(_dit, sites=6, rotations=0),
    "pixart": Family(_pixart, sites=8, rotations=0),
    "sd3": Family(_sd3, sites=11, rotations=0),
    "sd3.5": Family(partial(_sd3, dual_attention_layers=(0,), qk_norm="rms_norm"), sites=13, rotations=6),
    "flux": Family(_flux, sites=9, rotations=4),
    "wan2.1": Family(partial(_like_wan, "WanTransformer3DModel"), sites=12, rotations=4),
    "wan2.2": Family(_wan_per_token, sites=12, rotations=4),
    "ltx": Family(_ltx, sites=12, rotations=4),
    "flux2": Family(_flux2, sites=9, rotations=4, since="0.36"),
    "qwen-image": Family(_qwen_image, sites=7, rotations=2),
    "qwen-image-edit": Family(
        partial(_qwen_image, [(1, 2, 3), (1, 2, 2)], zero_cond_t=True), sites=7, rotations=2, since="0.37"
    ),
    "z-image": Family(_z_image, sites=16, rotations=6, since="0.36"),
    "z-image-omni": Family(_z_image_omni, sites=15, rotations=6, since="0.37"),
    "hunyuan-video": Family(_hunyuan_video, sites=11, rotations=4),
    "hunyuan-video-i2v": Family(partial(_hunyuan_video, image_condition_type="token_replace"), sites=16, rotations=4),
    "hunyuan-video-1.5": Family(_hunyuan_video_15, sites=9, rotations=2, since="0.36"),
    "wan-animate": Family(_wan_animate, sites=6, rotations=2, since="0.36"),
    "chronoedit": Family(
        partial(_like_wan, "ChronoEditTransformer3DModel", num_layers=1), sites=6, rotations=2, since="0.36"
    ),
    "longcat-image": Family(partial(_like_flux, "LongCatImageTransformer2DModel"), sites=9, rotations=4, since="0.37"),
    "ovis-image": Family(
        partial(_like_flux, "OvisImageTransformer2DModel", out_channels=4), sites=9, rotations=4, since="0.36"
    ),
    "bria": Family(partial(_like_flux, "BriaTransformer2DModel"), sites=9, rotations=4, since="0.36"),
    "bria-fibo": Family(_bria_fibo, sites=9, rotations=4, since="0.36"),
}
FAMILIES = {name: one for name, one in ALL_FAMILIES.items() if Version(one.since) <= Version(diffusers.__version__)}


def make(family, **options):
    """Returns the model, in eval mode since DiT drops labels at random, and its inputs."""
    model, inputs = FAMILIES[family].build(**options)
    with torch.no_grad():
        for name, param in model.named_parameters():
            if name.endswith("pad_token"):  # Z-Image leaves these uninitialised.
                param.zero_()
            param.add_(0.05 * torch.randn_like(param))
    if "t" not in inputs:
        inputs = {"timestep": torch.tensor([3, 8])} | inputs
    inputs = {name: torch.randn(value) if isinstance(value, tuple) else value for name, value in inputs.items()}
    return model.eval().to(DEVICE), tree_map_only(torch.Tensor, lambda value: value.to(DEVICE), inputs)


def patched_copy(model):
    fused_ops.patch(twin := copy.deepcopy(model))
    return twin


def kernels_of(model, inputs):
    """Runs as `outcome` does, so that the two share their graphs."""
    with fused_ops.record_launches() as launches:
        model(**with_leaves(model, inputs)[0])
    return [launch.kernel for launch in launches]


def count_sites(kernels):
    others = ("norm_rope", "gated_activation", "gelu_tanh")
    return sum(name.endswith("forward") and not name.startswith(others) for name in kernels)


def sites_fused(model, inputs):
    return count_sites(kernels_of(model, inputs))


def with_leaves(model, inputs):
    """Returns the inputs in the model's dtype, and the latents among them, which require a gradient."""
    dtype = next(p for p in model.parameters()).dtype
    inputs = tree_map_only(torch.Tensor, lambda v: v.detach().to(dtype) if v.is_floating_point() else v, inputs)
    latents = tree_leaves(inputs["x" if "x" in inputs else "hidden_states"])
    return inputs, {f"input {index}": latent.requires_grad_() for index, latent in enumerate(latents)}


def outcome(model, inputs, run=None):
    """Returns the output and every gradient."""
    inputs, leaves = with_leaves(model, inputs)
    outputs = tree_leaves((model if run is None else run)(**inputs, return_dict=False)[0])
    out = torch.cat([output.flatten() for output in outputs])
    leaves |= {name: param for name, param in model.named_parameters() if param.requires_grad}
    seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    grads = torch.autograd.grad(out, list(leaves.values()), seed, allow_unused=True)
    return {"out": out.detach()} | {name: grad for name, grad in zip(leaves, grads, strict=True) if grad is not None}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    # A key's bias has a true gradient of zero, so errors are measured against the typical gradient too.
    typical = torch.stack([value.norm() for value in theirs.values()]).median()
    for name, value in theirs.items():
        assert (ours[name] - value).norm() <= 1e-5 * max(value.norm(), typical), name
