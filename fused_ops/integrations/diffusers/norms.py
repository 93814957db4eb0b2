"""The norm modules whose work a kernel may do for them."""

from types import CodeType
from typing import Any, NamedTuple

import torch

from fused_ops import torch_internals
from fused_ops.integrations.diffusers.sources import TORCHS_OWN, class_path, digest, original_of, runs

# Class path -> the digests of its forward
DIGESTS = {
    "normalization.FP32LayerNorm": ("536752230868",),
    "normalization.RMSNorm": ("8467ffef8fe9", "959fa64c9f29"),
}
TORCH_RMS_NORM = "torch.nn.modules.normalization.RMSNorm"


class _Recognised(NamedTuple):
    code: CodeType  # of its forward
    is_rms: bool
    promotes: bool  # its result takes on its weight's dtype


_RECOGNISED: dict[type, _Recognised] = {}


def recognise() -> None:
    """Reads the norms' source ahead of any call, since torch.compile could not trace that."""
    from diffusers.models.normalization import FP32LayerNorm, RMSNorm

    for kind in (torch.nn.LayerNorm, torch.nn.RMSNorm, FP32LayerNorm, RMSNorm):
        if digest(original_of(kind.forward)) in DIGESTS.get(class_path(kind), (TORCHS_OWN,)):
            is_rms = kind in (torch.nn.RMSNorm, RMSNorm)
            _RECOGNISED[kind] = _Recognised(kind.forward.__code__, is_rms, promotes=kind is RMSNorm)


def is_rms(norm: Any) -> bool:
    return _RECOGNISED[type(norm)].is_rms


def promoting_weight(norm: Any) -> Any:
    return norm.weight if _RECOGNISED[type(norm)].promotes else None


def bias_of(norm: Any) -> Any:
    return getattr(norm, "bias", None)


def has_hooks(module: Any) -> bool:
    if torch_internals.has_hooks(module):
        return True
    # A removed hook leaves the class's forward bound on the instance, which is as good as none.
    return "forward" in module.__dict__ and getattr(module.forward, "__self__", None) is not module


def obstacle_in_settings(norm: Any) -> str | None:
    """Returns why no kernel computes what a norm module does."""
    if type(norm) not in _RECOGNISED:
        return "it is not a norm that fused_ops recognises"
    if is_rms(norm) and bias_of(norm) is not None:
        return "it is an RMS norm with a bias"
    if norm.eps is None:
        return "its eps is None, whose value depends on the release of torch"
    return None if len(getattr(norm, "normalized_shape", (1,))) == 1 else "it normalises more than one dimension"


def obstacle(norm: Any) -> str | None:
    """Returns why a norm module must be called, rather than have its work done for it."""
    if reason := obstacle_in_settings(norm):
        return reason
    if has_hooks(norm):
        return "it has hooks"
    return None if runs(norm.forward, _RECOGNISED[type(norm)].code) else "its forward has been replaced"
