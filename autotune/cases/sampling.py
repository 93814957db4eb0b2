"""The elements of a list that are judged. A float64 copy of a whole model would not fit."""

from collections.abc import Sequence

from fused_ops_autotune.cases.base import Case
from torch import Tensor

# Elements of a tensor, roughly
_MOST_JUDGED_ON_A_CPU, _MOST_JUDGED_ON_A_DEVICE = 2**17, 2**21


def sample_of(case: Case) -> list[int]:
    """The first and last entry of each shape."""
    entries = list(enumerate(case.shapes))
    ends = [{shape: index for index, shape in order}.values() for order in (entries, reversed(entries))]
    return sorted({*ends[0], *ends[1]})


def _judged_elements(tensor: Tensor) -> Tensor:
    """A view of all, or of an even spread that ends with the last. The odd step visits every lane."""
    flat = tensor.detach().view(-1)
    step = len(flat) // (_MOST_JUDGED_ON_A_CPU if tensor.is_cpu else _MOST_JUDGED_ON_A_DEVICE) | 1
    return flat[(len(flat) - 1) % step :: step]


class Sample:
    """The judged elements of a list. Each judged run starts from the same values, so one oracle serves them all."""

    def __init__(self, case: Case, tensors: Sequence[Tensor]) -> None:
        self.views = [_judged_elements(tensors[index]) for index in sample_of(case)]
        self.start = [view.clone() for view in self.views]

    def restore(self) -> None:
        for view, values in zip(self.views, self.start, strict=True):
            view.copy_(values)
