"""Cases from a file that FUSED_OPS_RECORD wrote."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fused_ops_autotune.cases.base import MAX_ELEMENTS, MAX_TENSORS, Case
from fused_ops_autotune.cases.catalog import FLOATS, LIST_OPS, OPS, with_backward
from fused_ops_autotune.cases.workloads import only_op

from fused_ops import ArgumentError
from fused_ops.abi import adam
from fused_ops.checks import dtype_name
from fused_ops.ops.rows.operators import OPERATORS
from fused_ops.runtime import json_files, shape_log

_SWITCHES = ("stochastic", "l2", "eps_in_root", "nearest")
_LAYOUTS = ("transposed", "per-token", "per-position", "shared")
_MAX_TENSORS_IN_A_FILE = 10 * MAX_TENSORS


def _names(call: dict[str, Any], key: str, allowed: Sequence[str]) -> tuple[str, ...]:
    given = call.get(key, [])
    if not isinstance(given, list) or not all(name in allowed for name in given):
        raise ValueError(f"{key} is {given!r}; expected some of {', '.join(allowed)}")
    return tuple(name for name in allowed if name in given)


def _form(operands: dict[str, Any], name: str, dtypes: Collection[str], layouts: Sequence[str] = ()) -> str:
    form = operands[name]
    dtype, _, layout = str(form).partition(" ")
    if dtype not in dtypes or layout not in ("", *layouts):
        after = f", and perhaps one of {', '.join(layouts)}" if layouts else ""
        raise ValueError(f"{name} is {form!r}; expected one of {', '.join(dtypes)}{after}")
    return form


def _row_cases(call: dict[str, Any]) -> list[Case]:
    op, shape, operands = call["op"], call["shape"], call["operands"]
    is_backward, unused = "frozen" in call, _names(call, "unused", ["new_residual"])
    if is_backward and op == "gated_residual" and "gate" not in operands:
        op, unused = "gated_residual_ada_layer_norm", ("out",)  # the one way to that launch
    operator = OPERATORS[op]
    names = [operator.labels[name] for name in operator.arguments]
    if not {operator.labels[name] for name in operator.required} <= set(operands) <= set(names):
        raise ValueError(f"the operands are {', '.join(operands)}; expected {', '.join(names)}")
    ordered = tuple((name, _form(operands, name, FLOATS, _LAYOUTS)) for name in names if name in operands)
    case = Case(op, "x".join(map(str, shape)), (tuple(shape),), ordered)
    if not is_backward:
        return with_backward([case])
    frozen = _names(call, "frozen", list(operands))
    if len(frozen) == len(operands) or (unused and op == "gated_residual"):
        raise ValueError("it is a backward with nothing to compute")
    return [dataclasses.replace(case, options=("backward",), frozen=frozen, unused=unused)]


def _adam_dtypes(operands: dict[str, Any], is_coded: bool) -> dict[str, tuple[str, ...]]:
    """Of the lists that the call must have, and of the optional ones that it has."""
    allowed: dict[str, tuple[str, ...]] = {}
    for role in adam.ROLES:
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


def _list_case(call: dict[str, Any]) -> Case:
    op, (tensors, elements), operands = call["op"], call["shape"], call["operands"]
    if tensors > MAX_TENSORS:
        raise ValueError(f"it has {tensors:,} tensors, more than the limit of {MAX_TENSORS:,}")
    shapes = ((-(-elements // tensors),),) * tensors
    options: tuple[str, ...] = ()
    if op in ("adam", "adam8"):
        options = _names(call, "options", _SWITCHES)
        operands = {"steps": "float32"} | operands
        allowed = _adam_dtypes(operands, is_coded=op == "adam8")
    else:
        allowed = LIST_OPS[op]
    forms = tuple((name, _form(operands, name, dtypes)) for name, dtypes in allowed.items())
    return Case(op, "recorded", shapes, forms, options)


def _cases(call: Any) -> list[Case]:
    if not isinstance(call, dict):
        raise ValueError(f"it is {call!r}; expected an object with op, shape and operands")
    op, shape, operands = call["op"], call["shape"], call["operands"]
    if op not in OPS:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(OPS)}")
    rank = 3 if op in OPERATORS else 2
    if not isinstance(shape, list) or len(shape) != rank or not all(type(size) is int and size > 0 for size in shape):
        raise ValueError(f"shape is {shape!r}; expected {rank} positive integers")
    if (math.prod(shape) if op in OPERATORS else shape[1]) > MAX_ELEMENTS:
        raise ValueError(f"it has more than the limit of {MAX_ELEMENTS:,} elements")
    if not isinstance(operands, dict):
        raise ValueError(f"operands is {operands!r}; expected an object")
    return _row_cases(call) if op in OPERATORS else [_list_case(call)]


def read(path: Path) -> list[Case]:
    try:
        calls = json_files.read(path, shape_log.FORMAT_VERSION, "calls")["calls"]
    except json_files.FileFault as fault:
        raise ArgumentError(f"the shapes file {path} {fault}") from None
    cases, tensors = [], 0
    for number, call in enumerate(calls, 1):
        try:
            cases += _cases(call)
        except (KeyError, ValueError) as fault:
            cause = f"it has no {fault}" if isinstance(fault, KeyError) else str(fault)
            raise ArgumentError(f"the shapes file {path} has a bad call, number {number}: {cause:.300}") from None
        tensors += len(cases[-1].shapes)
        if tensors > _MAX_TENSORS_IN_A_FILE:
            raise ArgumentError(f"the shapes file {path} has more than the limit of {_MAX_TENSORS_IN_A_FILE:,} tensors")
    return cases


def select(
    path: Path, op: str | None, workload: str | None, dtype: str | None, shape: str | Sequence[int] | None
) -> list[Case]:
    """The file's cases that suit a command's other options."""
    if shape is not None or workload is not None:
        raise ArgumentError("a shapes file was given with a shape or a workload; expected one of them")
    cases = [case for case in read(path) if dtype in (None, case.dtype)]
    if not cases:
        raise ArgumentError(f"the shapes file {path} has no call" + (f" in {dtype}" if dtype else ""))
    return only_op(cases, op)
