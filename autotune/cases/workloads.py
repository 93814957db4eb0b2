"""Selects cases by the command's options."""

import itertools
import math
import re
from collections.abc import Sequence

from fused_ops_autotune.cases.base import DTYPES, FLOATS, MAX_ELEMENTS, Case
from fused_ops_autotune.cases.catalog import FAMILIES, FAMILY_OF

from fused_ops import ArgumentError

NAMES = tuple(dict.fromkeys(name for family in FAMILIES for name in family.workloads))
_ALIASES = {"adamw": "adam", "adamw_step_": "adam", "adamw_step": "adam", "adamw8bit": "adam8"}


def parse_shape(text: str | Sequence[int]) -> tuple[int, ...]:
    text = text if isinstance(text, str) else "x".join(map(str, text))
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2,3}", text.lower()):
        raise ArgumentError(f"shape is {text!r}; expected BxSxH, such as 2x4096x3072, or BxSxNxD")
    sizes = text.lower().split("x")
    if math.prod(map(float, sizes)) > MAX_ELEMENTS:
        raise ArgumentError(f"shape is {text!r:.80}, which is too large; expected at most {MAX_ELEMENTS:,} elements")
    return tuple(map(int, sizes))


def only_op(cases: Sequence[Case], op: str | None) -> list[Case]:
    op = _ALIASES.get(op or "", op)
    if op is not None and op not in FAMILY_OF:
        raise ArgumentError(f"op is {op!r}; expected one of {', '.join(FAMILY_OF)}")
    chosen = [case for case in cases if op in (None, case.op)]
    if not chosen:
        raise ArgumentError("no case has that op, workload, shape and dtype together")
    return chosen


def only_kind(cases: Sequence[Case], kind: str | None) -> list[Case]:
    chosen = [case for case in cases if kind in (None, FAMILY_OF[case.op].kind)]
    if not chosen:
        raise ArgumentError(f"no case is of kind {kind!r}; expected rows or lists, to suit the other options")
    return chosen


def select(
    op: str | None = None,
    workload: str | None = None,
    dtype: str | None = None,
    shape: str | Sequence[int] | None = None,
    whole_flux: bool = False,
) -> list[Case]:
    """With no arguments, it returns the default sweep. That has a tenth of FLUX.1's parameters, to fit one device."""
    if workload is not None and workload not in NAMES:
        raise ArgumentError(f"workload is {workload!r}; expected one of {', '.join(NAMES)}")
    if dtype is not None and dtype not in DTYPES:
        raise ArgumentError(f"dtype is {dtype!r}; expected one of {', '.join(DTYPES)}")
    if shape is not None and workload is not None:
        raise ArgumentError("both a shape and a workload were given; expected one of them")
    op, cases = _ALIASES.get(op or "", op), []
    for family in FAMILIES:
        if shape is not None:
            cases += family.shape_cases(parse_shape(shape), op, dtype)
            continue
        for name in family.workloads:
            if workload in (None, name):
                cases += family.workload_cases(name, dtype, op is not None and workload is not None, whole_flux)
    return only_op([case for case in cases if case.dtype in FLOATS or FAMILY_OF[case.op].kind == "lists"], op)


def most_valuable_first(cases: Sequence[Case]) -> list[Case]:
    """Orders a run that its budget may cut short.

    A row operator's forward and backward take turns with a list's case.
    """
    ranked = sorted(cases, key=lambda case: FAMILY_OF[case.op].priority(case))
    rows, lists = ([case for case in ranked if FAMILY_OF[case.op].kind == kind] for kind in ("rows", "lists"))
    turns = itertools.zip_longest(rows[::2], rows[1::2], lists)
    return [case for turn in turns for case in turn if case is not None]
