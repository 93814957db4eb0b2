"""The activation modules whose work a kernel may do for them."""

from types import CodeType
from typing import Any

import torch

from fused_ops.integrations.diffusers.norms import has_hooks
from fused_ops.integrations.diffusers.sources import TORCHS_OWN, digest, runs

_FORWARDS: dict[type, CodeType] = {}


def recognise() -> None:
    """Notes torch's own forwards ahead of any call, since torch.compile could not trace that."""
    for kind in (torch.nn.SiLU, torch.nn.GELU):
        if digest(kind.forward) == TORCHS_OWN:
            _FORWARDS[kind] = kind.forward.__code__


def _is_plain(module: Any, kind: type[Any]) -> bool:
    """Returns whether calling the module would do no more and no less than torch's own class does."""
    is_known = type(module) is kind and kind in _FORWARDS
    return is_known and runs(module.forward, _FORWARDS[kind]) and not has_hooks(module)


def is_plain_silu(module: Any) -> bool:
    return _is_plain(module, torch.nn.SiLU)


def is_plain_gelu(module: Any) -> bool:
    return _is_plain(module, torch.nn.GELU)
