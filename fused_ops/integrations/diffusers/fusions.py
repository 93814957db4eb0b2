"""The fusable expressions of a transformer block, as replacement forwards use them.

Each gives what the eager expression gives, in its promoted dtype. Whatever the kernels cannot take (float64, a tensor
subclass, a hooked or unknown norm module) runs as that expression. This is decided on every call, so a hook that is
added after patching still fires.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fused_ops.checks import FLOATS
from fused_ops.integrations.diffusers import norms
from fused_ops.ops.rows import functions


class Modulation(NamedTuple):
    """What one sub-layer is given. Each broadcasts against the stream."""

    shift: Tensor
    scale: Tensor
    gate: Tensor


def _fit(x: Tensor, *operands: Tensor | None) -> bool:
    """Whether the kernels take these, and would broadcast them as PyTorch does."""
    for tensor in (x, *operands):
        if tensor is None:
            continue
        if tensor.dtype not in FLOATS or hasattr(tensor, "device_mesh") or tensor.device != x.device:
            return False
        if tensor.dim() not in (1, x.dim()) or x.dim() < 2 or tensor.shape[-1] != x.shape[-1]:
            return False
        if tensor.dim() > 1 and not all(a == 1 or a == b for a, b in zip(tensor.shape, x.shape, strict=True)):
            return False
    return True


def _promoted(x: Tensor, *operands: Tensor | None) -> Tensor:
    return x.float() if any(tensor is not None and tensor.dtype != x.dtype for tensor in operands) else x


def _is_fusable(norm: Any, x: Tensor, *operands: Tensor | None) -> bool:
    if norms.obstacle(norm) is not None or not _fit(x, norm.weight, norm.bias, *operands):
        return False
    if norms.is_rms(norm):
        # diffusers casts down to a 16-bit weight's dtype, where the kernels would promote.
        return norm.weight is None or norm.weight.dtype in (torch.float32, x.dtype)
    return norm.normalized_shape[0] == x.shape[-1]


def _promoting_weight(norm: Any) -> Tensor | None:
    """An RMS norm's result takes on its weight's dtype, and a layer norm's does not."""
    return norm.weight if norms.is_rms(norm) else None


def _launch_norm(norm: Any, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    if norms.is_rms(norm):
        return functions.ada_rms_norm(x, scale, shift, norm.weight, norm.eps)
    return functions.ada_layer_norm(x, scale, shift, norm.weight, norm.bias, norm.eps)


def ada_norm(
    norm: Any, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, keep_dtype: bool = False
) -> Tensor:
    """norm(x) * (1 + scale) + shift. With `keep_dtype`, that is done in float32 and cast back to x's dtype."""
    if not _is_fusable(norm, x, scale, shift):
        result = norm(x.float() if keep_dtype else x)
        if scale is not None:
            result = result * (1 + scale)
        if shift is not None:
            result = result + shift
        return result.type_as(x) if keep_dtype else result
    # Under autocast the next layer would cast a promoted result straight down again.
    if not keep_dtype and not (x.dtype != torch.float32 and torch.is_autocast_enabled(x.device.type)):
        x = _promoted(x, scale, shift, _promoting_weight(norm))
    return _launch_norm(norm, x, scale, shift)


def branch_norm(norm: Any, x: Tensor) -> Tensor:
    """norm(x), for a result that is added to the stream. No layer casts that, so it is promoted under autocast too."""
    if not _is_fusable(norm, x):
        return norm(x)
    return _launch_norm(norm, _promoted(x, _promoting_weight(norm)), None, None)


def gated_add(residual: Tensor, x: Tensor, gate: Tensor | None, keep_dtype: bool = False) -> Tensor:
    """residual + gate * x."""
    if gate is None:
        return residual + x
    if x.shape == residual.shape and _fit(residual, x, gate):
        return functions.gated_residual(residual if keep_dtype else _promoted(residual, x, gate), x, gate)
    return (residual.float() + gate * x.float()).type_as(residual) if keep_dtype else residual + gate * x


def gated_add_norm(
    norm: Any,
    residual: Tensor,
    x: Tensor,
    gate: Tensor | None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    keep_dtype: bool = False,
) -> tuple[Tensor, Tensor]:
    """`gated_add`, then `ada_norm` of the sum. Returns (normalised, sum)."""
    if x.shape == residual.shape and _fit(residual, x, gate):
        stream = residual if keep_dtype and gate is not None else _promoted(residual, x, gate)
        # The kernel's two outputs share a dtype.
        if _is_fusable(norm, stream, scale, shift) and (
            keep_dtype or _promoted(stream, scale, shift, _promoting_weight(norm)).dtype == stream.dtype
        ):
            if norms.is_rms(norm):
                return functions.gated_residual_ada_rms_norm(stream, x, gate, scale, shift, norm.weight, norm.eps)
            return functions.gated_residual_ada_layer_norm(
                stream, x, gate, scale, shift, norm.weight, norm.bias, norm.eps
            )
    total = gated_add(residual, x, gate, keep_dtype)
    return ada_norm(norm, total, scale, shift, keep_dtype), total


def finish_stream(
    norm: Any, layer: Callable[[Tensor], Tensor], x: Tensor, update: Tensor, gate: Tensor, modulation: Modulation
) -> Tensor:
    """A joint block's stream, from its attention output on. `modulation` is that of the feed-forward `layer`."""
    normed, x = gated_add_norm(norm, x, update, gate, modulation.scale, modulation.shift)
    return gated_add(x, layer(normed), modulation.gate)


def finish_zero_stream(
    norm: Any, layer: Callable[[Tensor], Tensor], x: Tensor, update: Tensor, chunks: list[Tensor]
) -> Tensor:
    """`finish_stream`, where `chunks` are what AdaLayerNormZero returns after x."""
    gate, shift, scale, ff_gate = (chunk[:, None] for chunk in chunks)
    return finish_stream(norm, layer, x, update, gate, Modulation(shift=shift, scale=scale, gate=ff_gate))


def kept_finite(x: Tensor) -> Tensor:
    return x.clip(-65504, 65504) if x.dtype == torch.float16 else x


def feed_forward(block: Any, layer: Module, x: Tensor) -> Tensor:
    """Honours `set_chunk_feed_forward`."""
    if block._chunk_size is None:
        return layer(x)
    from diffusers.models.attention import _chunked_feed_forward

    return _chunked_feed_forward(layer, x, block._chunk_dim, block._chunk_size)
