"""Cases from a file that FUSED_OPS_RECORD wrote."""

from pathlib import Path
from typing import Any

from fused_ops_autotune.cases.base import DTYPES, Case
from fused_ops_autotune.cases.catalog import OPS, list_case, with_backward

from fused_ops import ArgumentError
from fused_ops.ops.rows.operators import OPERATORS
from fused_ops.runtime import json_files, shape_log

_SWITCHES = ("stochastic", "l2", "eps_in_root")
_LAYOUTS = ("", "transposed", "per-token", "shared")


def _adam_case(shapes: tuple[tuple[int, ...], ...], operands: dict[str, str], switches: list[str]) -> Case:
    """Through a door that gives the recorded variant. Only `adamw_step_` takes gradients of another dtype."""
    if not set(switches) <= set(_SWITCHES):
        raise ValueError(f"options is {switches!r}; expected some of {', '.join(_SWITCHES)}")
    options: list[str] = [name for name in _SWITCHES if name in switches]
    if not options and not {"emas", "compensations"} & set(operands):
        options.append("functional")
    streams = {name: operands[name] for name in ("params", "grads", "exp_avgs", "exp_avg_sqs")}
    streams |= {name: operands[name] for name in ("max_exp_avg_sqs", "emas", "compensations") if name in operands}
    return Case("adam", "recorded", shapes, tuple(streams.items()), tuple(options))


def _cases(call: dict[str, Any]) -> list[Case]:
    op, shape, operands = call["op"], call["shape"], call["operands"]
    if op not in OPS:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(OPS)}")
    rank = 3 if op in OPERATORS else 2
    if len(shape) != rank or not all(type(size) is int and size > 0 for size in shape):
        raise ValueError(f"shape is {shape!r}; expected {rank} positive integers")
    for name, spec in operands.items():
        dtype, _, layout = spec.partition(" ")
        if name != "steps" and (dtype not in DTYPES or layout not in _LAYOUTS):
            raise ValueError(f"{name} is {spec!r}; expected a dtype, and perhaps one of {', '.join(_LAYOUTS[1:])}")
    if op in OPERATORS:
        operator = OPERATORS[op]
        names = [operator.names[slot] for slot in operator.slots]
        if not set(names[: operator.required]) <= set(operands) <= set(names):
            raise ValueError(f"the operands are {', '.join(operands)}; expected {', '.join(names)}")
        ordered = tuple((name, operands[name]) for name in names if name in operands)
        return with_backward([Case(op, "x".join(map(str, shape)), (tuple(shape),), ordered)])
    tensors, elements = shape
    shapes = ((-(-elements // tensors),),) * tensors
    if op == "adam":
        return [_adam_case(shapes, operands, call.get("options", []))]
    return [list_case(op, "recorded", shapes, operands["grads" if op == "accumulate" else "x1"])]


def read(path: Path) -> list[Case]:
    try:
        calls = json_files.read(path, shape_log.FORMAT_VERSION, "calls")["calls"]
    except json_files.FileFault as fault:
        raise ArgumentError(f"the shapes file {path} {fault}") from None
    cases = []
    for number, call in enumerate(calls, 1):
        try:
            cases += _cases(call)
        except (KeyError, ValueError, TypeError, AttributeError) as fault:
            cause = f"it has no {fault}" if isinstance(fault, KeyError) else fault
            raise ArgumentError(f"the shapes file {path} has a bad call, number {number}: {cause}") from None
    return cases
