"""Selects cases by the command's options."""

import itertools
import math
import re
from collections.abc import Sequence

from fused_ops_autotune.cases import lists
from fused_ops_autotune.cases.base import DTYPES, FLOATS, MAX_ELEMENTS, MAX_TENSORS, Case, label_of
from fused_ops_autotune.cases.catalog import FAMILIES, FAMILY_OF, ROW_FAMILIES
from fused_ops_autotune.cases.rows import RowFamily

from fused_ops import ArgumentError

NAMES = tuple(dict.fromkeys(name for family in FAMILIES for name in family.workloads))
_ALIASES = {"adamw": "adam", "adamw_step_": "adam", "adamw_step": "adam", "adamw8bit": "adam8"}


def parse_shape(text: str | Sequence[int]) -> tuple[int, ...]:
    text = text if isinstance(text, str) else label_of(text)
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


def _row_families(dtype: str | None) -> Sequence[RowFamily]:
    """Row operators take no integers."""
    return ROW_FAMILIES if dtype in (None, *FLOATS) else ()


def _cases_of_shape(sizes: tuple[int, ...], op: str | None, dtype: str | None) -> list[Case]:
    """A list operator gets the shape only if it is named. Its list then has B tensors of S x H."""
    label = label_of(sizes)
    if op in lists.FAMILY.ops and len(sizes) == 3:
        if sizes[0] > MAX_TENSORS:
            raise ArgumentError(f"shape is {label!r}, which is too large; expected at most {MAX_TENSORS:,} tensors")
        return lists.FAMILY.cases_at(label, [sizes[1:]] * sizes[0], dtype, True)
    families = [family for family in _row_families(dtype) if family.rank == len(sizes)]
    return [case for family in families for case in family.cases_at(label, sizes, dtype or "bfloat16", op is not None)]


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
    op = _ALIASES.get(op or "", op)
    if shape is not None:
        return only_op(_cases_of_shape(parse_shape(shape), op, dtype), op)
    with_unused = op is not None and workload is not None
    cases = []
    for family in _row_families(dtype):
        for name, sizes in family.workloads.items():
            if workload in (None, name):
                cases += family.cases_at(name, sizes, dtype or "bfloat16", with_unused)
    for name, shapes in (lists.PARAMETER_SHAPES if whole_flux else lists.FAMILY.workloads).items():
        if workload in (None, name):
            cases += lists.FAMILY.cases_at(name, shapes, dtype, with_unused)
    return only_op(cases, op)


def quick_subset(cases: Sequence[Case]) -> list[Case]:
    """Returns those that `bench --quick` times, or all if it would time none."""

    def is_quick(case: Case) -> bool:
        family = FAMILY_OF[case.op]
        return case.workload in family.first_workloads[:1] and (family.kind == "rows" or case.name in lists.QUICK_CASES)

    return list(filter(is_quick, cases)) or list(cases)


def _priority(case: Case) -> int:
    """A case with a lower priority comes first."""
    family = FAMILY_OF[case.op]
    first = family.first_workloads
    place = first.index(case.workload) if case.workload in first else len(first)
    is_rare = family.kind == "lists" and case.name not in lists.COMMON_CASES
    return place + len(family.workloads) if is_rare else place


def most_valuable_first(cases: Sequence[Case]) -> list[Case]:
    """Orders a run that its budget may cut short.

    A row operator's forward and backward take turns with a list's case.
    """
    ranked = sorted(cases, key=_priority)
    rows, lists = ([case for case in ranked if FAMILY_OF[case.op].kind == kind] for kind in ("rows", "lists"))
    turns = itertools.zip_longest(rows[::2], rows[1::2], lists)
    return [case for turn in turns for case in turn if case is not None]
