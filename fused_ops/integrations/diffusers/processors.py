"""The attention processors of every family, on the shared `prologue`.

Their switch is in the processor's class, so a processor of any other class, set at any time, runs its own code.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops.integrations.diffusers.prologue import (
    Heads,
    Stream,
    Table,
    attend,
    home_of,
    joint_attention,
    parted,
    prepared,
    projected_out,
    require_rows,
)
from fused_ops.integrations.diffusers.rule import PROLOGUE, Rule

_WAN_TEXT_TOKENS = 512  # any before them are an image's


def flux(
    self: Any,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
) -> Any:
    text = encoder_hidden_states
    if (text is None) != (attn.added_kv_proj_dim is None):
        return NotImplemented
    q, k, v, text_q, text_k, text_v = home_of(self, "_get_qkv_projections")(attn, hidden_states, text)
    streams = [Stream(q, k, v, attn.norm_q, attn.norm_k)]
    if text is not None:
        streams = [Stream(text_q, text_k, text_v, attn.norm_added_q, attn.norm_added_k), *streams]
    table = Table.of_rows(image_rotary_emb, q.device)
    require_rows(table, sum([stream.q.shape[1] for stream in streams]))
    out = joint_attention(self, attn, streams, table, attention_mask)
    if text is None:
        return out
    text, image = parted(out, text.shape[1])
    return projected_out(attn, image), attn.to_add_out(text)


def flux2(
    self: Any, attn: Any, hidden_states: Tensor, encoder_hidden_states: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Without text, FLUX.2's attention would have an output projection that FLUX.1's lacks."""
    if encoder_hidden_states is None:
        return NotImplemented
    return flux(self, attn, hidden_states, encoder_hidden_states, *args, **kwargs)


def flux2_parallel(
    self: Any, attn: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, image_rotary_emb: Any = None
) -> Tensor:
    packed = attn.to_qkv_mlp_proj(hidden_states)
    width = packed.shape[-1] * attn.inner_dim // (3 * attn.inner_dim + attn.mlp_hidden_dim * attn.mlp_mult_factor)
    q, k, v, wide = packed.split([width, width, width, packed.shape[-1] - 3 * width], -1)
    table = Table.of_rows(image_rotary_emb, q.device)
    require_rows(table, q.shape[1])
    out = joint_attention(self, attn, [Stream(q, k, v, attn.norm_q, attn.norm_k)], table, attention_mask)
    return attn.to_out(torch.cat([out, attn.mlp_act_fn(wide)], -1))


def sd3(
    self: Any, attn: Any, hidden_states: Tensor, encoder_hidden_states: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """SD3's processor ignores any mask."""
    streams = [Stream.main(attn, hidden_states)]
    if encoder_hidden_states is None:
        return projected_out(attn, joint_attention(self, attn, streams, None, None))
    streams.append(Stream.added(attn, encoder_hidden_states))
    image, text = parted(joint_attention(self, attn, streams, None, None), hidden_states.shape[1])
    text = text if attn.context_pre_only else attn.to_add_out(text)
    return projected_out(attn, image), text


def qwen_image(
    self: Any,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    encoder_hidden_states_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
) -> Any:
    """Up to diffusers 0.38, the processor is given the joint mask."""
    if encoder_hidden_states is None or not (image_rotary_emb is None or image_rotary_emb[0].is_complex()):
        return NotImplemented
    image_stream, text_stream = Stream.main(attn, hidden_states), Stream.added(attn, encoder_hidden_states)
    table = None
    if image_rotary_emb is not None:
        image_turns, text_turns = image_rotary_emb
        table = Table.of_complex(torch.cat([text_turns, image_turns])[None])
        require_rows(Table.of_complex(text_turns[None]), text_stream.q.shape[1])
        require_rows(table, text_stream.q.shape[1] + image_stream.q.shape[1])
    out = joint_attention(self, attn, [text_stream, image_stream], table, attention_mask)
    text, image = parted(out, encoder_hidden_states.shape[1])
    return projected_out(attn, image), attn.to_add_out(text)


def qwen_image_making_its_mask(
    self: Any,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    encoder_hidden_states_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
) -> Any:
    if attention_mask is not None:
        return NotImplemented
    if encoder_hidden_states_mask is not None:
        of_image = torch.ones(hidden_states.shape[:2], dtype=torch.bool, device=hidden_states.device)
        attention_mask = torch.cat([encoder_hidden_states_mask, of_image], 1)[:, None, None]
    return qwen_image(self, attn, hidden_states, encoder_hidden_states, None, attention_mask, image_rotary_emb)


def z_image(
    self: Any,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    freqs_cis: Tensor | None = None,
) -> Tensor:
    table = None if freqs_cis is None else Table.of_complex(freqs_cis)
    require_rows(table, hidden_states.shape[1])
    if attention_mask is not None and attention_mask.dim() == 2:
        attention_mask = attention_mask[:, None, None]
    return projected_out(attn, joint_attention(self, attn, [Stream.main(attn, hidden_states)], table, attention_mask))


def hunyuan_video(
    self: Any,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
) -> Any:
    """Only the video's tokens turn. A single block's attention projects both streams as one."""
    video, text = hidden_states, encoder_hidden_states
    if text is None:
        return NotImplemented
    if attn.add_q_proj is None:
        streams = [Stream.main(attn, torch.cat([video, text], 1))]
    else:
        streams = [Stream.main(attn, video), Stream.added(attn, text)]
    table = Table.of_rows(image_rotary_emb, video.device)
    require_rows(table, video.shape[1])
    video, text = parted(joint_attention(self, attn, streams, table, attention_mask), video.shape[1])
    if getattr(attn, "to_out", None) is not None:
        video = projected_out(attn, video)
    return video, text if getattr(attn, "to_add_out", None) is None else attn.to_add_out(text)


def hunyuan_video_15(
    self: Any,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
) -> Any:
    """The mask is of the text alone, and hides both rows and columns."""
    if encoder_hidden_states is None or attention_mask is None:
        return NotImplemented
    tokens = hidden_states.shape[1] + encoder_hidden_states.shape[1]
    is_seen = F.pad(attention_mask, (tokens - attention_mask.shape[1], 0), value=True).bool()[:, None]
    mask = is_seen[:, :, None] & is_seen[..., None]
    return hunyuan_video(self, attn, hidden_states, encoder_hidden_states, mask, image_rotary_emb)


def _across_heads(attn: Any, x: Tensor, norm: Any, table: Table | None) -> Tensor:
    require_rows(table, x.shape[1])
    return prepared([Heads(x.unflatten(2, (attn.heads, -1)), norm)], table, across=True)


def wan(
    self: Any,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Any = None,
    *,
    is_cross_parallel: bool = False,
) -> Tensor:
    context, picture = encoder_hidden_states, None
    if attn.add_k_proj is not None:
        boundary = context.shape[1] - _WAN_TEXT_TOKENS
        picture, context = context[:, :boundary], context[:, boundary:]
    q, k, v = home_of(self, "_get_qkv_projections")(attn, hidden_states, context)
    table = None if rotary_emb is None else Table(rotary_emb[0][..., 0::2], rotary_emb[1][..., 1::2])
    q, k = _across_heads(attn, q, attn.norm_q, table), _across_heads(attn, k, attn.norm_k, table)
    from_picture = None
    if picture is not None:
        picture_k, picture_v = home_of(self, "_get_added_kv_projections")(attn, picture)
        picture_k = _across_heads(attn, picture_k, attn.norm_added_k, None)
        from_picture = attend(self, q, picture_k, picture_v.reshape(picture_k.shape), None, is_cross_parallel)
    out = attend(self, q, k, v.unflatten(2, (attn.heads, -1)), attention_mask, is_cross_parallel or context is None)
    return projected_out(attn, out if from_picture is None else out + from_picture)


def ltx(
    self: Any,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
) -> Any:
    """LTX's table has an entry for every element of every head."""
    context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
    if attn.head_dim % 2:  # partners would lie in different heads
        return NotImplemented
    if attention_mask is not None:
        attention_mask = attn.prepare_attention_mask(attention_mask, context.shape[1], context.shape[0])
        attention_mask = attention_mask.view(context.shape[0], attn.heads, -1, attention_mask.shape[-1])
    q, k, v = attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context)
    table = None
    if image_rotary_emb is not None:
        table = Table(*[one.unflatten(2, (attn.heads, -1)) for one in image_rotary_emb])
    q, k = _across_heads(attn, q, attn.norm_q, table), _across_heads(attn, k, attn.norm_k, table)
    return projected_out(attn, attend(self, q, k, v.unflatten(2, (attn.heads, -1)), attention_mask))


def _rule(classes: str, digests: str, forward: Any, **inlined_functions: tuple[str, ...]) -> Rule:
    """`classes` and `digests` are separated by spaces, and a class's module is given without `transformer_`."""
    paths = [path if path.startswith("attention") else f"transformers.transformer_{path}" for path in classes.split()]
    return Rule(
        classes=tuple(paths),
        digests=tuple(digests.split()),
        forward=forward,
        fuses=(PROLOGUE,),
        is_processor=True,
        inlined_functions=inlined_functions,
    )


_ROTARY = ("c1001cc8d0ed",)
_QWEN, _QWEN_ROTARY = "qwenimage.QwenDoubleStreamAttnProcessor2_0", ("ce670005556e",)
_WAN = "wan.WanAttnProcessor wan_animate.WanAttnProcessor chronoedit.WanAttnProcessor"
RULES = [
    _rule(
        "flux.FluxAttnProcessor bria.BriaAttnProcessor bria_fibo.BriaFiboAttnProcessor "
        "longcat_image.LongCatImageAttnProcessor ovis_image.OvisImageAttnProcessor",
        "7eee9e341a23 8ece43349edd 87fd087884d4 de609a58f96a",
        flux,
        apply_rotary_emb=_ROTARY,
    ),
    _rule("flux2.Flux2AttnProcessor", "5bca07a765db f8a8aaa097d3", flux2, apply_rotary_emb=_ROTARY),
    _rule(
        "flux2.Flux2ParallelSelfAttnProcessor", "764bd37a651f a2504318ab5e", flux2_parallel, apply_rotary_emb=_ROTARY
    ),
    _rule("attention_processor.JointAttnProcessor2_0", "79cb2cc5f3e6", sd3),
    _rule(_QWEN, "1fa9b6cf7ded 67c0fe60db79 0f86de8504d8", qwen_image, apply_rotary_emb_qwen=_QWEN_ROTARY),
    _rule(
        _QWEN, "b12ffbaa44d3 d5144fcc5ac8 ff40118793cc", qwen_image_making_its_mask, apply_rotary_emb_qwen=_QWEN_ROTARY
    ),
    _rule("z_image.ZSingleStreamAttnProcessor", "e7de89ce741f", z_image),
    _rule("hunyuan_video.HunyuanVideoAttnProcessor2_0", "b4b02cd2fe65 503f3685cf05", hunyuan_video),
    _rule("hunyuan_video15.HunyuanVideo15AttnProcessor2_0", "ceaa998977ee", hunyuan_video_15),
    # Up to diffusers 0.36, cross attention is given the context-parallel config too.
    _rule(_WAN, "2ee51aa8aeca 41f42a3f1b74", partial(wan, is_cross_parallel=True)),
    _rule(_WAN, "9e9450443982", wan),
    _rule("ltx.LTXVideoAttnProcessor", "00041652e21b 03548876136b", ltx, apply_rotary_emb=("bbc4069c9c80",)),
]
