"""The elements of a list that are judged. A float64 copy of a whole model would not fit."""

import math
from collections.abc import Callable, Sequence

from fused_ops_autotune.cases.base import Case
from torch import Tensor

# Elements of a tensor, roughly
_MOST_JUDGED_ON_A_CPU, _MOST_JUDGED_ON_A_DEVICE = 2**17, 2**21


def sample_of(case: Case) -> list[int]:
    """Picks the first and last entry of each shape."""
    entries = list(enumerate(case.shapes))
    ends = [{shape: index for index, shape in order}.values() for order in (entries, reversed(entries))]
    return sorted({*ends[0], *ends[1]})


def _step(elements: int, tensor: Tensor) -> int:
    return elements // (_MOST_JUDGED_ON_A_CPU if tensor.is_cpu else _MOST_JUDGED_ON_A_DEVICE) | 1


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Returns a flat view. A trial's tensor is contiguous, or a transposed matrix."""
    return (tensor if tensor.is_contiguous() else tensor.T).detach().view(-1)


def _judged_elements(tensor: Tensor, elements: int) -> list[Tensor]:
    """Returns a view of all elements, or of an even spread that ends with the last. The odd step visits every lane."""
    step = _step(elements, tensor)
    return [_in_memory_order(tensor)[(elements - 1) % step :: step]]


def judged_blocks(tensor: Tensor, elements: int, per_block: int, block: int) -> list[Tensor]:
    """Returns views with a row for each block: an even spread of the whole ones, and then any partial one."""
    flat, whole = _in_memory_order(tensor), elements // block * per_block
    views = [flat[:whole].view(-1, per_block)[:: _step(elements, tensor)]]
    return [*views, flat[None, whole:]] if elements % block else views


class Sample:
    """Holds the judged elements of a list.

    Each judged run starts from the same values, so one oracle serves them all.
    """

    def __init__(
        self, case: Case, tensors: Sequence[Tensor], judged: Callable[[Tensor, int], list[Tensor]] = _judged_elements
    ) -> None:
        entries = sample_of(case)
        self.views = [view for index in entries for view in judged(tensors[index], math.prod(case.shapes[index]))]
        self.start = [view.clone() for view in self.views]

    def restore(self) -> None:
        for view, values in zip(self.views, self.start, strict=True):
            view.copy_(values)
