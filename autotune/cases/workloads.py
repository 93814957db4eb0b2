"""The shapes of real models, at their usual resolutions, and the selection of cases by the command's options."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

from fused_ops_autotune.cases.base import DTYPES, MAX_ELEMENTS, MAX_TENSORS, Case
from fused_ops_autotune.cases.catalog import (
    LIST_OPS,
    OPS,
    Shapes,
    adam_case,
    dtypes_of,
    list_case,
    row_case,
    with_backward,
)

from fused_ops import ArgumentError
from fused_ops.ops.rows.operators import OPERATORS

ROW_SHAPES = {
    "flux-text": (1, 512, 3072),
    "dit-xl": (32, 256, 1152),
    "sana": (2, 1024, 2240),
    "sd3.5": (2, 4096, 2432),
    "flux1": (1, 4608, 3072),
    "flux2": (1, 4608, 6144),
    "cogvideox": (2, 17550, 3072),
    "wan-1.3b": (1, 32760, 1536),
    "wan-14b": (1, 75600, 5120),
    "wan-5b": (1, 27280, 3072),
    "ltx": (2, 7392, 2048),
}
_MODULATION = {"wan-1.3b": "float32", "wan-5b": "float32 per-token"}

# Name -> [count, shape] of each kind of parameter
_PARAMETERS = json.loads(Path(__file__).with_name("parameter_shapes.json").read_text())
PARAMETER_SHAPES = {name: [tuple(s) for count, s in kinds for _ in range(count)] for name, kinds in _PARAMETERS.items()}
# What a run with little time should reach first. Only ltx has the RMS norms.
_FIRST_ROWS = ("flux1", "dit-xl", "ltx", "wan-1.3b", "wan-14b", "flux2")
_FIRST_LISTS = ("dit-xl", "flux1-lora16", "wan-1.3b")
_COMMON_LIST_CASES = ("adam", "adam stochastic", "adam clip ema", "adam8 stochastic", "foreach_addcmul")
_ALIASES = {"adamw": "adam", "adamw_step_": "adam", "adamw_step": "adam", "adamw8bit": "adam8"}


def _row_cases(workload: str, shape: Sequence[int], dtype: str, all_ops: bool) -> list[Case]:
    """A model has one kind of norm, so unless `all_ops` the other kind is left out."""
    other_norm = "layer" if workload == "ltx" else "rms"
    affine = {"weight": dtype, "bias": dtype} if workload == "cogvideox" else {}
    ops = [op for op, operator in OPERATORS.items() if all_ops or operator.norm != other_norm]
    return with_backward([row_case(op, workload, shape, dtype, _MODULATION.get(workload, ""), **affine) for op in ops])


def _adam_case(workload: str, shapes: Shapes, dtype: str, *options: str) -> Case:
    """With the optimizers' default rounding and moments."""
    if dtype == "bfloat16":
        options = ("stochastic", *options)
    return adam_case(workload, shapes, dtype, *options, moments="float32" if dtype == "float16" else "")


def _list_cases(workload: str, shapes: Shapes, dtype: str | None, all_ops: bool) -> list[Case]:
    """Unless `all_ops`, one list is enough for the rarer operators and variants."""
    cases = [list_case("foreach_addcmul", workload, shapes, dtype or "bfloat16")]
    if dtype != "int32":
        cases += [_adam_case(workload, shapes, kind) for kind in ([dtype] if dtype else ["float32", "bfloat16"])]
        cases.append(_adam_case(workload, shapes, dtype or "float32", "clip", "ema"))
        rounding = ["stochastic"] if dtype in (None, "bfloat16") else []
        cases.append(adam_case(workload, shapes, dtype or "bfloat16", *rounding, moments="int8"))
    if all_ops or workload == "dit-xl":
        rarer = [op for op in LIST_OPS if op != "foreach_addcmul" and dtype in (None, *dtypes_of(op))]
        cases += [list_case(op, workload, shapes, dtype or "float32") for op in rarer]
    if workload == "dit-xl" and dtype is None:
        cases += [
            adam_case(workload, shapes, "bfloat16", "kahan"),
            adam_case(workload, shapes, "bfloat16", "stochastic", moments="float32"),
            adam_case(workload, shapes, "float32", "stochastic", moments="bfloat16"),
            adam_case(workload, shapes, "float32", moments="int8"),
        ]
    return cases


def parse_shape(text: str | Sequence[int]) -> tuple[int, ...]:
    text = text if isinstance(text, str) else "x".join(map(str, text))
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", text.lower()):
        raise ArgumentError(f"shape is {text!r}; expected BxSxH, such as 2x4096x3072")
    sizes = text.lower().split("x")
    if math.prod(map(float, sizes)) > MAX_ELEMENTS:
        raise ArgumentError(f"shape is {text!r:.80}, which is too large; expected at most {MAX_ELEMENTS:,} elements")
    return tuple(map(int, sizes))


def only_op(cases: Sequence[Case], op: str | None) -> list[Case]:
    op = _ALIASES.get(op or "", op)
    if op is not None and op not in OPS:
        raise ArgumentError(f"op is {op!r}; expected one of {', '.join(OPS)}")
    chosen = [case for case in cases if op in (None, case.op)]
    if not chosen:
        raise ArgumentError("no case has that op, workload and dtype together")
    return chosen


def only_kind(cases: Sequence[Case], kind: str | None) -> list[Case]:
    chosen = [case for case in cases if kind in (None, "rows" if case.op in OPERATORS else "lists")]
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
    """With no arguments, the default sweep. FLUX.1's parameters do not fit one device, so it has a tenth of them."""
    names = list(ROW_SHAPES | PARAMETER_SHAPES)
    if workload is not None and workload not in names:
        raise ArgumentError(f"workload is {workload!r}; expected one of {', '.join(names)}")
    if dtype is not None and dtype not in DTYPES:
        raise ArgumentError(f"dtype is {dtype!r}; expected one of {', '.join(DTYPES)}")
    if shape is not None and workload is not None:
        raise ArgumentError("both a shape and a workload were given; expected one of them")
    rows: dict[str, Sequence[int]] = dict(ROW_SHAPES)
    lists: dict[str, Shapes] = PARAMETER_SHAPES | ({} if whole_flux else {"flux1": PARAMETER_SHAPES["flux1"][::10]})
    if shape is not None:
        sizes = parse_shape(shape)
        label = "x".join(map(str, sizes))
        rows, lists = {label: sizes}, {}
        if op is not None and op not in OPERATORS:
            if sizes[0] > MAX_TENSORS:
                raise ArgumentError(f"shape is {label!r}, which is too large; expected at most {MAX_TENSORS:,} tensors")
            lists = {label: [sizes[1:]] * sizes[0]}
    cases, all_ops = [], op is not None and (workload is not None or shape is not None)
    for name, row_shape in rows.items():
        if workload in (None, name) and dtype != "int32":
            cases += _row_cases(name, row_shape, dtype or "bfloat16", all_ops)
    for name, shapes in lists.items():
        if workload in (None, name):
            cases += _list_cases(name, shapes, dtype, all_ops)
    return only_op(cases, op)


def _rank(name: str, first: Sequence[str]) -> int:
    return first.index(name) if name in first else len(first)


def most_valuable_first(cases: Sequence[Case]) -> list[Case]:
    """For a run that its budget may cut short. A row operator's forward and backward take turns with a list's case."""
    rows = [case for case in cases if case.op in OPERATORS]
    rows.sort(key=lambda case: _rank(case.workload, _FIRST_ROWS))
    lists = [case for case in cases if case.op not in OPERATORS]
    lists.sort(key=lambda case: (case.name not in _COMMON_LIST_CASES, _rank(case.workload, _FIRST_LISTS)))
    turns = itertools.zip_longest(rows[::2], rows[1::2], lists)
    return [case for turn in turns for case in turn if case is not None]
