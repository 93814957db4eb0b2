"""Makes cases, and builds their trials."""

from collections.abc import Sequence

import torch
from fused_ops_autotune.cases.adam import AdamTrial
from fused_ops_autotune.cases.adam8 import Adam8Trial
from fused_ops_autotune.cases.base import Case, Trial
from fused_ops_autotune.cases.foreach import ELEMENTWISE, ElementwiseTrial
from fused_ops_autotune.cases.list_norms import ClipTrial, NormTrial
from fused_ops_autotune.cases.rows import RowTrial

from fused_ops.abi.adam import SCALE_LISTS
from fused_ops.abi.roles import Role
from fused_ops.checks import dtype_name
from fused_ops.ops.list_norms import clipping, norms
from fused_ops.ops.rows.operators import OPERATORS
from fused_ops.runtime.specs import AnyKernel

Shapes = Sequence[Sequence[int]]

_TRIALS: dict[str, type[Trial]] = {
    **dict.fromkeys(OPERATORS, RowTrial),
    **dict.fromkeys(ELEMENTWISE, ElementwiseTrial),
    "foreach_norm": NormTrial,
    "clip_grad_norm_": ClipTrial,
    "adam": AdamTrial,
    "adam8": Adam8Trial,
}
OPS = tuple(_TRIALS)
ROW_NORMS = tuple(name for name, operator in OPERATORS.items() if operator.norm)
FLOATS = ("float32", "float16", "bfloat16")


def _free_dtypes(roles: Sequence[Role]) -> dict[str, tuple[str, ...]]:
    return {
        role.name: tuple(map(dtype_name, role.dtypes)) for role in roles if len(role.dtypes) > 1 and not role.same_dtype
    }


# Every list operator but Adam -> the lists whose dtype a case chooses -> the choices
LIST_OPS = {
    **{name: _free_dtypes(operator.arguments) for name, operator in ELEMENTWISE.items()},
    "foreach_norm": _free_dtypes(norms.ROLES),
    "clip_grad_norm_": _free_dtypes(clipping.ROLES),
}


def build(case: Case, device: torch.device) -> Trial:
    return _TRIALS[case.op](case, device)


def covered_by(case: Case) -> list[AnyKernel]:
    return _TRIALS[case.op].covers(case)


def dtypes_of(list_op: str) -> tuple[str, ...]:
    return next(iter(LIST_OPS[list_op].values()))


def row_case(op: str, workload: str, shape: Sequence[int], dtype: str, modulation: str = "", **forms: str) -> Case:
    """`modulation` is the form of gate, scale and shift. `forms` replace an operand's; "" leaves it out."""
    operator = OPERATORS[op]
    defaults = {"x": dtype, "residual": dtype} | dict.fromkeys(("gate", "scale", "shift"), modulation or dtype) | forms
    names = [operator.labels[name] for name in operator.arguments]
    return Case(op, workload, (tuple(shape),), tuple((name, defaults[name]) for name in names if defaults.get(name)))


def list_case(op: str, workload: str, shapes: Shapes, dtype: str, others: str = "") -> Case:
    """`others` is the dtype of the lists after the first, for an operator that can mix them."""
    first, *rest = LIST_OPS[op]
    operands = ((first, dtype), *((name, others or dtype) for name in rest))
    return Case(op, workload, tuple(map(tuple, shapes)), operands, (f"from-{others}",) if others else ())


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
    if moments == "int8":
        operands |= dict.fromkeys(SCALE_LISTS, "float32")
        return Case("adam8", workload, tuple(map(tuple, shapes)), tuple(operands.items()), options)
    labels = options if moments == dtype else (*options, f"{moments}-state")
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
        ("float32", (), "int8"),
        ("float16", ("scaled", "ema"), "int8"),
        ("bfloat16", (), "int8"),
        ("bfloat16", ("stochastic",), "int8"),
        ("bfloat16", ("kahan", "ema", "clip", "scaled", "l2"), "int8"),
    ]
    return [adam_case(workload, shapes, dtype, *options, moments=moments) for dtype, options, moments in variants]


def small_cases(shape: Sequence[int], shapes: Shapes, workload: str = "small") -> list[Case]:
    """Every operator in every dtype."""
    rows = [row_case(op, workload, shape, dtype, weight=dtype, bias=dtype) for op in OPERATORS for dtype in FLOATS]
    lists = [list_case(op, workload, shapes, dtype) for op in LIST_OPS for dtype in dtypes_of(op)]
    mixes = [("float32", "bfloat16"), ("bfloat16", "float16"), ("float16", "float32")]
    mixed = [list_case(op, workload, shapes, *mix) for op, free in LIST_OPS.items() if len(free) > 1 for mix in mixes]
    return [*with_backward(rows), *lists, *mixed, *adam_variants(workload, shapes)]
