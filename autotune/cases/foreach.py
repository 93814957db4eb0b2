"""Trials of the elementwise list operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fused_ops_autotune import accuracy
from fused_ops_autotune.cases.base import Case, Trial
from torch import Tensor

import fused_ops
from fused_ops.ops.lists.foreach import accumulate_

_MOST_JUDGED_ON_A_CPU = 2**17  # elements of a tensor, roughly


def sample_of(case: Case) -> list[int]:
    """The first and last entry of each shape. Judging these needs no float64 copy of a whole model."""
    entries = list(enumerate(case.shapes))
    ends = [{shape: index for index, shape in order}.values() for order in (entries, reversed(entries))]
    return sorted({*ends[0], *ends[1]})


def _judged_elements(tensor: Tensor) -> Tensor:
    """All, or of a large tensor on a CPU an even spread that ends with the last. The odd step visits every lane."""
    flat = tensor.detach().reshape(-1)
    step = (len(flat) // _MOST_JUDGED_ON_A_CPU | 1) if tensor.is_cpu else 1
    return flat[(len(flat) - 1) % step :: step]


def joined(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.cat([_judged_elements(tensor) for tensor in tensors]).to(device)


class AddcmulTrial(Trial):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.lists = [[self.random(shape, case.dtype) for shape in case.shapes] for _ in range(3)]
        numbers = range(len(case.shapes))
        self.scalars: list[Any] = [n % 7 - 3 if case.dtype == "int32" else (n % 7 - 2.5) / 64 for n in numbers]
        self.in_place = case.op.endswith("_")
        self.bytes_moved = 4 * sum(tensor.nbytes for tensor in self.lists[0])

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

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        sample = sample_of(self.case)
        entries = [
            ([_judged_elements(tensors[index]) for tensors in self.lists], self.scalars[index]) for index in sample
        ]
        exact = [torch.addcmul(*map(self.exact, tensors), value=scalar) for tensors, scalar in entries]
        theirs = torch.cat([torch.addcmul(*tensors, value=scalar) for tensors, scalar in entries])
        results = self.run() or self.lists[0]
        oracle = torch.cat(exact)
        if not oracle.is_floating_point():
            oracle = oracle.int().double()  # wrapped
        verdict = accuracy.judge("out", joined([results[index] for index in sample], self.device), oracle)
        return [verdict._replace(eager_error=accuracy.relative_error(theirs.to(oracle.device), oracle))]


class AccumulateTrial(Trial):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        dtypes = dict(case.operands)
        self.sums = [self.random(shape, "float32") for shape in case.shapes]
        self.grads = [self.random(shape, dtypes["grads"]) for shape in case.shapes]
        self.bytes_moved = sum(
            2 * total.nbytes + grad.nbytes for total, grad in zip(self.sums, self.grads, strict=True)
        )

    def run(self) -> None:
        accumulate_(self.sums, self.grads, [True] * len(self.sums))

    def peers(self) -> dict[str, Callable[[], Callable[[], Any]]]:
        return {"native": lambda: functools.partial(torch._foreach_add_, self.sums, self.grads)}

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        sample = sample_of(self.case)
        sums, grads = (joined([tensors[index] for index in sample], self.device) for tensors in (self.sums, self.grads))
        oracle = self.exact(sums) + self.exact(grads)
        self.run()
        verdict = accuracy.judge("sums", joined([self.sums[index] for index in sample], self.device), oracle)
        return [verdict._replace(eager_error=accuracy.relative_error((sums + grads).to(oracle.device), oracle))]
