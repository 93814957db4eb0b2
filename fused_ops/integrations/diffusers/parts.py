"""The activations and the Q/K norms inside a fused block.

A norm's own forward is fused for the processors that are not, and for norms that have hooks.
"""

from typing import Any

import torch
from torch import Tensor

from fused_ops.integrations.diffusers import activations, fusions, norms
from fused_ops.integrations.diffusers.prologue import normalised_heads
from fused_ops.integrations.diffusers.rule import GATED_ACTIVATION, QK_NORMS, Rule
from fused_ops.integrations.diffusers.sources import TORCHS_OWN


def flux2_swiglu(self: Any, x: Tensor) -> Any:
    if not activations.is_plain_silu(self.gate_fn):
        return NotImplemented
    return fusions.gated(x, None, "silu", gate_first=True)


def z_image_mlp(self: Any, x: Tensor) -> Tensor:
    return self.w2(fusions.gated(self.w1(x), self.w3(x), "silu"))


def swiglu(self: Any, hidden_states: Tensor) -> Any:
    if not activations.is_plain_silu(self.activation):
        return NotImplemented
    return fusions.gated(self.proj(hidden_states), None, "silu", gate_first=False)


def geglu(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or hidden_states.device.type == "npu":  # where diffusers calls an operator with another GELU
        return NotImplemented
    return fusions.gated(self.proj(hidden_states), None, "gelu", gate_first=False)


def gelu(self: Any, hidden_states: Tensor) -> Tensor:
    return fusions.ungated_gelu(self.proj(hidden_states), self.approximate)


def rms_norm(self: Any, *args: Tensor, **kwargs: Tensor) -> Any:
    """torch and diffusers have different names for its one argument."""
    (x,) = (*args, *kwargs.values())
    if norms.obstacle_in_settings(self) is not None or not fusions.takes_norm(self, x):
        return NotImplemented
    x = fusions.promoted_unless_autocast(x, norms.promoting_weight(self))
    if x.dim() != 4:
        return fusions.launch_norm(self, x, None, None) if x.is_contiguous() else NotImplemented
    # The result keeps the order in memory that the norm's own would have. That of torch's depends on its release.
    if x.stride(1) < x.stride(2):
        if isinstance(self, torch.nn.RMSNorm):
            return NotImplemented
        heads = normalised_heads(self, x.transpose(1, 2))
        return heads if heads is NotImplemented else heads.transpose(1, 2)
    return normalised_heads(self, x)


def _gated_rule(path: str, digests: tuple[str, ...], forward: Any, **inlined: tuple[str, ...]) -> Rule:
    return Rule(
        classes=(path,), digests=digests, forward=forward, fuses=(GATED_ACTIVATION,), is_part=True, inlined=inlined
    )


RULES = [
    _gated_rule("transformers.transformer_flux2.Flux2SwiGLU", ("1a9447929254", "f60c126019c7"), flux2_swiglu),
    _gated_rule(
        "transformers.transformer_z_image.FeedForward",
        ("3fb29d0b9132",),
        z_image_mlp,
        _forward_silu_gating=("b24888b431f0",),
    ),
    _gated_rule("activations.SwiGLU", ("f2ba1f8ed3f5",), swiglu),
    _gated_rule("activations.GEGLU", ("00ba9029afcc",), geglu, gelu=("fcfb3ec26a29", "31ab3c1534d2")),
    Rule(
        classes=("activations.GELU",),
        digests=("f9528b54173c",),
        forward=gelu,
        fuses=(),  # `patch` reports it if it has the tanh form
        is_part=True,
        inlined={"gelu": ("b9fc8dc3db07", "c33b1ddb45db")},
    ),
    Rule(
        classes=("normalization.RMSNorm", norms.TORCH_RMS_NORM),
        digests=(*norms.DIGESTS["normalization.RMSNorm"], TORCHS_OWN),
        forward=rms_norm,
        fuses=(QK_NORMS,),
        is_part=True,
    ),
]
