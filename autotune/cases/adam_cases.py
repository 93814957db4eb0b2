"""Makes the cases of the Adam kernel."""

from typing import Any

from fused_ops_autotune.cases.base import FLOATS, Case, Shapes

from fused_ops.checks import dtype_name
from fused_ops.optim.adam.moment_codes import SCALE_LISTS
from fused_ops.optim.adam.rule import ADAM

SWITCHES = ("stochastic", "l2", "eps_in_root", "nearest")  # that a shapes file may have


def adam_case(workload: str, shapes: Shapes, dtype: str, *options: str, moments: str = "") -> Case:
    """It takes AdamTrial's options, and also "amsgrad", "ema" and "kahan", which add the state that they need."""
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


def default_adam_case(workload: str, shapes: Shapes, dtype: str, *options: str) -> Case:
    """It has the optimizers' default rounding and moments."""
    if dtype == "bfloat16":
        options = ("stochastic", *options)
    return adam_case(workload, shapes, dtype, *options, moments="float32" if dtype == "float16" else "")


def adam_variants(workload: str, shapes: Shapes) -> list[Case]:
    """Returns cases with every dtype, public function and option of the Adam kernel, and one with all options."""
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


def recorded_dtypes(operands: dict[str, Any], is_coded: bool) -> dict[str, tuple[str, ...]]:
    """Returns those of the lists that the call must have, and of the optional ones that it has."""
    allowed: dict[str, tuple[str, ...]] = {}
    for role in ADAM.roles:
        if role.name in ("exp_avgs", "exp_avg_sqs"):
            allowed[role.name] = ("int8",) if is_coded else FLOATS
        elif role.is_blockwise:
            if is_coded:
                allowed[role.name] = ("float32",)
        elif role.name in operands or not role.optional:
            allowed[role.name] = tuple(map(dtype_name, role.dtypes))
    if is_coded and "max_exp_avg_sqs" in allowed:
        raise ValueError("it has max_exp_avg_sqs, but AMSGrad has no 8-bit moments")
    return allowed
