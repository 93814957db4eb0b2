"""The norm modules whose work a kernel may do for them."""

from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as every_module

from fused_ops.integrations.diffusers.sources import class_path, comes_from, digest, runs

# Class path -> the digests of its forward
DIGESTS = {
    "normalization.FP32LayerNorm": ("536752230868",),
    "normalization.RMSNorm": ("8467ffef8fe9", "959fa64c9f29"),
}
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class _Recognised(NamedTuple):
    code: CodeType  # of its forward
    is_rms: bool


_RECOGNISED: dict[type, _Recognised] = {}


def recognise() -> None:
    """Reads the norms' source ahead of any call, since torch.compile could not trace that."""
    from diffusers.models.normalization import FP32LayerNorm, RMSNorm

    if comes_from("torch", torch.nn.LayerNorm.forward):
        _RECOGNISED[torch.nn.LayerNorm] = _Recognised(torch.nn.LayerNorm.forward.__code__, is_rms=False)
    for kind in (FP32LayerNorm, RMSNorm):
        if digest(kind.forward) in DIGESTS[class_path(kind)]:
            _RECOGNISED[kind] = _Recognised(kind.forward.__code__, is_rms=kind is RMSNorm)


def is_rms(norm: Any) -> bool:
    return _RECOGNISED[type(norm)].is_rms


def _has_hooks(norm: Any) -> bool:
    for table in _HOOK_TABLES:
        if len(getattr(norm, table)) or len(getattr(every_module, f"_global{table}")):
            return True
    # A removed hook leaves the class's forward bound on the instance, which is as good as none.
    return "forward" in norm.__dict__ and getattr(norm.forward, "__self__", None) is not norm


def obstacle(norm: Any) -> str | None:
    """Why a norm module must be called, rather than have its work done for it."""
    if type(norm) not in _RECOGNISED:
        return "it is not a norm that fused_ops recognises"
    if _has_hooks(norm):
        return "it has hooks"
    if not runs(norm.forward, _RECOGNISED[type(norm)].code):
        return "its forward has been replaced"
    if is_rms(norm):
        return None if norm.bias is None else "it is an RMS norm with a bias"
    return None if len(norm.normalized_shape) == 1 else "it normalises more than one dimension"
