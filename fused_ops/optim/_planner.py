"""Loads a distributed checkpoint whose optimizer state has other keys than a fresh optimizer's."""

from collections.abc import Container
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata

from fused_ops.optim import _coded_state
from fused_ops.optim._checkpoints import MOMENTS


def _match_saved_keys(entries: dict[Any, Any], prefix: str, saved: Container[str]) -> None:
    """Changes each parameter's state, at any depth, to have tensors for what the checkpoint holds."""
    for key, value in entries.items():
        if isinstance(value, dict):
            _match_saved_keys(value, f"{prefix}{key}.", saved)
        elif isinstance(value, list):
            _match_saved_keys(dict(enumerate(value)), f"{prefix}{key}.", saved)
    if _coded_state.is_coded(entries) and f"{prefix}exp_avg" in saved:
        like_param = _coded_state.codes_as_parameter(entries)
        for key in _coded_state.KEYS:
            del entries[key]
        entries.update({key: torch.empty_like(like_param, dtype=torch.float32) for key in MOMENTS})
    elif "exp_avg" in entries and f"{prefix}exp_avg_codes" in saved:
        del entries["exp_avg_sq"]
        entries.update(_coded_state.zeros(entries.pop("exp_avg")))
    elif "exp_avg" in entries and f"{prefix}grad_sum" in saved:
        entries["grad_sum"] = torch.empty_like(entries["exp_avg"])


class MatchingPlanner(DefaultLoadPlanner):
    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        if metadata is not None:
            _match_saved_keys(state_dict, "", metadata.state_dict_metadata)
        super().set_up_planner(state_dict, metadata, is_coordinator)
