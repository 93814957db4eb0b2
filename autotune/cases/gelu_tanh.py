"""Cases of `gelu_tanh`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from fused_ops_autotune.cases.base import FLOATS, Case, Trial, with_backward
from fused_ops_autotune.cases.family import Call, form_in
from fused_ops_autotune.cases.rows import RowFamily, RowTrial, Tensors
from torch import Tensor

import fused_ops
from fused_ops.ops.activations.gelu_tanh import GELU_TANH
from fused_ops.runtime.specs import AnyKernel


def eager(x: Tensor, prefix: Tensor | None = None) -> Tensors:
    activated = F.gelu(x, approximate="tanh")
    return {"out": activated if prefix is None else torch.cat([prefix, activated], -1)}


def ours(x: Tensor, prefix: Tensor | None = None) -> Tensors:
    return {"out": fused_ops.gelu_tanh(x, prefix)}


def _prefix_width(case: Case) -> int:
    """A single-stream block's attention is a quarter as wide as its MLP."""
    return case.shapes[0][-1] // 4 if "joined" in case.options else 0


class GeluTrial(RowTrial):
    eager, ours = staticmethod(eager), staticmethod(ours)
    streams = ("x",)

    def __init__(self, case: Case, device: torch.device) -> None:
        batch, seq, width = case.shapes[0]
        super().__init__(case, device, {"out": (batch, seq, _prefix_width(case) + width)})

    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        return [GELU_TANH.backward_kernel if "backward" in case.options else GELU_TANH.forward_kernel]

    def operands(self) -> Tensors:
        shape, dtype = self.case.shapes[0], self.case.dtype
        operands = {"x": self.random(shape, dtype)}
        if width := _prefix_width(self.case):
            operands["prefix"] = self.random((*shape[:-1], width), dtype)
        return operands

    def keywords(self, rows: slice) -> dict[str, Any]:
        return {}


def gelu_case(workload: str, shape: Sequence[int], dtype: str) -> Case:
    return Case("gelu_tanh", workload, (tuple(shape),), (("x", dtype),))


def _in_every_dtype(workload: str, shape: Sequence[int]) -> list[Case]:
    return with_backward([gelu_case(workload, shape, dtype) for dtype in FLOATS])


class GeluFamily(RowFamily):
    ops = ("gelu_tanh",)
    workloads = ("flux1",)
    first_workloads = ()

    def trial_type(self, op: str) -> type[Trial]:
        return GeluTrial

    def workload_cases(self, workload: str, dtype: str | None, all_ops: bool, whole: bool) -> list[Case]:
        return with_backward([gelu_case(workload, (1, 4608, 12288), dtype or "bfloat16")])

    def shape_cases(self, sizes: tuple[int, ...], op: str | None, dtype: str | None) -> list[Case]:
        if len(sizes) != 3:
            return []
        return with_backward([gelu_case(self.describe_shape(sizes), sizes, dtype or "bfloat16")])

    def small_cases(self) -> list[Case]:
        joined = gelu_case("small", (2, 37, 1160), "bfloat16").having("joined")
        return [*_in_every_dtype("small", (2, 37, 1160)), *with_backward([joined])]

    def audit_cases(self) -> list[Case]:
        edges = [gelu_case("ones", (1, 1, 1), "bfloat16"), gelu_case("past-2^31", (3, 75600, 13824), "bfloat16")]
        joined = [gelu_case("joined", (1, 4608, width), "bfloat16").having("joined") for width in (12288, 3420)]
        return [*_in_every_dtype("dtypes", (2, 100, 3420)), *with_backward(edges + joined)]

    def is_quick(self, case: Case) -> bool:
        return False

    def headline(self, op: str) -> str | None:
        return op

    def recorded_cases(self, call: Call) -> list[Case]:
        shape, operands = call["shape"], call["operands"]
        if operands.keys() != {"x"}:
            raise ValueError(f"the operands are {', '.join(operands)}; expected x")
        case = gelu_case(self.describe_shape(shape), shape, form_in(operands, "x", FLOATS))
        return self.as_recorded(case, call)
