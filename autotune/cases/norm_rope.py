"""Cases of `norm_rope`.

A stream may be "packed", as a chunk of a wider projection, or "heads-first" in memory. A weight may be "across" heads.
A table may be "half" as wide as what turns, "stepped" as a complex one is, "per-head" and "per-sample". The options are
"layer", "no-norm" and "halves". The settings are `rotary_dim`, and `start`, before which no token turns.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from fused_ops_autotune.cases.base import FLOATS, Case, Trial, with_backward
from fused_ops_autotune.cases.family import Call, form_in, names_in
from fused_ops_autotune.cases.rows import RowFamily, RowTrial, Tensors
from torch import Tensor

import fused_ops
from fused_ops.ops.norm_rope import configs
from fused_ops.ops.norm_rope.formula import BIASES, STREAMS, TABLES, WEIGHTS, WIDEST_HEAD, Operands
from fused_ops.rows.reductions import COLUMN_SUMS
from fused_ops.runtime.specs import AnyKernel

_OPTIONS = ("layer", "no-norm", "halves")
_TABLE_LAYOUTS = (
    "half",
    "stepped",
    "half stepped",
    "per-head",
    "half per-head",
    "stepped per-head",
    "half stepped per-head",
)


def _normalised(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: str | None) -> Tensor:
    is_across = any(one is not None and len(one) != x.shape[-1] for one in (weight, bias))
    rows = x.flatten(2) if is_across else x
    weight, bias = (None if one is None else one.to(x.dtype) for one in (weight, bias))
    if norm == "rms":
        rows = F.rms_norm(rows, rows.shape[-1:], weight, 1e-6)
    elif norm == "layer":
        rows = F.layer_norm(rows, rows.shape[-1:], weight, bias, 1e-6)
    return rows.reshape(x.shape)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates as diffusers does: in the table's dtype, with a table at full width."""
    if interleaved:
        even, odd = x.unflatten(-1, (x.shape[-1] // 2, 2)).unbind(-1)
        partners = torch.stack([-odd, even], -1).flatten(3)
    else:
        first, second = x.chunk(2, -1)
        partners = torch.cat([-second, first], -1)
    if cos.shape[-1] != x.shape[-1]:
        cos, sin = (one.repeat_interleave(2, -1) if interleaved else torch.cat([one, one], -1) for one in (cos, sin))
    return (x * cos + partners * sin).to(x.dtype)


def eager(*, norm: str | None, interleaved: bool, rotary_dim: int, start: int, **given: Tensor) -> Tensors:
    streams = [
        _normalised(given[x], given.get(weight), given.get(bias), norm)
        for x, weight, bias in zip(STREAMS, WEIGHTS, BIASES, strict=True)
        if x in given
    ]
    out = torch.cat(streams, 1) if len(streams) > 1 else streams[0]
    if "cos" not in given:
        return {"out": out}
    turned = _rotated(out[:, start:, :, :rotary_dim], given["cos"], given["sin"], interleaved)
    if rotary_dim < out.shape[-1]:
        turned = torch.cat([turned, out[:, start:, :, rotary_dim:]], -1)
    return {"out": torch.cat([out[:, :start], turned], 1) if start else turned}


def ours(*, norm: str | None, interleaved: bool, rotary_dim: int, start: int, **given: Tensor) -> Tensors:
    x, weight, bias = (
        (given[first], given[last]) if last in given else given.get(first) for first, last in (STREAMS, WEIGHTS, BIASES)
    )
    options: dict[str, Any] = {"norm": norm, "interleaved": interleaved, "rotary_dim": rotary_dim, "start": start}
    assert x is not None
    return {"out": fused_ops.norm_rope(x, given.get("cos"), given.get("sin"), weight, bias, **options)}


def _copied(x: Tensor, last_x: Tensor | None = None, **_: Any) -> Tensors:
    """Only moves x to a new tensor, which is the least that any implementation does."""
    return {"out": x.clone() if last_x is None else torch.cat([x, last_x], 1)}


class RopeTrial(RowTrial):
    eager, ours = staticmethod(eager), staticmethod(ours)
    streams, constants = STREAMS, TABLES

    def __init__(self, case: Case, device: torch.device) -> None:
        batch, _, heads, width = case.shapes[0]
        settings = dict(case.settings)
        self._start, self._rotary_dim = settings.get("start", 0), settings.get("rotary_dim", width)
        super().__init__(case, device, {"out": (batch, sum(shape[1] for shape in case.shapes), heads, width)})
        if self.backward and "no-norm" in case.options:
            self.bytes_moved -= sum(self.given[name].nbytes for name in STREAMS if name in self.given)

    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        if "backward" not in case.options:
            return [configs.FORWARD]
        summed = [name for name, _ in case.operands if name in (*WEIGHTS, *BIASES) and name not in case.frozen]
        return [configs.BACKWARD, COLUMN_SUMS] if summed and "frozen" not in case.options else [configs.BACKWARD]

    def _stream(self, shape: Sequence[int], dtype: str, layout: str = "") -> Tensor:
        batch, seq, heads, width = shape
        if layout == "packed":
            return self.random((batch, seq, 9, heads, width), dtype)[:, :, 1]
        if layout == "heads-first":
            return self.random((batch, heads, seq, width), dtype).transpose(1, 2)
        return self.random(shape, dtype)

    def _tables(self, dtype: str, *words: str) -> Tensors:
        """Any numbers will do, and unrelated ones show a wrong entry."""
        batch, _, heads, _ = self.case.shapes[0]
        rows = batch if "per-sample" in words else 1, self.tokens - self._start, heads if "per-head" in words else 1
        entries = self._rotary_dim // 2 if "half" in words else self._rotary_dim
        if "stepped" in words:
            return dict(zip(TABLES, self.random((*rows, entries, 2), dtype).unbind(-1), strict=True))
        return {name: self.random((*rows, entries), dtype) for name in TABLES}

    def operands(self) -> Tensors:
        _, _, heads, width = self.case.shapes[0]
        forms = {name: form.split() for name, form in self.case.operands}
        is_across = any("across" in words for words in forms.values())
        given = {
            name: self._stream(shape, *forms[name]) for name, shape in zip(STREAMS, self.case.shapes, strict=False)
        }
        for name in (*WEIGHTS, *BIASES):
            if name in forms:
                given[name] = self.random((heads * width if is_across else width,), forms[name][0])
        return given | (self._tables(*forms["cos"]) if "cos" in forms else {})

    def other_peers(self) -> dict[str, Callable[..., Tensors]]:
        return {} if self.backward else {"copy": _copied}

    def first_token(self, name: str) -> int:
        return {"last_x": self.case.shapes[0][1], "cos": self._start, "sin": self._start}.get(name, 0)

    def keywords(self, rows: slice) -> dict[str, Any]:
        options = self.case.options
        return {
            "norm": "layer" if "layer" in options else None if "no-norm" in options else "rms",
            "interleaved": "halves" not in options,
            "rotary_dim": self._rotary_dim,
            "start": max(0, min(self._start, rows.stop) - rows.start),
        }


def rope_case(
    workload: str,
    shape: Sequence[int],
    dtype: str,
    *options: str,
    lead: int = 0,
    x: str = "",
    weight: str | None = "",
    table: str | None = "float32",
    **settings: int,
) -> Case:
    """`lead` of the tokens are a stream of their own. `x` and `weight` are layouts. None leaves an operand out."""
    batch, tokens, *widths = shape
    lengths = [lead, tokens - lead] if lead else [tokens]
    forms = dict.fromkeys(STREAMS[: len(lengths)], f"{dtype} {x}".strip())
    if weight is not None and "no-norm" not in options:
        forms |= dict.fromkeys(WEIGHTS[: len(lengths)], f"{dtype} {weight}".strip())
        forms |= dict.fromkeys(BIASES[: len(lengths)] if "layer" in options else (), dtype)
    if table is not None:
        forms["cos"] = table
    shapes = tuple((batch, length, *widths) for length in lengths)
    return Case("norm_rope", workload, shapes, tuple(forms.items()), options, settings=tuple(settings.items()))


def _workloads(dtype: str) -> dict[str, Case]:
    complex_table = "float32 half stepped"
    cases = [
        rope_case("flux1", (1, 4608, 24, 128), dtype, lead=512),
        rope_case("flux2", (1, 4608, 48, 128), dtype, x="packed"),
        rope_case("qwen-image", (1, 4608, 24, 128), dtype, lead=512, table=complex_table),
        rope_case("z-image", (1, 4608, 30, 128), dtype, table=f"{complex_table} per-sample"),
        rope_case("wan-14b", (1, 75600, 40, 128), dtype, weight="across", table=complex_table),
        rope_case("cogvideox", (2, 17776, 48, 64), dtype, "layer", start=226),
        rope_case("cosmos", (1, 56320, 32, 128), dtype, "halves"),
    ]
    return {case.workload: case for case in cases}


def variants(workload: str, batch: int = 2, tokens: int = 19) -> list[Case]:
    """Returns cases that have every dtype, layout and option at least once."""
    rows = batch, tokens
    cases = [
        *[rope_case(workload, (*rows, 6, 128), dtype, lead=5) for dtype in FLOATS],
        rope_case(workload, (*rows, 3, 80), "float32", "layer", "halves", x="heads-first", rotary_dim=20, start=4),
        rope_case(workload, (*rows, 3, 80), "float16", "no-norm", table="float16 half per-sample", rotary_dim=20),
        rope_case(workload, (*rows, 5, 96), "bfloat16", x="packed", weight=None, table="float32 half stepped"),
        rope_case(workload, (*rows, 12, 64), "bfloat16", "halves", weight="across", table="bfloat16 half per-head"),
        rope_case(workload, (*rows, 70, 160), "float32", "layer", lead=3, weight="across", table="float32 per-head"),
        rope_case(workload, (*rows, 1, 33), "bfloat16", table=None),
    ]
    return with_backward(cases)


class RopeFamily(RowFamily):
    ops = ("norm_rope",)
    workloads = first_workloads = tuple(_workloads("bfloat16"))
    recorded_rank = 4

    def trial_type(self, op: str) -> type[Trial]:
        return RopeTrial

    def resized(self, case: Case, batch: int, tokens: int) -> Case:
        settings = {name: min(value, tokens // 4) if name == "start" else value for name, value in case.settings}
        return dataclasses.replace(super().resized(case, batch, tokens), settings=tuple(settings.items()))

    def workload_cases(self, workload: str, dtype: str | None, all_ops: bool, whole: bool) -> list[Case]:
        return with_backward([_workloads(dtype or "bfloat16")[workload]])

    def shape_cases(self, sizes: tuple[int, ...], op: str | None, dtype: str | None) -> list[Case]:
        if len(sizes) != 4:
            return []
        return with_backward([rope_case(self.describe_shape(sizes), sizes, dtype or "bfloat16")])

    def small_cases(self) -> list[Case]:
        return variants("small")

    def audit_cases(self) -> list[Case]:
        edges = [
            rope_case("ones", (1, 1, 1, 2), "bfloat16"),
            rope_case("widest-head", (1, 9, 3, WIDEST_HEAD), "float32", "layer"),
            rope_case("past-2^31", (6, 75600, 40, 128), "bfloat16", x="heads-first"),
            rope_case("misaligned", (2, 100, 24, 128), "bfloat16").having("misaligned"),
        ]
        frozen = [case.having("backward", "frozen") for case in _workloads("bfloat16").values()]
        return [*variants("options", tokens=100), *with_backward(edges), *frozen]

    def headline(self, op: str) -> str | None:
        return op

    def recorded_cases(self, call: Call) -> list[Case]:
        (batch, tokens, heads, width), operands = call["shape"], call["operands"]
        if "x" not in operands or not operands.keys() <= set(Operands._fields):
            raise ValueError(f"the operands are {', '.join(operands)}; expected some of {', '.join(Operands._fields)}")
        forms = {}
        for name in Operands._fields:
            if name == "cos" and name in operands:
                forms[name] = form_in(operands, name, (*FLOATS, "float64"), _TABLE_LAYOUTS).replace("64", "32")
            elif name in operands and name != "sin":
                forms[name] = form_in(operands, name, FLOATS, () if name in STREAMS else ("across",))
        rotary_dim = call.get("rotary_dim", width)
        if type(rotary_dim) is not int or rotary_dim < 1:
            raise ValueError(f"rotary_dim is {rotary_dim!r}; expected a positive integer")
        lengths = [tokens // 8 + 1, tokens] if "last_x" in operands else [tokens]
        case = Case(
            op="norm_rope",
            workload=self.describe_shape(call["shape"]),
            shapes=tuple((batch, length, heads, width) for length in lengths),
            operands=tuple(forms.items()),
            options=names_in(call, "options", _OPTIONS),
            settings=(("rotary_dim", rotary_dim),),
        )
        with fused_ops.use_backend("torch"):  # the operator's own checks refuse what does not go together
            RopeTrial(case, torch.device("meta")).run()
        return self.as_recorded(case, call)
