"""The AdaLN modules that many diffusers models share. They differ in the order of their chunks."""

from typing import Any

from torch import Tensor

from fused_ops.integrations.diffusers import norms
from fused_ops.integrations.diffusers.fusions import ada_norm
from fused_ops.integrations.diffusers.rule import Rule


def _project(module: Any, condition: Any, count: int) -> tuple[Tensor, ...]:
    return module.linear(module.silu(condition)).chunk(count, dim=1)


def _norm(module: Any, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return ada_norm(module.norm, x, scale[:, None], shift[:, None])


def plain(self: Any, x: Tensor, timestep: Tensor | None = None, temb: Tensor | None = None) -> Tensor:
    condition = temb if self.emb is None else self.emb(timestep)
    if self.chunk_dim == 1:
        shift, scale = _project(self, condition, 2)
        return _norm(self, x, scale, shift)
    return ada_norm(self.norm, x, *self.linear(self.silu(condition)).chunk(2, dim=0))


def zero(
    self: Any,
    x: Tensor,
    timestep: Tensor | None = None,
    class_labels: Tensor | None = None,
    hidden_dtype: Any = None,
    emb: Tensor | None = None,
) -> tuple[Tensor, ...]:
    condition = emb if self.emb is None else self.emb(timestep, class_labels, hidden_dtype=hidden_dtype)
    shift, scale, *others = _project(self, condition, 6)
    return _norm(self, x, scale, shift), *others


def zero_single(self: Any, x: Tensor, emb: Tensor | None = None) -> tuple[Tensor, Tensor]:
    shift, scale, gate = _project(self, emb, 3)
    return _norm(self, x, scale, shift), gate


def continuous(self: Any, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    scale, shift = self.linear(self.silu(conditioning_embedding).to(x.dtype)).chunk(2, dim=1)
    return _norm(self, x, scale, shift)


def dual(self: Any, hidden_states: Tensor, emb: Tensor | None = None) -> Any:
    if norms.obstacle(self.norm) is not None:  # It would be called once for each modulation.
        return NotImplemented
    shift, scale, *others, second_shift, second_scale, second_gate = _project(self, emb, 9)
    second = _norm(self, hidden_states, second_scale, second_shift)
    return _norm(self, hidden_states, scale, shift), *others, second, second_gate


def cogvideox(self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor) -> tuple[Tensor, ...]:
    shift, scale, gate, text_shift, text_scale, text_gate = _project(self, temb, 6)
    video, text = _norm(self, hidden_states, scale, shift), _norm(self, encoder_hidden_states, text_scale, text_shift)
    return video, text, gate[:, None], text_gate[:, None]


RULES = [
    Rule(classes=("normalization.AdaLayerNorm",), digests=("245f0c5e8d1b",), forward=plain, norms=("norm",)),
    Rule(classes=("normalization.AdaLayerNormZero",), digests=("a4567b508cf1",), forward=zero, norms=("norm",)),
    Rule(
        classes=("normalization.AdaLayerNormZeroSingle",),
        digests=("cc6b7a026c41",),
        forward=zero_single,
        norms=("norm",),
    ),
    Rule(
        classes=("normalization.AdaLayerNormContinuous",),
        digests=("b971e7a68079",),
        forward=continuous,
        norms=("norm",),
    ),
    Rule(classes=("normalization.SD35AdaLayerNormZeroX",), digests=("183875a532e6",), forward=dual, norms=("norm",)),
    Rule(
        classes=("normalization.CogVideoXLayerNormZero",), digests=("b05137119a2c",), forward=cogvideox, norms=("norm",)
    ),
]
