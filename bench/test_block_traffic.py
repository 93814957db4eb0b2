"""The bytes that one transformer block moves outside its matrix products and attention. This is a count, not a speed.

It covers forward and backward in bfloat16, and its unit is the stream: one [tokens, width] tensor.
"""

import contextlib
import functools
from typing import NamedTuple

import diffusers.models.transformers
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fused_ops

MODELS = diffusers.models.transformers
HEAD = 128
MOST_STREAMS, MOST_UNDER_AUTOCAST = 90, 100
HEAVY = ("mm", "addmm", "bmm", "_scaled_dot_product")
pytestmark = pytest.mark.usefixtures("quick_products")


class Sizes(NamedTuple):
    heads: int
    image: int  # tokens
    text: int

    @property
    def width(self):
        return self.heads * HEAD

    @property
    def tokens(self):
        return self.image + self.text


SIZES = Sizes(heads=8, image=56, text=8)


def activation(*shape):
    return torch.randn(1, *shape, dtype=torch.bfloat16, requires_grad=True)


def table(tokens):
    return torch.randn(2, tokens, HEAD).unbind()


def complex_table(*shape):
    return torch.randn(*shape, HEAD // 2, dtype=torch.complex64)


def joint(sizes):
    streams = {
        "hidden_states": activation(sizes.image, sizes.width),
        "encoder_hidden_states": activation(sizes.text, sizes.width),
    }
    return streams | {"temb": activation(sizes.width)}


BLOCKS = {
    "flux1 double": lambda sizes: (
        MODELS.transformer_flux.FluxTransformerBlock(sizes.width, sizes.heads, HEAD),
        joint(sizes) | {"image_rotary_emb": table(sizes.tokens)},
    ),
    "flux1 single": lambda sizes: (
        MODELS.transformer_flux.FluxSingleTransformerBlock(sizes.width, sizes.heads, HEAD),
        joint(sizes) | {"image_rotary_emb": table(sizes.tokens)},
    ),
    "flux2 single": lambda sizes: (
        MODELS.transformer_flux2.Flux2SingleTransformerBlock(sizes.width, sizes.heads, HEAD),
        {"hidden_states": activation(sizes.tokens, sizes.width), "encoder_hidden_states": None}
        | {"temb_mod": activation(3 * sizes.width), "image_rotary_emb": table(sizes.tokens)},
    ),
    "qwen-image": lambda sizes: (
        MODELS.transformer_qwenimage.QwenImageTransformerBlock(sizes.width, sizes.heads, HEAD),
        joint(sizes)
        | {
            "encoder_hidden_states_mask": None,
            "image_rotary_emb": (complex_table(sizes.image), complex_table(sizes.text)),
        },
    ),
    "z-image": lambda sizes: (
        MODELS.transformer_z_image.ZImageTransformerBlock(0, sizes.width, sizes.heads, sizes.heads, 1e-5, True),
        {"x": activation(sizes.tokens, sizes.width), "attn_mask": None}
        | {"freqs_cis": complex_table(1, sizes.tokens), "adaln_input": activation(256)},
    ),
    "wan": lambda sizes: (
        MODELS.transformer_wan.WanTransformerBlock(
            sizes.width, sizes.width * 43 // 16, sizes.heads, cross_attn_norm=True
        ),
        {"hidden_states": activation(sizes.tokens, sizes.width), "encoder_hidden_states": activation(2, sizes.width)}
        | {"temb": activation(6, sizes.width), "rotary_emb": [one[None, :, None] for one in table(sizes.tokens)]},
    ),
    "hunyuan-video": lambda sizes: (
        MODELS.transformer_hunyuan_video.HunyuanVideoTransformerBlock(sizes.heads, HEAD, 4.0),
        joint(sizes) | {"freqs_cis": table(sizes.image)},
    ),
    "sd3.5": lambda sizes: (
        diffusers.models.attention.JointTransformerBlock(sizes.width, sizes.heads, HEAD, qk_norm="rms_norm"),
        joint(sizes),
    ),
}


if not hasattr(MODELS, "transformer_flux2"):  # diffusers 0.35 has neither
    del BLOCKS["flux2 single"], BLOCKS["z-image"]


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
            self.streams += sum(map(stored_bytes, tensors)) / (2 * SIZES.tokens * SIZES.width)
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


@pytest.mark.parametrize("name", BLOCKS)
def test_a_patched_block(name, report):
    block, inputs = BLOCKS[name](SIZES)
    eager = streams_moved(block.bfloat16(), inputs)
    fused_ops.patch(block)
    patched = streams_moved(block, inputs)
    report(f"streams of a {name} block, where eager moves {eager:.0f}", patched, f"at most {MOST_STREAMS}")
    with autocast_as_on_cuda():
        widened = streams_moved(block, inputs)
    report(f"streams of a {name} block under CUDA's autocast", widened, f"at most {MOST_UNDER_AUTOCAST}")
    assert patched <= MOST_STREAMS < eager
    assert widened <= MOST_UNDER_AUTOCAST
