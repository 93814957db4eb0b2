"""The fusable expressions of a transformer block, as replacement forwards use them.

Each gives what the eager expression gives, in its promoted dtype. Whatever the kernels cannot take (float64, a tensor
subclass, a hooked or unknown norm module) runs as that expression. This is decided on every call, so a hook that is
added after patching still fires.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fused_ops.checks import FLOATS
from fused_ops.ops.rows import functions

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# Class -> "layer" or "rms". `patch` adds diffusers' own norms once it has recognised their source.
NORM_KINDS: dict[type, str] = {torch.nn.LayerNorm: "layer"}


def norm_obstacle(norm: Any) -> str | None:
    """Why a norm module must be called, rather than have its work done for it."""
    if type(norm) not in NORM_KINDS:
        return "it is not a norm that fused_ops recognises"
    if "forward" in norm.__dict__ or any(len(getattr(norm, table)) for table in _HOOK_TABLES):
        return "it has hooks"
    if NORM_KINDS[type(norm)] == "rms":
        return None if norm.bias is None else "it is an RMS norm with a bias"
    return None if len(norm.normalized_shape) == 1 else "it normalises more than one dimension"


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


def promoted(x: Tensor, *operands: Tensor | None) -> Tensor:
    return x.float() if any(tensor is not None and tensor.dtype != x.dtype for tensor in operands) else x


def is_fusable(norm: Any, x: Tensor, *operands: Tensor | None) -> bool:
    if norm_obstacle(norm) is not None:
        return False
    fits_width = NORM_KINDS[type(norm)] == "rms" or norm.normalized_shape[0] == x.shape[-1]
    return fits_width and _fit(x, norm.weight, norm.bias, *operands)


def ada_norm(norm: Any, x: Tensor, scale: Tensor, shift: Tensor, keep_dtype: bool = False) -> Tensor:
    """norm(x) * (1 + scale) + shift. With `keep_dtype`, that is done in float32 and cast back to x's dtype."""
    if not is_fusable(norm, x, scale, shift):
        result = norm(x.float() if keep_dtype else x) * (1 + scale) + shift
        return result.type_as(x) if keep_dtype else result
    # Under autocast the next layer would cast a promoted result straight down again.
    if not keep_dtype and not (x.dtype != torch.float32 and torch.is_autocast_enabled(x.device.type)):
        x = promoted(x, scale, shift, norm.weight if NORM_KINDS[type(norm)] == "rms" else None)
    if NORM_KINDS[type(norm)] == "rms":
        return functions.ada_rms_norm(x, scale, shift, norm.weight, norm.eps)
    return functions.ada_layer_norm(x, scale, shift, norm.weight, norm.bias, norm.eps)


def gated_add(residual: Tensor, x: Tensor, gate: Tensor | None, keep_dtype: bool = False) -> Tensor:
    """residual + gate * x."""
    if gate is None:
        return residual + x
    if x.shape == residual.shape and _fit(residual, x, gate):
        return functions.gated_residual(residual if keep_dtype else promoted(residual, x, gate), x, gate)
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
    if x.shape == residual.shape and is_fusable(norm, residual, x, gate, scale, shift):
        stream = residual if keep_dtype and gate is not None else promoted(residual, x, gate)
        is_rms = NORM_KINDS[type(norm)] == "rms"
        # The kernel's two outputs share a dtype.
        if keep_dtype or promoted(stream, scale, shift, norm.weight if is_rms else None).dtype == stream.dtype:
            if is_rms:
                return functions.gated_residual_ada_rms_norm(stream, x, gate, scale, shift, norm.weight, norm.eps)
            return functions.gated_residual_ada_layer_norm(
                stream, x, gate, scale, shift, norm.weight, norm.bias, norm.eps
            )
    total = gated_add(residual, x, gate, keep_dtype)
    if scale is None or shift is None:
        return norm(total.float()).type_as(total) if keep_dtype else norm(total), total
    return ada_norm(norm, total, scale, shift, keep_dtype), total


def finish_stream(
    norm: Any, layer: Callable[[Tensor], Tensor], x: Tensor, update: Tensor, chunks: list[Tensor]
) -> Tensor:
    """A joint block's stream, from its attention output on. `chunks` are what AdaLayerNormZero returns after x."""
    gate, shift, scale, ff_gate = (chunk[:, None] for chunk in chunks)
    normed, x = gated_add_norm(norm, x, update, gate, scale, shift)
    return gated_add(x, layer(normed), ff_gate)


def feed_forward(block: Any, layer: Module, x: Tensor) -> Tensor:
    """Honours `set_chunk_feed_forward`."""
    if block._chunk_size is None:
        return layer(x)
    from diffusers.models.attention import _chunked_feed_forward

    return _chunked_feed_forward(layer, x, block._chunk_dim, block._chunk_size)
