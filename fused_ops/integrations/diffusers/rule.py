"""How a family says which diffusers forwards it replaces."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    classes: tuple[str, ...]  # under diffusers.models
    digests: tuple[str, ...]  # of the versions of their forward that `forward` was checked against
    forward: Callable[..., Any]  # may return NotImplemented before it calls any layer, and then diffusers' own runs
    norms: tuple[str, ...] = ()  # attributes that hold the norms it fuses
    inlined: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)  # methods it does not call -> digests
    obstacle: Callable[[Any], str | None] = lambda module: None  # why a given instance must be left alone
