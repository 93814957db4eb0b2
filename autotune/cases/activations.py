"""Cases of `gated_activation` and `gelu_tanh`.

A shape is that of what is activated. An option names a gated activation, unless it is SiLU. With the option "joined",
`gelu_tanh` has a prefix.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from fused_ops_autotune.cases import npu_operators
from fused_ops_autotune.cases.base import FLOATS, Case, label_of, with_backward
from fused_ops_autotune.cases.family import Call, form_in, names_in
from fused_ops_autotune.cases.rows import Arguments, Function, Oracle, Random, RowFamily, Shape, Tensors, as_recorded
from torch import Tensor

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_GATED_SHAPES: dict[str, Shape] = {"flux2": (1, 4608, 18432), "z-image": (1, 4608, 10240)}


def _gated_activation(x: Tensor, up: Tensor | None = None, activation: str = "silu", gate_first: bool = True) -> Tensor:
    if up is None:
        first, second = x.chunk(2, -1)
        x, up = (first, second) if gate_first else (second, first)
    activated = F.silu(x) if activation == "silu" else F.gelu(x, approximate="none" if activation == "gelu" else "tanh")
    return (activated * up).to(x.dtype)


def _gated_operands(case: Case, random: Random) -> Tensors:
    batch, seq, width = case.shapes[0]
    shape = batch, seq, 2 * width // len(case.operands)
    return {name: random(shape, dtype) for name, dtype in case.operands}


def _gated_arguments(case: Case, operands: Tensors, tokens: slice) -> Arguments:
    return {**operands, "activation": next((name for name in ACTIVATIONS if name in case.options), "silu")}


def _gated_peers(case: Case, device: torch.device) -> dict[str, Function]:
    return {npu_operators.PEER: npu_operators.gated_activation} if npu_operators.can_run(device) else {}


def gated_case(workload: str, shape: Sequence[int], dtype: str, activation: str = "silu", up: str = "") -> Case:
    """`up` is that operand's dtype. Without it, x is packed."""
    operands = (("x", dtype), ("up", up)) if up else (("x", dtype),)
    return Case("gated_activation", workload, (tuple(shape),), operands, () if activation == "silu" else (activation,))


def _every_activation(workload: str, shape: Shape, dtypes: Sequence[str]) -> list[Case]:
    return with_backward([gated_case(workload, shape, dtype, name) for dtype in dtypes for name in ACTIVATIONS])


def _gated_cases_at(workload: str, shape: Shape, dtype: str, with_unused: bool) -> list[Case]:
    """Both models use SiLU, so only a shape of the user's gets the other activations."""
    if with_unused and workload not in _GATED_SHAPES:
        return _every_activation(workload, shape, [dtype])
    return with_backward([gated_case(workload, shape, dtype, up=dtype if workload == "z-image" else "")])


def _gated_edge_cases() -> list[Case]:
    shapes = {"ones": (1, 1, 1), "odd-halves": (2, 100, 7), "W=3420": (2, 100, 3420), "past-2^31": (2, 75600, 13824)}
    edges = [gated_case(name, shape, "bfloat16") for name, shape in shapes.items()]
    mixed = gated_case("mixed", (2, 100, 1152), "bfloat16", "gelu", up="float32")
    return [*with_backward([*edges, mixed]), mixed.having("backward", "frozen")]


def _recorded_gated(call: Call) -> list[Case]:
    shape, operands = call["shape"], call["operands"]
    if not operands.keys() <= {"x", "up"}:
        raise ValueError(f"the operands are {', '.join(operands)}; expected x, up")
    activation, *_ = names_in(call, "options", ACTIVATIONS) or ["silu"]
    up = form_in(operands, "up", FLOATS) if "up" in operands else ""
    return as_recorded(gated_case(label_of(shape), shape, form_in(operands, "x", FLOATS), activation, up), call)


GATED_FAMILY = RowFamily(
    oracles={"gated_activation": Oracle(_gated_activation)},
    operands=_gated_operands,
    arguments=_gated_arguments,
    other_peers=_gated_peers,
    workloads=_GATED_SHAPES,
    first_workloads=tuple(_GATED_SHAPES),
    cases_at=_gated_cases_at,
    checked=_every_activation("small", (2, 37, 1160), FLOATS),
    audited=[*_every_activation("dtypes", (2, 100, 4096), FLOATS), *_gated_edge_cases()],
    emulated=_every_activation("small", (2, 19, 1160), ["bfloat16"]),
    recorded=_recorded_gated,
    headlines={"gated_activation": "gated_activation"},
)


def _gelu_tanh(x: Tensor, prefix: Tensor | None = None, gelu: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    activated = F.gelu(x, approximate="tanh") if gelu is None else gelu(x)
    return activated if prefix is None else torch.cat([prefix, activated], -1)


def _gelu_peers(case: Case, device: torch.device) -> dict[str, Function]:
    theirs = functools.partial(_gelu_tanh, gelu=npu_operators.gelu_tanh)
    return {npu_operators.PEER: theirs} if npu_operators.can_run(device) else {}


def _prefix_width(case: Case) -> int:
    """A single-stream block's attention is a quarter as wide as its MLP."""
    return case.shapes[0][-1] // 4 if "joined" in case.options else 0


def _gelu_operands(case: Case, random: Random) -> Tensors:
    operands = {"x": random(case.shapes[0], case.dtype)}
    if width := _prefix_width(case):
        operands["prefix"] = random((*case.shapes[0][:-1], width), case.dtype)
    return operands


def _gelu_result_shape(case: Case) -> Shape:
    batch, seq, width = case.shapes[0]
    return batch, seq, _prefix_width(case) + width


def _gelu_cases(workload: str, shape: Shape, dtypes: Sequence[str] = ("bfloat16",), joined: bool = False) -> list[Case]:
    options = ("joined",) if joined else ()
    return with_backward([Case("gelu_tanh", workload, (shape,), (("x", dtype),), options) for dtype in dtypes])


def _recorded_gelu(call: Call) -> list[Case]:
    shape, operands = call["shape"], call["operands"]
    if operands.keys() != {"x"}:
        raise ValueError(f"the operands are {', '.join(operands)}; expected x")
    forms = (("x", form_in(operands, "x", FLOATS)),)
    return as_recorded(Case("gelu_tanh", label_of(shape), (tuple(shape),), forms), call)


GELU_FAMILY = RowFamily(
    oracles={"gelu_tanh": Oracle(_gelu_tanh)},
    operands=_gelu_operands,
    other_peers=_gelu_peers,
    result_shape=_gelu_result_shape,
    workloads={"flux1": (1, 4608, 12288)},
    cases_at=lambda workload, shape, dtype, with_unused: _gelu_cases(workload, shape, [dtype]),
    checked=[*_gelu_cases("small", (2, 37, 1160), FLOATS), *_gelu_cases("small", (2, 37, 1160), joined=True)],
    audited=[
        *_gelu_cases("dtypes", (2, 100, 3420), FLOATS),
        *_gelu_cases("ones", (1, 1, 1)),
        *_gelu_cases("past-2^31", (3, 75600, 13824)),
        *_gelu_cases("joined", (1, 4608, 12288), joined=True),
        *_gelu_cases("joined", (1, 4608, 3420), joined=True),
    ],
    emulated=[*_gelu_cases("small", (2, 19, 1160)), *_gelu_cases("small", (2, 19, 1160), joined=True)],
    recorded=_recorded_gelu,
    headlines={"gelu_tanh": "gelu_tanh"},
)
