"""Refuses a partial load that brought the step counts, but moments of the other kind.

torch.distributed.checkpoint loads into the state that a first step at a learning rate of zero has made. 8-bit and float
moments have different keys, so with `allow_partial_load` the blank ones stay, and updates would be far too large.
"""

from typing import Any

import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.optim import _coded_state
from fused_ops.optim._options import ParamGroup


def _checksum(state: dict[str, Any]) -> int:
    second = shards.local(state["exp_avg_sq_tops" if _coded_state.is_coded(state) else "exp_avg_sq"])
    return int(second.view(torch.int16 if second.element_size() == 2 else torch.int32).sum())


class BlankMoments:
    def __init__(self) -> None:
        self._checksums: dict[Tensor, int] = {}  # by parameter, for those whose moments may be of either kind

    def note(self, groups: list[ParamGroup], state: dict[Tensor, dict[str, Any]]) -> None:
        """Call this before handing out the state."""
        for group in groups:
            for param in () if group["ema_started"] else group["params"]:
                is_new = param not in self._checksums and "step" in state.get(param, ())
                if is_new and _coded_state.suits(param) and shards.local(param).numel():
                    self._checksums[param] = _checksum(state[param])

    def refuse_if_kept(self, own: list[ParamGroup], loaded: list[ParamGroup], state: dict[Any, Any]) -> None:
        """Some tensors may truly have had no gradient but zero, so it takes all of them."""
        are_blank = []
        for own_group, group in zip(own, loaded, strict=True):
            for param, key in zip(own_group["params"], group["params"], strict=True):
                saved = state.get(key, {})
                if group["state_dtype"] == torch.int8 and param in self._checksums and "step" in saved:
                    are_blank.append(saved["step"] > 1 and _checksum(saved) == self._checksums[param])
        if are_blank and all(are_blank):
            raise ArgumentError(
                "the step counts were loaded, but not the moments: a distributed checkpoint cannot convert between "
                "float and 8-bit ones. Load it into an optimizer of its own kind, and pass that one's "
                "float_state_dict() to load_state_dict"
            )
