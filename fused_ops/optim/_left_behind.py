"""Finds what torch's own planner left behind in a distributed checkpoint.

That planner reads only the keys that the loading optimizer already has, and casts each tensor to the dtype that it has
there. So a checkpoint names its other contents in the value of an option that every optimizer of its class has.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops.steps.rule import Rule
from fused_ops.optim import _state
from fused_ops.optim._options import ParamGroup

ADVICE = "Load a distributed checkpoint with planner=fused_ops.optim.load_planner()"
_WITH = ", with "


class Loading(NamedTuple):
    """Holds one parameter, with the state that it has and the state that it is to get."""

    param: Tensor
    own: dict[str, Any]
    saved: dict[str, Any]


def with_contents(value: str, contents: Iterable[str]) -> str:
    """Returns the option's value for a checkpoint, such as "auto, with max_tensor_norm"."""
    return _WITH.join([value, *contents])


def without_contents(value: Any) -> Any:
    return value.split(_WITH)[0] if isinstance(value, str) else value


def check_contents(value: Any, arrived: Iterable[str]) -> None:
    """Refuses a checkpoint whose option names contents that have not arrived."""
    if missing := set(str(value).split(_WITH)[1:]).difference(arrived):
        raise ArgumentError(f"the checkpoint was saved with {min(missing)}, which the load left out. {ADVICE}")


def _form(state: dict[str, Any]) -> dict[str, torch.dtype | None]:
    return {key: getattr(value, "dtype", None) for key, value in state.items()}


def check_state(rule: Rule, own: ParamGroup, loaded: ParamGroup, members: Sequence[Loading]) -> None:
    """Refuses state that has just the optimizer's own keys and dtypes, although the loaded options call for more."""
    stepped = [one for one in members if one.saved]
    if any(_form(one.saved) != _form(one.own) for one in stepped):
        return
    for one in stepped:
        before = _state.dtypes_by_key(rule.state, one.param, own)
        for key, dtype in _state.dtypes_by_key(rule.state, one.param, loaded).items():
            saved = _form(one.saved).get(key)
            if key not in before and saved is None:
                raise ArgumentError(f"the checkpoint's options call for {key}, which the load left out. {ADVICE}")
            if dtype == torch.float32 and saved == before.get(key) == torch.bfloat16:
                raise ArgumentError(f"the checkpoint has {key} in float32, which the load rounded. {ADVICE}")
