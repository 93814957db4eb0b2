"""Cases of `norm_rope`.

A stream may be "packed", as a chunk of a wider projection, or "heads-first" in memory. A weight may be "across" heads.
A table may be "half" as wide as what turns, "stepped" as a complex one is, "per-head" and "per-sample". The options are
"layer", "no-norm" and "halves". The settings are `rotary_dim`, and `start`, before which no token turns.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from fused_ops_autotune.cases import npu_operators, zen_operators
from fused_ops_autotune.cases.base import FLOATS, Case, label_of, with_backward
from fused_ops_autotune.cases.family import Call, form_in, names_in
from fused_ops_autotune.cases.rows import (
    Arguments,
    Function,
    Oracle,
    Random,
    RmsNorm,
    RowFamily,
    RowTrial,
    Shape,
    Tensors,
    as_recorded,
    joined_shape,
    own_kernel,
    plain_rms_norm,
)
from torch import Tensor

import fused_ops
from fused_ops.ops.norm_rope.formula import BIASES, STREAMS, TABLES, WEIGHTS, WIDEST_HEAD, Operands

_COMPLEX_TABLE = "float32 half stepped"
_PerStream = Tensor | tuple[Tensor, Tensor]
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


def _normalised(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, norm: str | None, rms_norm: RmsNorm
) -> Tensor:
    is_across = any(one is not None and len(one) != x.shape[-1] for one in (weight, bias))
    rows = x.flatten(2) if is_across else x
    weight, bias = (None if one is None else one.to(x.dtype) for one in (weight, bias))
    if norm == "rms":
        rows = rms_norm(rows, weight, eps)
    elif norm == "layer":
        rows = F.layer_norm(rows, rows.shape[-1:], weight, bias, eps)
    return rows.reshape(x.shape)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates as diffusers does: in the table's dtype, with a table at full width."""
    if interleaved:
        even, odd = x.unflatten(-1, (x.shape[-1] // 2, 2)).unbind(-1)
        partners = torch.stack([-odd, even], -1).flatten(3)
    else:
        first, second = x.chunk(2, -1)
        partners = torch.cat([-second, first], -1)
    return (x * cos + partners * sin).to(x.dtype)


def _norm_rope(
    x: _PerStream,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    weight: _PerStream | None = None,
    bias: _PerStream | None = None,
    eps: float = 1e-6,
    norm: str | None = "rms",
    interleaved: bool = True,
    rotary_dim: int | None = None,
    start: int = 0,
    rms_norm: RmsNorm = plain_rms_norm,
    rotated: Callable[[Tensor, Tensor, Tensor, bool], Tensor] = _rotated,
) -> Tensor:
    streams = x if isinstance(x, tuple) else (x,)
    weights, biases = (one if isinstance(one, tuple) else (one,) * len(streams) for one in (weight, bias))
    normalised = [_normalised(*one, eps, norm, rms_norm) for one in zip(streams, weights, biases, strict=True)]
    out = torch.cat(normalised, 1) if len(streams) > 1 else normalised[0]
    if cos is None or sin is None:
        return out
    cos, sin = (table if table.dim() == 4 else table[None, :, None] for table in (cos, sin))
    stop, rotary_dim = start + cos.shape[1], rotary_dim or out.shape[-1]
    if cos.shape[-1] != rotary_dim:
        cos, sin = (one.repeat_interleave(2, -1) if interleaved else torch.cat([one, one], -1) for one in (cos, sin))
    turned = rotated(out[:, start:stop, :, :rotary_dim], cos, sin, interleaved)
    if rotary_dim < out.shape[-1]:
        turned = torch.cat([turned, out[:, start:stop, :, rotary_dim:]], -1)
    if start:
        turned = torch.cat([out[:, :start], turned], 1)
    return torch.cat([turned, out[:, stop:]], 1) if stop < out.shape[1] else turned


def _copied(x: _PerStream, **_: Any) -> Tensor:
    """Only moves x to a new tensor, which is the least that any implementation does."""
    return torch.cat(x, 1) if isinstance(x, tuple) else x.clone()


def _other_peers(case: Case, device: torch.device) -> dict[str, Function]:
    functions: dict[str, Function] = {} if "backward" in case.options else {"copy": _copied}
    has_rms_norm = not {"layer", "no-norm"} & set(case.options)
    if npu_operators.can_run(device) and (has_rms_norm or "cos" in dict(case.operands)):
        theirs = functools.partial(_norm_rope, rms_norm=npu_operators.rms_norm, rotated=npu_operators.rotated)
        functions[npu_operators.PEER] = theirs
    if has_rms_norm and zen_operators.can_run(case, device):
        functions[zen_operators.PEER] = functools.partial(_norm_rope, rms_norm=zen_operators.rms_norm)
    return functions


def _start(case: Case) -> int:
    return dict(case.settings).get("start", 0)


def _rotary_dim(case: Case) -> int:
    return dict(case.settings).get("rotary_dim", case.shapes[0][-1])


def _stream(random: Random, shape: Shape, dtype: str, layout: str = "") -> Tensor:
    batch, seq, heads, width = shape
    if layout == "packed":
        return random((batch, seq, 9, heads, width), dtype)[:, :, 1]
    if layout == "heads-first":
        return random((batch, heads, seq, width), dtype).transpose(1, 2)
    return random(shape, dtype)


def _tables(case: Case, random: Random, dtype: str, *words: str) -> Tensors:
    """Any numbers will do, and unrelated ones show a wrong entry."""
    batch, tokens, heads, _ = joined_shape(case)
    rows = batch if "per-sample" in words else 1, tokens - _start(case), heads if "per-head" in words else 1
    entries = _rotary_dim(case) // 2 if "half" in words else _rotary_dim(case)
    if "stepped" in words:
        return dict(zip(TABLES, random((*rows, entries, 2), dtype).unbind(-1), strict=True))
    return {name: random((*rows, entries), dtype) for name in TABLES}


def _operands(case: Case, random: Random) -> Tensors:
    _, _, heads, width = case.shapes[0]
    forms = {name: form.split() for name, form in case.operands}
    is_across = any("across" in words for words in forms.values())
    given = {name: _stream(random, shape, *forms[name]) for name, shape in zip(STREAMS, case.shapes, strict=False)}
    for name in (*WEIGHTS, *BIASES):
        if name in forms:
            given[name] = random((heads * width if is_across else width,), forms[name][0])
    return given | (_tables(case, random, *forms["cos"]) if "cos" in forms else {})


def _arguments(case: Case, operands: Tensors, tokens: slice) -> Arguments:
    per_stream = {
        first: (operands[first], operands[last]) if last in operands else operands.get(first)
        for first, last in (STREAMS, WEIGHTS, BIASES)
    }
    return {
        **per_stream,
        **{name: operands.get(name) for name in TABLES},
        "norm": "layer" if "layer" in case.options else None if "no-norm" in case.options else "rms",
        "interleaved": "halves" not in case.options,
        "rotary_dim": _rotary_dim(case),
        "start": max(0, min(_start(case), tokens.stop) - tokens.start),
    }


def _kernels(case: Case) -> list[str]:
    summed = [name for name, _ in case.operands if name in (*WEIGHTS, *BIASES) and name not in case.frozen]
    if summed and "backward" in case.options and "frozen" not in case.options:
        return [*own_kernel(case), "column_sums"]
    return own_kernel(case)


def _bytes_spared(case: Case, operands: Tensors) -> int:
    """The backward of a rotation alone does not read x."""
    return sum(operands[name].nbytes for name in STREAMS if name in operands) if "no-norm" in case.options else 0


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


_SHAPES: dict[str, Shape] = {
    "flux1": (1, 4608, 24, 128),
    "flux2": (1, 4608, 48, 128),
    "qwen-image": (1, 4608, 24, 128),
    "z-image": (1, 4608, 30, 128),
    "wan-14b": (1, 75600, 40, 128),
    "cogvideox": (2, 17776, 48, 64),
    "cosmos": (1, 56320, 32, 128),
}
# Workload -> its keywords for `rope_case`
_FORMS: dict[str, dict[str, Any]] = {
    "flux1": {"lead": 512},
    "flux2": {"x": "packed"},
    "qwen-image": {"lead": 512, "table": _COMPLEX_TABLE},
    "z-image": {"table": f"{_COMPLEX_TABLE} per-sample"},
    "wan-14b": {"weight": "across", "table": _COMPLEX_TABLE},
    "cogvideox": {"start": 226},
}
_OPTIONS_OF = {"cogvideox": ["layer"], "cosmos": ["halves"]}


def _workload_case(workload: str, shape: Shape, dtype: str) -> Case:
    return rope_case(workload, shape, dtype, *_OPTIONS_OF.get(workload, []), **_FORMS.get(workload, {}))


def _variants(workload: str, tokens: int) -> list[Case]:
    """Returns cases that have every dtype, layout and option at least once."""
    rows = 2, tokens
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


def _edge_cases() -> list[Case]:
    edges = [
        rope_case("ones", (1, 1, 1, 2), "bfloat16"),
        rope_case("widest-head", (1, 9, 3, WIDEST_HEAD), "float32", "layer"),
        rope_case("past-2^31", (6, 75600, 40, 128), "bfloat16", x="heads-first"),
        rope_case("misaligned", (2, 100, 24, 128), "bfloat16").having("misaligned"),
    ]
    frozen = [_workload_case(name, shape, "bfloat16").having("backward", "frozen") for name, shape in _SHAPES.items()]
    return [*with_backward(edges), *frozen]


def _recorded(call: Call) -> list[Case]:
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
        workload=label_of(call["shape"]),
        shapes=tuple((batch, length, heads, width) for length in lengths),
        operands=tuple(forms.items()),
        options=names_in(call, "options", _OPTIONS),
        settings=(("rotary_dim", rotary_dim),),
    )
    with fused_ops.use_backend("torch"):  # the operator's own checks refuse what does not go together
        RowTrial(FAMILY, case, torch.device("meta")).run()
    return as_recorded(case, call, TABLES)


FAMILY = RowFamily(
    oracles={"norm_rope": Oracle(_norm_rope)},
    rank=4,
    operands=_operands,
    arguments=_arguments,
    streams=STREAMS,
    constants=TABLES,
    first_tokens=lambda case: {"last_x": case.shapes[0][1], "cos": _start(case), "sin": _start(case)},
    kernels=_kernels,
    bytes_spared=_bytes_spared,
    other_peers=_other_peers,
    workloads=_SHAPES,
    first_workloads=tuple(_SHAPES),
    cases_at=lambda workload, shape, dtype, with_unused: with_backward([_workload_case(workload, shape, dtype)]),
    checked=_variants("small", tokens=19),
    audited=[*_variants("options", tokens=100), *_edge_cases()],
    recorded=_recorded,
    headlines={"norm_rope": "norm_rope"},
)
