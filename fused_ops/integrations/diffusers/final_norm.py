"""Fuses `self.norm_out(x) * (1 + scale) + shift` where it sits inside a model's own forward.

That forward is long, so it is not rewritten. It runs on a stand-in for the model, whose `norm_out` waits until it has
seen the multiplication and the addition. This is safe because a rule applies only to the source it was checked against.
"""

from typing import Any

import torch
from torch import Tensor

from fused_ops.integrations.diffusers import fusions
from fused_ops.integrations.diffusers.rule import Rule


def gained_norm(norm: Any, x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """norm(x) * gain + shift."""
    if not fusions.is_fusable(norm, x, gain, shift):
        return norm(x) * gain + shift
    # In float32, taking the 1 off a 16-bit gain is exact.
    return fusions.ada_norm(norm, fusions.promoted(x, gain, shift), gain.to(torch.float32) - 1, shift, keep_dtype=True)


class _PendingNorm:
    def __init__(self, norm: Any, x: Tensor, gain: Tensor | None = None) -> None:
        self.norm, self.x, self.gain, self.device = norm, x, gain, x.device

    def __mul__(self, gain: Tensor) -> "_PendingNorm":
        return _PendingNorm(self.norm, self.x, gain)

    def __add__(self, shift: Tensor) -> Tensor:
        assert self.gain is not None
        return gained_norm(self.norm, self.x, self.gain, shift)


class _StandIn:
    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def norm_out(self, x: Tensor) -> _PendingNorm:
        return _PendingNorm(self._model.norm_out, x)


def model_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    return type(model).forward(_StandIn(model), *args, **kwargs)


def final_norm_rule(class_path: str, *digests: str) -> Rule:
    # torch.compile cannot trace the pending norm, and fuses that one expression itself.
    return Rule(class_path, digests, model_forward, ("norm_out",), eager_only=True)
