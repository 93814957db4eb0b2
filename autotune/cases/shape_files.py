"""Cases from a file that FUSED_OPS_RECORD wrote."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fused_ops_autotune.cases.base import MAX_ELEMENTS, MAX_TENSORS, Case
from fused_ops_autotune.cases.catalog import FAMILY_OF
from fused_ops_autotune.cases.workloads import only_op

from fused_ops import ArgumentError
from fused_ops.runtime import json_files, shape_log

_MAX_TENSORS_IN_A_FILE = 10 * MAX_TENSORS


def _cases(call: Any) -> list[Case]:
    if not isinstance(call, dict):
        raise ValueError(f"it is {call!r}; expected an object with op, shape and operands")
    op, shape, operands = call["op"], call["shape"], call["operands"]
    if not isinstance(op, str) or op not in FAMILY_OF:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(FAMILY_OF)}")
    family = FAMILY_OF[op]
    if family.recorded is None:
        raise ValueError(f"op is {op!r}, whose calls are never recorded")
    rank = family.rank
    if not isinstance(shape, list) or len(shape) != rank or not all(type(size) is int and size > 0 for size in shape):
        raise ValueError(f"shape is {shape!r}; expected {rank} positive integers")
    elements = math.prod(shape) if family.kind == "rows" else shape[1]
    if elements > MAX_ELEMENTS:
        raise ValueError(f"it has more than the limit of {MAX_ELEMENTS:,} elements")
    if not isinstance(operands, dict):
        raise ValueError(f"operands is {operands!r}; expected an object")
    return family.recorded(call)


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
    """Returns the file's cases that suit a command's other options."""
    if shape is not None or workload is not None:
        raise ArgumentError("a shapes file was given with a shape or a workload; expected one of them")
    cases = [case for case in read(path) if dtype in (None, case.dtype)]
    if not cases:
        raise ArgumentError(f"the shapes file {path} has no call" + (f" in {dtype}" if dtype else ""))
    return only_op(cases, op)
