"""Trials of the elementwise list operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.base import Case, Trial
from torch import Tensor

import fused_ops
from fused_ops.ops.foreach.functions import accumulate_

# Elements of a tensor, roughly
_MOST_JUDGED_ON_A_CPU, _MOST_JUDGED_ON_A_DEVICE = 2**17, 2**21


def sample_of(case: Case) -> list[int]:
    """The first and last entry of each shape. Judging these needs no float64 copy of a whole model."""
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


class AddcmulTrial(Trial):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.lists = [[self.random(shape, case.dtype) for shape in case.shapes] for _ in range(3)]
        numbers = range(len(case.shapes))
        self.scalars: list[Any] = [n % 7 - 3 if case.dtype == "int32" else (n % 7 - 2.5) / 64 for n in numbers]
        self.in_place = case.op.endswith("_")
        self.bytes_moved = self.bytes_held = 4 * sum(tensor.nbytes for tensor in self.lists[0])

    def run(self) -> Any:
        return getattr(fused_ops, self.case.op)(*self.lists, self.scalars)

    def _eager(self) -> list[Tensor]:
        addcmul = Tensor.addcmul_ if self.in_place else Tensor.addcmul
        return [addcmul(x1, x2, x3, value=scalar) for x1, x2, x3, scalar in zip(*self.lists, self.scalars, strict=True)]

    def peers(self) -> dict[str, Callable[[], Callable[[], Any]]]:
        function: Any = torch._foreach_addcmul_ if self.in_place else torch._foreach_addcmul
        # torch_npu has its own kernel only for scalars in a CPU tensor.
        scalars = torch.tensor(self.scalars) if self.device.type == "npu" else self.scalars
        return {
            "eager": lambda: self._eager,
            "compile": lambda: torch.compile(self._eager, dynamic=False),
            "native": lambda: functools.partial(function, *self.lists, scalars),
        }

    @functools.cached_property
    def _samples(self) -> list[Sample]:
        return [Sample(self.case, tensors) for tensors in self.lists]

    def _by_torch(self, convert: Callable[[Tensor], Tensor]) -> Tensor:
        entries = zip(sample_of(self.case), *(sample.start for sample in self._samples), strict=True)
        return torch.cat([torch.addcmul(*map(convert, xs), value=self.scalars[index]) for index, *xs in entries])

    @functools.cached_property
    def _oracle(self) -> Tensor:
        oracle = self._by_torch(self.exact)
        return oracle if oracle.is_floating_point() else oracle.int().double()  # wrapped

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        self._samples[0].restore()
        results = self.run() or self.lists[0]
        verdict = accuracy.judge("out", torch.cat(Sample(self.case, results).views), self._oracle)
        if with_eager:
            theirs = self._by_torch(Tensor.detach).to(self.oracle_device)
            verdict = verdict._replace(eager_error=accuracy.relative_error(theirs, self._oracle))
        return [verdict]


class AccumulateTrial(Trial):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        dtypes = dict(case.operands)
        self.sums = [self.random(shape, "float32") for shape in case.shapes]
        self.grads = [self.random(shape, dtypes["grads"]) for shape in case.shapes]
        self.bytes_moved = sum(
            2 * total.nbytes + grad.nbytes for total, grad in zip(self.sums, self.grads, strict=True)
        )
        self.bytes_held = sum(tensor.nbytes for tensor in (*self.sums, *self.grads))

    def run(self) -> None:
        accumulate_(self.sums, self.grads, [True] * len(self.sums))

    def peers(self) -> dict[str, Callable[[], Callable[[], Any]]]:
        return {"native": lambda: functools.partial(torch._foreach_add_, self.sums, self.grads)}

    @functools.cached_property
    def _sample(self) -> Sample:
        return Sample(self.case, self.sums)

    def _terms(self) -> tuple[Tensor, Tensor]:
        return torch.cat(self._sample.start), torch.cat(Sample(self.case, self.grads).views)

    @functools.cached_property
    def _oracle(self) -> Tensor:
        return torch.add(*map(self.exact, self._terms()))

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        self._sample.restore()
        self.run()
        verdict = accuracy.judge("sums", torch.cat(self._sample.views), self._oracle)
        if with_eager:
            theirs = torch.add(*self._terms()).to(self.oracle_device)
            verdict = verdict._replace(eager_error=accuracy.relative_error(theirs, self._oracle))
        return [verdict]
