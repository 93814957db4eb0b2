"""The bytes that one transformer block moves outside its matrix products and attention. This is a count, not a speed.

It covers forward and backward in bfloat16, and its unit is the stream: one [tokens, width] tensor.
"""

import contextlib
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fused_ops

diffusers = pytest.importorskip("diffusers")
MODELS = pytest.importorskip("diffusers.models.transformers")
HEADS, HEAD, IMAGE, TEXT = 8, 128, 56, 8
WIDTH, TOKENS = HEADS * HEAD, IMAGE + TEXT
MOST_STREAMS, MOST_UNDER_AUTOCAST = 90, 100
HEAVY = ("mm", "addmm", "bmm", "_scaled_dot_product")


def activation(*shape):
    return torch.randn(1, *shape, dtype=torch.bfloat16, requires_grad=True)


def table(tokens):
    return torch.randn(2, tokens, HEAD).unbind()


def complex_table(*shape):
    return torch.randn(*shape, HEAD // 2, dtype=torch.complex64)


def joint():
    streams = {"hidden_states": activation(IMAGE, WIDTH), "encoder_hidden_states": activation(TEXT, WIDTH)}
    return streams | {"temb": activation(WIDTH)}


BLOCKS = {
    "flux1 double": lambda: (
        MODELS.transformer_flux.FluxTransformerBlock(WIDTH, HEADS, HEAD),
        joint() | {"image_rotary_emb": table(TOKENS)},
    ),
    "flux1 single": lambda: (
        MODELS.transformer_flux.FluxSingleTransformerBlock(WIDTH, HEADS, HEAD),
        joint() | {"image_rotary_emb": table(TOKENS)},
    ),
    "flux2 single": lambda: (
        MODELS.transformer_flux2.Flux2SingleTransformerBlock(WIDTH, HEADS, HEAD),
        {"hidden_states": activation(TOKENS, WIDTH), "encoder_hidden_states": None}
        | {"temb_mod": activation(3 * WIDTH), "image_rotary_emb": table(TOKENS)},
    ),
    "qwen-image": lambda: (
        MODELS.transformer_qwenimage.QwenImageTransformerBlock(WIDTH, HEADS, HEAD),
        joint() | {"encoder_hidden_states_mask": None, "image_rotary_emb": (complex_table(IMAGE), complex_table(TEXT))},
    ),
    "z-image": lambda: (
        MODELS.transformer_z_image.ZImageTransformerBlock(0, WIDTH, HEADS, HEADS, 1e-5, True),
        {"x": activation(TOKENS, WIDTH), "attn_mask": None}
        | {"freqs_cis": complex_table(1, TOKENS), "adaln_input": activation(256)},
    ),
    "wan": lambda: (
        MODELS.transformer_wan.WanTransformerBlock(WIDTH, 2752, HEADS, cross_attn_norm=True),
        {"hidden_states": activation(TOKENS, WIDTH), "encoder_hidden_states": activation(2, WIDTH)}
        | {"temb": activation(6, WIDTH), "rotary_emb": [one[None, :, None] for one in table(TOKENS)]},
    ),
    "hunyuan-video": lambda: (
        MODELS.transformer_hunyuan_video.HunyuanVideoTransformerBlock(HEADS, HEAD, 4.0),
        joint() | {"freqs_cis": table(IMAGE)},
    ),
    "sd3.5": lambda: (
        diffusers.models.attention.JointTransformerBlock(WIDTH, HEADS, HEAD, qk_norm="rms_norm"),
        joint(),
    ),
}


# diffusers 0.35 has neither.
LACKING = [] if hasattr(MODELS, "transformer_flux2") else ["flux2 single", "z-image"]


def stored_bytes(tensor):
    """A broadcast dimension counts once."""
    index = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    return tensor[index].nbytes


class Traffic(TorchDispatchMode):
    """Each operator reads its tensor arguments once, and writes its results once."""

    streams = 0.0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if not (op.is_view or name == "_unsafe_view" or "empty" in name or name.startswith(HEAVY)):
            read = (args, kwargs)
            if name == "copy_" or "zeros" in name:
                read = args[1:]
            tensors = [leaf for leaf in tree_leaves((read, result)) if torch.is_tensor(leaf)]
            self.streams += sum(map(stored_bytes, tensors)) / (2 * TOKENS * WIDTH)
        return result


def streams_moved(block, inputs):
    leaves = [leaf for leaf in tree_leaves((inputs, list(block.parameters()))) if getattr(leaf, "requires_grad", False)]
    seeds = [torch.randn_like(out) for out in tree_leaves(block(**inputs))]
    with Traffic() as traffic:
        torch.autograd.grad(tree_leaves(block(**inputs)), leaves, seeds, allow_unused=True)
    return traffic.streams


def in_float32(op, *args, **kwargs):
    with torch.autocast("cpu", enabled=False):
        return op(*[one.float() if torch.is_tensor(one) and one.is_floating_point() else one for one in args], **kwargs)


@contextlib.contextmanager
def autocast_as_on_cuda():
    """CUDA's autocast runs norms, and the calls that they are written with, in float32. The CPU's does not."""
    aten = torch.ops.aten
    with torch.library._scoped_library("aten", "IMPL") as library, torch.autocast("cpu", torch.bfloat16):
        for op in (aten.layer_norm.default, aten.rms_norm.default, aten.rsqrt.default, aten.pow.Tensor_Scalar):
            library.impl(op, functools.partial(in_float32, op), "AutocastCPU")
        yield


@pytest.mark.parametrize("name", [name for name in BLOCKS if name not in LACKING])
def test_a_patched_block(name, report):
    block, inputs = BLOCKS[name]()
    eager = streams_moved(block.bfloat16(), inputs)
    fused_ops.patch(block)
    patched = streams_moved(block, inputs)
    report(f"streams of a {name} block, where eager moves {eager:.0f}", patched, f"at most {MOST_STREAMS}")
    with autocast_as_on_cuda():
        widened = streams_moved(block, inputs)
    report(f"streams of a {name} block under CUDA's autocast", widened, f"at most {MOST_UNDER_AUTOCAST}")
    assert patched <= MOST_STREAMS < eager
    assert widened <= MOST_UNDER_AUTOCAST
