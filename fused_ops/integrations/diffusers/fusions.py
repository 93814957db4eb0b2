"""The fusable expressions of a transformer block, as replacement forwards use them.

Each gives what the eager expression gives, in its promoted dtype. Whatever the kernels cannot take (float64, a DTensor,
a transform such as `jvp`, a hooked or unknown norm module) runs as that expression. This is decided on every call, so
a hook that is added after patching still fires.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from fused_ops import torch_internals
from fused_ops.backends import CPU
from fused_ops.checks import FLOATS
from fused_ops.integrations.diffusers import activations, norms
from fused_ops.ops import gated_activation, gelu_tanh
from fused_ops.ops.modulation import operators
from fused_ops.ops.modulation.records import Operands
from fused_ops.rows.dispatch import call
from fused_ops.rows.operator import RowOperator
from fused_ops.rows.records import Record
from fused_ops.runtime.scope import context_for


class Modulation(NamedTuple):
    """Holds what one sub-layer is given. Each broadcasts against the stream."""

    shift: Tensor
    scale: Tensor
    gate: Tensor


def _surely(condition: bool) -> bool:
    """Under torch.compile, this is False for a condition on a size that depends on data, where `bool` would raise."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental import symbolic_shapes

    return getattr(symbolic_shapes, "guard_or_false", symbolic_shapes.statically_known_true)(condition)


def _broadcasts(size: int, full: int) -> bool:
    return _surely(size == 1) or (_surely(size != 1) and _surely(size == full))


def fit(x: Tensor, *operands: Tensor | None) -> bool:
    """Returns whether the kernels take these, and would broadcast them as PyTorch does."""
    if x.dim() < 2 or x.is_meta or torch_internals.forward_mode_is_active() or torch_internals.transforms_are_active():
        return False
    for tensor in (x, *operands):
        if tensor is None:
            continue
        if (
            tensor.dtype not in FLOATS
            or tensor.is_nested
            or hasattr(tensor, "device_mesh")
            or tensor.device != x.device
        ):
            return False
        if tensor.dim() not in (1, x.dim()) or tensor.shape[-1] != x.shape[-1]:
            return False
        if tensor.dim() > 1 and not all(map(_broadcasts, tensor.shape, x.shape)):
            return False
    return True


def _branch_fits(residual: Tensor, x: Tensor, gate: Tensor | None) -> bool:
    return fit(residual, x, gate) and x.shape == residual.shape


def launch(operator: RowOperator, operands: Record, *settings: object) -> Sequence[Tensor]:
    return call(operator, operands, settings, has_second_derivative=True)


def _promoted(x: Tensor, *operands: Tensor | None) -> Tensor:
    return x.float() if any(tensor is not None and tensor.dtype != x.dtype for tensor in operands) else x


def promoted_unless_autocast(x: Tensor, *operands: Tensor | None) -> Tensor:
    """Under autocast, the next layer would cast a promoted result straight down again."""
    return x if torch.is_autocast_enabled(x.device.type) else _promoted(x, *operands)


def takes_norm(norm: Any, x: Tensor, *operands: Tensor | None) -> bool:
    """Returns whether the kernels take these tensors, for a norm of a kind that they compute."""
    if not fit(x, norm.weight, norms.bias_of(norm), *operands):
        return False
    if hasattr(norm, "normalized_shape"):
        return norm.normalized_shape[0] == x.shape[-1]
    # diffusers' RMS norm casts down to a 16-bit weight's dtype, where the kernels would promote.
    return norm.weight is None or norm.weight.dtype in (torch.float32, x.dtype)


def is_fusable(norm: Any, x: Tensor, *operands: Tensor | None) -> bool:
    return norms.obstacle(norm) is None and takes_norm(norm, x, *operands)


def launch_norm(norm: Any, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    operator = operators.ADA_RMS_NORM if norms.is_rms(norm) else operators.ADA_LAYER_NORM
    out, *_ = launch(
        operator, Operands(x=x, scale=scale, shift=shift, weight=norm.weight, bias=norms.bias_of(norm)), float(norm.eps)
    )
    return out


def ada_norm(
    norm: Any, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, keep_dtype: bool = False
) -> Tensor:
    """Computes norm(x) * (1 + scale) + shift. With `keep_dtype`, that is done in float32 and cast back to x's dtype."""
    if not is_fusable(norm, x, scale, shift):
        result = norm(x.float() if keep_dtype else x)
        if scale is not None:
            result = result * (1 + scale)
        if shift is not None:
            result = result + shift
        return result.type_as(x) if keep_dtype else result
    if not keep_dtype:
        x = promoted_unless_autocast(x, scale, shift, norms.promoting_weight(norm))
    return launch_norm(norm, x, scale, shift)


def branch_norm(norm: Any, x: Tensor) -> Tensor:
    """Normalises a result that is added to the stream. No layer casts that, so it is promoted under autocast too."""
    if not is_fusable(norm, x):
        return norm(x)
    return launch_norm(norm, _promoted(x, norms.promoting_weight(norm)), None, None)


def gated_add(residual: Tensor, x: Tensor, gate: Tensor | None, keep_dtype: bool = False) -> Tensor:
    """Computes residual + gate * x."""
    if gate is None:
        return residual + x
    if _branch_fits(residual, x, gate):
        stream = residual if keep_dtype else _promoted(residual, x, gate)
        (total,) = launch(operators.GATED_RESIDUAL, Operands(x=stream, branch=x, gate=gate))
        return total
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
    """Computes `gated_add`, then `ada_norm` of the sum, and returns (normalised, sum)."""
    if _branch_fits(residual, x, gate):
        stream = residual if keep_dtype and gate is not None else _promoted(residual, x, gate)
        # The kernel's two outputs share a dtype.
        if is_fusable(norm, stream, scale, shift) and (
            keep_dtype or _promoted(stream, scale, shift, norms.promoting_weight(norm)).dtype == stream.dtype
        ):
            operator = operators.GATED_RMS_NORM if norms.is_rms(norm) else operators.GATED_LAYER_NORM
            operands = Operands(
                x=stream, branch=x, gate=gate, scale=scale, shift=shift, weight=norm.weight, bias=norms.bias_of(norm)
            )
            normed, total, *_ = launch(operator, operands, float(norm.eps))
            return normed, total
    total = gated_add(residual, x, gate, keep_dtype)
    return ada_norm(norm, total, scale, shift, keep_dtype), total


def finish_stream(
    norm: Any, layer: Callable[[Tensor], Tensor], x: Tensor, update: Tensor, gate: Tensor, modulation: Modulation
) -> Tensor:
    """Computes a joint block's stream, from its attention output on.

    `modulation` is that of the feed-forward `layer`.
    """
    normed, x = gated_add_norm(norm, x, update, gate, modulation.scale, modulation.shift)
    return gated_add(x, layer(normed), modulation.gate)


def finish_zero_stream(
    norm: Any, layer: Callable[[Tensor], Tensor], x: Tensor, update: Tensor, chunks: list[Tensor]
) -> Tensor:
    """Calls `finish_stream` with `chunks`, which are what AdaLayerNormZero returns after x."""
    gate, shift, scale, ff_gate = (chunk[:, None] for chunk in chunks)
    return finish_stream(norm, layer, x, update, gate, Modulation(shift=shift, scale=scale, gate=ff_gate))


def gated(x: Tensor, up: Tensor | None, activation: str, gate_first: bool = True) -> Tensor:
    """Computes activation(x) * up, where x holds both halves if `up` is None. The activation is "silu" or "gelu"."""
    if fit(x, up) and (x.shape[-1] % 2 == 0 if up is None else up.shape == x.shape):
        operands = gated_activation.Operands(_promoted(x, up), up)
        (out,) = launch(gated_activation.GATED_ACTIVATION, operands, activation, gate_first)
        return out
    if up is None:
        first, second = x.chunk(2, -1)
        x, up = (first, second) if gate_first else (second, first)
    return (F.silu(x) if activation == "silu" else F.gelu(x)) * up


def _gets_the_cpu_backend(x: Tensor) -> bool:
    """torch.compile cannot trace the choice of a backend, so there it is enough that x is on a CPU."""
    return x.device.type == "cpu" and (torch.compiler.is_compiling() or context_for(x.device).backend is CPU)


def ungated_gelu(x: Tensor, approximate: str) -> Tensor:
    """The kernel moves the same bytes as torch's, so it gains only where arithmetic is the limit: a CPU's tanh."""
    if approximate == "tanh" and fit(x) and _gets_the_cpu_backend(x):
        (out,) = launch(gelu_tanh.GELU_TANH, gelu_tanh.Operands(x))
        return out
    return F.gelu(x, approximate=approximate)


def attended_and_activated(attend: Callable[[], Tensor], activation: Any, x: Tensor) -> Tensor:
    """Computes cat([attend(), activation(x)], -1). The kernel writes a tanh GELU into its place, which saves a copy.

    Any other activation is called before `attend`, as diffusers calls it.
    """
    if not (activations.is_plain_gelu(activation) and activation.approximate == "tanh" and fit(x)):
        activated = activation(x)
        return torch.cat([attend(), activated], -1)
    attended = attend()
    if not fit(attended) or attended.dtype != x.dtype:
        return torch.cat([attended, activation(x)], -1)
    (out,) = launch(gelu_tanh.GELU_TANH, gelu_tanh.Operands(x, prefix=attended))
    return out


def kept_finite(x: Tensor) -> Tensor:
    return x.clip(-65504, 65504) if x.dtype == torch.float16 else x


def feed_forward(block: Any, layer: Module, x: Tensor) -> Tensor:
    """Honours `set_chunk_feed_forward`."""
    if block._chunk_size is None:
        return layer(x)
    from diffusers.models.attention import _chunked_feed_forward

    return _chunked_feed_forward(layer, x, block._chunk_dim, block._chunk_size)
