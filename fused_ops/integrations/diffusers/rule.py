"""How a family says which of diffusers' methods it replaces."""

import dataclasses
from collections.abc import Callable
from typing import Any

NORMS_AND_GATES = "norms and gates"
PROLOGUE = "Q/K norm, join and rotation"
QK_NORMS = "Q/K norms"
GATED_ACTIVATION = "gated activation"
TANH_GELU = "GELU, on a CPU"
JOINED_GELU = "GELU, joined to attention"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    classes: tuple[str, ...]  # under diffusers.models
    digests: tuple[str, ...]  # of the versions of their method that `forward` was checked against
    forward: Callable[..., Any]  # may return NotImplemented before it calls any layer, and then diffusers' own runs
    fuses: tuple[str, ...] = (NORMS_AND_GATES,)  # for the report
    is_part: bool = False  # if so, it is patched only inside a module that another rule has patched
    is_processor: bool = False  # if so, its method is `__call__`, and the mark is on the attention that it is given
    norms: tuple[str, ...] = ()  # attributes that hold the norms it fuses
    inlined: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)  # methods it does not call -> digests
    # Functions of the class's own module that it does not call -> digests
    inlined_functions: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    obstacle: Callable[[Any], str | None] = lambda module: None  # why a given instance must be left alone

    @property
    def method(self) -> str:
        return "__call__" if self.is_processor else "forward"
