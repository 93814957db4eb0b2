"""Trials of the elementwise list operators.

The oracle and peers of `foreach_NAME` are `Tensor.NAME` and `torch._foreach_NAME`, with the same arguments. So a new
operator needs a line here only if torch's differs.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.base import Case, ListTrial, Peers
from fused_ops_autotune.cases.sampling import Sample, sample_of
from torch import Tensor

import fused_ops
from fused_ops.checks import dtype_name
from fused_ops.ops.foreach.operators import LIST_OPERATORS
from fused_ops.optim.accumulating import ACCUMULATE, accumulate_
from fused_ops.runtime.specs import AnyKernel

ELEMENTWISE = LIST_OPERATORS | {ACCUMULATE.name: ACCUMULATE}
_TORCH_NAMES = {"accumulate": "add_"}
_SCALAR_KEYWORDS = {"foreach_add": "alpha", "foreach_addcmul": "value", "foreach_addcdiv": "value"}  # by formula


def _torch_name(op: str) -> str:
    return _TORCH_NAMES.get(op, op.removeprefix("foreach_"))


def oracle_of(op: str) -> Callable[[Sequence[Tensor], float], Tensor]:
    """Returns torch's method, as a function of one entry's tensors and its scalar. It works in place if `op` does."""
    operator, method = ELEMENTWISE[op], getattr(Tensor, _torch_name(op))
    keyword = _SCALAR_KEYWORDS.get(operator.formula.name)

    def oracle(tensors: Sequence[Tensor], scalar: float) -> Tensor:
        if keyword:
            return method(*tensors, **{keyword: scalar})
        return method(*tensors, scalar) if operator.scalars else method(*tensors)

    return oracle


class ElementwiseTrial(ListTrial):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.operator = operator = ELEMENTWISE[case.op]
        self.scalar_keyword = _SCALAR_KEYWORDS.get(operator.formula.name)
        self._one_by_torch = oracle_of(case.op)
        self.lists = []
        for role in operator.arguments:
            dtype = dict(case.operands).get(role.name, case.dtype if role.same_dtype else dtype_name(role.dtypes[0]))
            self.lists.append([self.random(shape, dtype) for shape in case.shapes])
        if self.lists[-1][0].is_floating_point() and device.type != "meta":
            for tensor in self.lists[-1]:  # a formula may divide by these
                tensor.masked_fill_(tensor.abs() < 2**-6, 1)
        # Near 1, so that a thousand runs in place neither overflow nor reach the subnormals, which are slow.
        numbers = range(len(case.shapes))
        self.scalars = [n % 7 - 3 if case.dtype == "int32" else 1 - (n % 7 + 0.3) / 256 for n in numbers]

        sizes = [sum(tensor.nbytes for tensor in tensors) for tensors in self.lists]
        self.bytes_held = sum(sizes) + (sizes[0] if operator.returns_results else 0)
        self.bytes_moved = sizes[0] + sum(
            size for role, size in zip(operator.arguments, sizes, strict=True) if role.read
        )

    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        return [ELEMENTWISE[case.op].formula.kernel]

    def run(self) -> list[Tensor]:
        """Returns the results, whether they are new tensors or replace an input."""
        if self.operator is ACCUMULATE:
            sums, grads = self.lists
            accumulate_(sums, grads, held=[True] * len(sums))
            return sums
        scalars = [self.scalars] if self.operator.scalars else []
        results = getattr(fused_ops, self.case.op)(*self.lists, *scalars)
        return results if self.operator.returns_results else self.lists[0]

    def _eager(self) -> list[Tensor]:
        return [self._one_by_torch(tensors, scalar) for *tensors, scalar in zip(*self.lists, self.scalars, strict=True)]

    def _native(self) -> Callable[[], object]:
        function = functools.partial(getattr(torch, f"_foreach_{_torch_name(self.case.op)}"), *self.lists)
        if not self.operator.scalars:
            return function
        if self.scalar_keyword == "alpha":  # torch has one for the whole list, which is the same work
            return functools.partial(function, alpha=self.scalars[0])
        if self.scalar_keyword == "value" and self.device.type == "npu":
            return functools.partial(function, torch.tensor(self.scalars))  # only then has torch_npu a list kernel
        return functools.partial(function, self.scalars)

    def peers(self) -> Peers:
        return {
            "eager": lambda: self._eager,
            "compile": lambda: torch.compile(self._eager, dynamic=False),
            "native": self._native,
        }

    @functools.cached_property
    def _samples(self) -> list[Sample]:
        return [Sample(self.case, tensors) for tensors in self.lists]

    def _by_torch(self, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """`convert` copies, since the method may work in place."""
        entries = zip(sample_of(self.case), *(sample.start for sample in self._samples), strict=True)
        return torch.cat([self._one_by_torch([*map(convert, xs)], self.scalars[index]) for index, *xs in entries])

    @functools.cached_property
    def _oracle(self) -> Tensor:
        oracle = self._by_torch(self.exact)
        return oracle if oracle.is_floating_point() else oracle.int().double()  # wrapped

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        self._samples[0].restore()
        got = torch.cat(Sample(self.case, self.run()).views)
        verdict = accuracy.judge(self.operator.result.name, got, self._oracle)
        if with_eager:
            theirs = self._by_torch(lambda tensor: tensor.to(got.dtype, copy=True)).to(self.oracle_device)
            verdict = verdict._replace(eager_error=accuracy.relative_error(theirs, self._oracle))
        return [verdict]


class AclnnAddcmulTrial(ElementwiseTrial):
    """Runs a float32 case of `foreach_addcmul` through `aclnn`, which takes its scalars in a tensor."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self._scalars = torch.tensor(self.scalars, device=device)

    def run(self) -> list[Tensor]:
        x1, x2, x3 = self.lists
        return fused_ops.aclnn.foreach_addcmul_scalar_list(x1, x2, x3, self._scalars)
