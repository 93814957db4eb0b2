"""Cases of the gated activations. A shape is the result's. An option names the activation, unless it is SiLU."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from fused_ops_autotune.cases.base import FLOATS, Case, Trial, with_backward
from fused_ops_autotune.cases.family import Call, form_in, names_in
from fused_ops_autotune.cases.rows import RowFamily, RowTrial, Tensors
from torch import Tensor

import fused_ops
from fused_ops.ops.activations.gated_activation import ACTIVATIONS, GATED_ACTIVATION
from fused_ops.runtime.specs import AnyKernel


def eager(x: Tensor, up: Tensor | None = None, *, activation: str) -> Tensors:
    if up is None:
        x, up = x.chunk(2, -1)
    activated = F.silu(x) if activation == "silu" else F.gelu(x, approximate="none" if activation == "gelu" else "tanh")
    return {"out": (activated * up).to(x.dtype)}


def ours(x: Tensor, up: Tensor | None = None, *, activation: str) -> Tensors:
    return {"out": fused_ops.gated_activation(x, up, activation=activation)}


class GatedTrial(RowTrial):
    eager, ours = staticmethod(eager), staticmethod(ours)
    streams = ("x",)

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device, {"out": case.shapes[0]})

    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        return [GATED_ACTIVATION.backward_kernel if "backward" in case.options else GATED_ACTIVATION.forward_kernel]

    def operands(self) -> Tensors:
        batch, seq, width = self.case.shapes[0]
        shape = batch, seq, 2 * width // len(self.case.operands)
        return {name: self.random(shape, dtype) for name, dtype in self.case.operands}

    def keywords(self, rows: slice) -> dict[str, Any]:
        return {"activation": next((name for name in ACTIVATIONS if name in self.case.options), "silu")}


def gated_case(workload: str, shape: Sequence[int], dtype: str, activation: str = "silu", up: str = "") -> Case:
    """`up` is that operand's dtype. Without it, x is packed."""
    operands = (("x", dtype), ("up", up)) if up else (("x", dtype),)
    return Case("gated_activation", workload, (tuple(shape),), operands, () if activation == "silu" else (activation,))


def _in_every_dtype(workload: str, shape: Sequence[int]) -> list[Case]:
    cases = [gated_case(workload, shape, dtype, activation) for dtype in FLOATS for activation in ACTIVATIONS]
    return with_backward(cases)


class GatedFamily(RowFamily):
    ops = ("gated_activation",)
    workloads = first_workloads = ("flux2", "z-image")

    def trial_type(self, op: str) -> type[Trial]:
        return GatedTrial

    def workload_cases(self, workload: str, dtype: str | None, all_ops: bool, whole: bool) -> list[Case]:
        dtype = dtype or "bfloat16"
        if workload == "flux2":
            return with_backward([gated_case(workload, (1, 4608, 18432), dtype)])
        return with_backward([gated_case(workload, (1, 4608, 10240), dtype, up=dtype)])

    def shape_cases(self, sizes: tuple[int, ...], op: str | None, dtype: str | None) -> list[Case]:
        if len(sizes) != 3:
            return []
        activations = ACTIVATIONS if op else ["silu"]
        label = self.describe_shape(sizes)
        return with_backward([gated_case(label, sizes, dtype or "bfloat16", name) for name in activations])

    def small_cases(self) -> list[Case]:
        return _in_every_dtype("small", (2, 37, 1160))

    def audit_cases(self) -> list[Case]:
        shapes = {
            "ones": (1, 1, 1),
            "odd-halves": (2, 100, 7),
            "W=3420": (2, 100, 3420),
            "past-2^31": (2, 75600, 13824),
        }
        edges = [gated_case(name, shape, "bfloat16") for name, shape in shapes.items()]
        mixed = gated_case("mixed", (2, 100, 1152), "bfloat16", "gelu", up="float32")
        frozen = mixed.having("backward", "frozen")
        return [*_in_every_dtype("dtypes", (2, 100, 4096)), *with_backward([*edges, mixed]), frozen]

    def headline(self, op: str) -> str | None:
        return op

    def recorded_cases(self, call: Call) -> list[Case]:
        shape, operands = call["shape"], call["operands"]
        if not operands.keys() <= {"x", "up"}:
            raise ValueError(f"the operands are {', '.join(operands)}; expected x, up")
        activation, *_ = names_in(call, "options", ACTIVATIONS) or ["silu"]
        up = form_in(operands, "up", FLOATS) if "up" in operands else ""
        case = gated_case(self.describe_shape(shape), shape, form_in(operands, "x", FLOATS), activation, up)
        return self.as_recorded(case, call)
