"""Makes cases, and builds their trials."""

from collections.abc import Callable, Sequence

import torch
from fused_ops_autotune.cases.adam import AdamTrial
from fused_ops_autotune.cases.base import Case, Trial
from fused_ops_autotune.cases.foreach import AccumulateTrial, AddcmulTrial
from fused_ops_autotune.cases.rows import RowTrial

from fused_ops.ops.rows.operators import OPERATORS

Shapes = Sequence[Sequence[int]]

_TRIALS: dict[str, Callable[[Case, torch.device], Trial]] = {
    **dict.fromkeys(OPERATORS, RowTrial),
    "foreach_addcmul": AddcmulTrial,
    "foreach_addcmul_": AddcmulTrial,
    "accumulate": AccumulateTrial,
    "adam": AdamTrial,
}
OPS = tuple(_TRIALS)


def build(case: Case, device: torch.device) -> Trial:
    return _TRIALS[case.op](case, device)


def row_case(op: str, workload: str, shape: Sequence[int], dtype: str, modulation: str = "", **specs: str) -> Case:
    """`modulation` is the spec of gate, scale and shift. `specs` replace an operand's; "" leaves it out."""
    operator = OPERATORS[op]
    defaults = {"x": dtype, "residual": dtype} | dict.fromkeys(("gate", "scale", "shift"), modulation or dtype) | specs
    names = [operator.names[slot] for slot in operator.slots]
    return Case(op, workload, (tuple(shape),), tuple((name, defaults[name]) for name in names if defaults.get(name)))


def list_case(op: str, workload: str, shapes: Shapes, dtype: str) -> Case:
    operands = (("grads", dtype),) if op == "accumulate" else (("x1", dtype),)
    return Case(op, workload, tuple(map(tuple, shapes)), operands)


def adam_case(workload: str, shapes: Shapes, dtype: str, *options: str, moments: str = "") -> Case:
    """Besides AdamTrial's options: "amsgrad", "ema" and "kahan", which add the state that they need."""
    moments = moments or ("float32" if "eps_in_root" in options else dtype)
    operands = {"params": dtype, "grads": dtype, "exp_avgs": moments, "exp_avg_sqs": moments}
    extras = {
        "amsgrad": ("max_exp_avg_sqs", moments),
        "ema": ("emas", "float32"),
        "kahan": ("compensations", "bfloat16"),
    }
    operands |= dict(state for option, state in extras.items() if option in options)
    labels = (*options, *[f"{moments}-state"] * (moments != dtype))
    return Case("adam", workload, tuple(map(tuple, shapes)), tuple(operands.items()), labels)


def with_backward(cases: Sequence[Case]) -> list[Case]:
    return [variant for case in cases for variant in (case, case.having("backward"))]


def adam_variants(workload: str, shapes: Shapes) -> list[Case]:
    """Every dtype, door and option of the Adam kernel at least once, and all options at once."""
    everything = ("amsgrad", "ema", "clip", "scaled", "l2")
    variants = [
        *[(dtype, ("functional",), "") for dtype in ("float32", "float16", "bfloat16")],
        ("float16", ("functional", "amsgrad"), ""),
        ("float32", (), ""),
        ("float32", ("clip", "ema"), ""),
        ("float32", everything, ""),
        ("float32", ("stochastic", "amsgrad"), "bfloat16"),
        ("float16", ("scaled", "ema"), "float32"),
        ("float16", ("kahan",), "float32"),
        ("bfloat16", ("stochastic",), ""),
        ("bfloat16", ("stochastic", "clip", "ema"), "float32"),
        ("bfloat16", ("kahan", *everything), ""),
        ("float32", ("eps_in_root",), ""),
        ("bfloat16", ("eps_in_root",), ""),
    ]
    return [adam_case(workload, shapes, dtype, *options, moments=moments) for dtype, options, moments in variants]


def small_cases(shape: Sequence[int], shapes: Shapes, workload: str = "small") -> list[Case]:
    """Every operator in every dtype."""
    floats = ("float32", "float16", "bfloat16")
    rows = [row_case(op, workload, shape, dtype, weight=dtype, bias=dtype) for op in OPERATORS for dtype in floats]
    lists = [list_case(op, workload, shapes, dtype) for op in OPS[-4:-2] for dtype in (*floats, "int32")]
    sums = [list_case("accumulate", workload, shapes, dtype) for dtype in floats]
    return [*with_backward(rows), *lists, *sums, *adam_variants(workload, shapes)]
