"""What a step is given, beside its rule and its groups."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

Lists = Mapping[str, Sequence[Tensor]]  # by the names of the rule's roles. An optional one may be left out
CONTROL_TENSORS = ("squares", "tensor_norms", "grad_scale", "found_inf")


class Entries(NamedTuple):
    groups: Sequence[int]  # each parameter's group
    offsets: Sequence[int]  # its first element's place in the unsharded parameter, which seeds the rounding
    owners: Mapping[str, Sequence[int]]  # for each optional list that is given, the parameters that its tensors serve


class Control(NamedTuple):
    count_steps: bool = False  # if so, steps hold t - 1 and are advanced. Otherwise they hold t, and are only read
    max_norm: float = 0.0
    squares: Tensor | None = None  # of the unscaled gradients; given to clip
    tensor_norms: Tensor | None = None  # of each unscaled gradient; given to clip it by its own
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def tensors(self) -> dict[str, Tensor | None]:
        return {name: getattr(self, name) for name in CONTROL_TENSORS}


class Report(NamedTuple):
    """Holds scalars on the first parameter's device, which a step that counts fills in."""

    skipped: Tensor | None = None
    grad_norm: Tensor | None = None
