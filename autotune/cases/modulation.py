"""Cases of the adaptive norms, modulation and gated residuals.

The layouts are "transposed", "per-token", "shared", and "per-position", which is per token and shared by the samples.
"""

import functools
import importlib.util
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
    Shape,
    Tensors,
    as_recorded,
    own_kernel,
    plain_rms_norm,
)
from torch import Tensor

OPERANDS = {
    "ada_layer_norm": ["x", "scale", "shift", "weight", "bias"],
    "ada_rms_norm": ["x", "scale", "shift", "weight"],
    "modulate": ["x", "scale", "shift"],
    "gated_residual": ["residual", "x", "gate"],
    "gated_residual_ada_layer_norm": ["residual", "x", "gate", "scale", "shift", "weight", "bias"],
    "gated_residual_ada_rms_norm": ["residual", "x", "gate", "scale", "shift", "weight"],
}
ROW_NORMS = tuple(op for op in OPERANDS if op.endswith("_norm"))
ROW_SHAPES: dict[str, Shape] = {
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
TRANSPOSED_RESULT = "transposed-result"  # an option
_STREAMS = ("x", "residual")
_LAYOUTS = ("transposed", "per-token", "per-position", "shared")
_LAYER_EPS, _RMS_EPS = 1e-5, 1e-6  # the defaults of the public functions
_SHAPE = (2, 100, 1152)
_WIDE = (2, 100, 48000)
_GATED_NORM = "gated_residual_ada_layer_norm"


def _against(x: Tensor, modulation: Tensor) -> Tensor:
    """Gives a modulation of each sample a dimension for the tokens."""
    return modulation.unsqueeze(-2) if modulation.dim() == x.dim() - 1 else modulation


def _modulate(
    x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, transposed_result: bool = False
) -> Tensor:
    """The result keeps the strides of x, whatever layout is asked for."""
    out = x if scale is None else x * (1 + _against(x, scale))
    return (out if shift is None else out + _against(x, shift)).to(x.dtype)


def _gated_residual(residual: Tensor, x: Tensor, gate: Tensor | None = None, transposed_result: bool = False) -> Tensor:
    return (residual + (x if gate is None else _against(x, gate) * x)).to(residual.dtype)


def _layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, **modulation: Any) -> Tensor:
    weight, bias = (None if one is None else one.to(x.dtype) for one in (weight, bias))
    return _modulate(F.layer_norm(x, x.shape[-1:], weight, bias, _LAYER_EPS), **modulation)


def _rms_norm(x: Tensor, weight: Tensor | None = None, rms_norm: RmsNorm = plain_rms_norm, **modulation: Any) -> Tensor:
    return _modulate(rms_norm(x, weight, _RMS_EPS), **modulation)


def _after_a_residual(norm: Callable[..., Tensor]) -> Oracle:
    def function(
        residual: Tensor, x: Tensor, gate: Tensor | None = None, stored: Tensor | None = None, **others: Any
    ) -> tuple[Tensor, Tensor]:
        total = _gated_residual(residual, x, gate)
        return norm(total if stored is None else total + (stored - total).detach(), **others), total

    return Oracle(function, results=("out", "new_residual"), stored="new_residual")


_ORACLES = {
    "ada_layer_norm": Oracle(_layer_norm),
    "ada_rms_norm": Oracle(_rms_norm),
    "modulate": Oracle(_modulate),
    "gated_residual": Oracle(_gated_residual, results=("new_residual",)),
    "gated_residual_ada_layer_norm": _after_a_residual(_layer_norm),
    "gated_residual_ada_rms_norm": _after_a_residual(_rms_norm),
}


def _contiguous_eager(op: str, **arguments: Any) -> tuple[Tensor, ...]:
    """Eager's result has the strides of x. This has ours, so it pays for transposing too."""
    results = _ORACLES[op].function(**arguments)
    return tuple(result.contiguous() for result in (results if isinstance(results, tuple) else (results,)))


def _liger(op: str, x: Tensor, scale: Tensor, shift: Tensor, **affine: Tensor) -> Tensor:
    """Liger's LayerNorm has no modulation, so it does less work than we do."""
    from liger_kernel.transformers import functional

    if op == "ada_rms_norm":
        return functional.liger_modulated_rms_norm(x, affine.get("weight"), scale[:, 0], shift[:, 0], in_place=False)
    return functional.liger_layer_norm(x, scale[0, 0].to(x.dtype), shift[0, 0].to(x.dtype), _LAYER_EPS)


def _npu_gated_norm(
    op: str, residual: Tensor, x: Tensor, gate: Tensor | None, scale: Tensor | None, shift: Tensor | None, **affine: Any
) -> tuple[Tensor, Tensor]:
    update = (x if gate is None else _against(x, gate) * x).to(residual.dtype)
    if op == _GATED_NORM:
        out, total = npu_operators.add_layer_norm(residual, update, **affine, eps=_LAYER_EPS)
    else:
        out, total = npu_operators.add_rms_norm(residual, update, **affine, eps=_RMS_EPS)
    return _modulate(out, scale, shift), total


def _npu_peers(case: Case, device: torch.device) -> dict[str, Function]:
    """torch_npu has nothing that modulates, so plain PyTorch does that. Its plain layer norm is in the peer `eager`."""
    is_forward, forms = "backward" not in case.options, dict(case.operands)
    if case.op == "ada_layer_norm":
        per_sample = [forms[name] for name in ("scale", "shift") if name in forms]
        suits = len(per_sample) == 2 and not any("shared" in form or "per-position" in form for form in per_sample)
        has_peer = is_forward and suits and npu_operators.has_mindiesd(device)
        return {"mindiesd": npu_operators.MindieAdaLayerNorm(_LAYER_EPS)} if has_peer else {}
    if case.op == _GATED_NORM or (case.op == "gated_residual_ada_rms_norm" and is_forward):
        return {npu_operators.PEER: functools.partial(_npu_gated_norm, case.op)}
    if case.op.endswith("rms_norm"):
        return {npu_operators.PEER: functools.partial(_ORACLES[case.op].function, rms_norm=npu_operators.rms_norm)}
    return {}


def _other_peers(case: Case, device: torch.device) -> dict[str, Function]:
    functions: dict[str, Function] = {}
    if any("transposed" in form for _, form in case.operands) and TRANSPOSED_RESULT not in case.options:
        functions["compile-contiguous"] = functools.partial(torch.compile(_contiguous_eager, dynamic=False), case.op)
    is_plain_norm = case.op in ("ada_layer_norm", "ada_rms_norm")
    if device.type == "cuda" and is_plain_norm and importlib.util.find_spec("liger_kernel"):
        functions["liger"] = functools.partial(_liger, case.op)
    if npu_operators.can_run(device):
        functions |= _npu_peers(case, device)
    if case.op.endswith("rms_norm") and zen_operators.can_run(case, device):
        functions[zen_operators.PEER] = functools.partial(_ORACLES[case.op].function, rms_norm=zen_operators.rms_norm)
    return functions


def _operand(random: Random, shape: Shape, name: str, dtype: str, layout: str = "") -> Tensor:
    batch, seq, width = shape
    if name in ("weight", "bias") or layout == "shared":
        return random((width,), dtype)
    if layout == "per-position":
        return random((1, seq, width), dtype)
    if name not in _STREAMS:  # a chunk of one projection, as in the models
        return random((batch, seq if layout == "per-token" else 1, 6, width), dtype)[:, :, 1]
    if layout == "transposed":
        return random((batch, width, seq), dtype).transpose(1, 2)
    return random(shape, dtype)


def _operands(case: Case, random: Random) -> Tensors:
    return {name: _operand(random, case.shapes[0], name, *form.split()) for name, form in case.operands}


def _arguments(case: Case, operands: Tensors, tokens: slice) -> Arguments:
    arguments: Arguments = {name: operands.get(name) for name in OPERANDS[case.op]}
    if TRANSPOSED_RESULT in case.options:
        arguments["transposed_result"] = True
    return arguments


def _kernels(case: Case) -> list[str]:
    if "backward" not in case.options:
        return own_kernel(case)
    kernels = ["gated_residual_backward"] if "out" in case.unused else own_kernel(case)
    is_summed = any(name not in _STREAMS and "per-token" not in form for name, form in case.operands)
    return [*kernels, "column_sums"] if is_summed else kernels


def _bytes_spared(case: Case, operands: Tensors) -> int:
    sizes = {name: tensor.nbytes for name, tensor in operands.items()}
    unread = sizes.get("shift", 0) + (sizes["x"] if "residual" in sizes and "gate" not in sizes else 0)
    passed_through = 2 * sizes["residual"] if case.op == "gated_residual" else 0
    return unread + passed_through


def row_case(op: str, workload: str, shape: Sequence[int], dtype: str, modulation: str = "", **forms: str) -> Case:
    """`modulation` is the form of gate, scale and shift. `forms` replace an operand's; "" leaves it out."""
    forms = {"x": dtype, "residual": dtype} | dict.fromkeys(("gate", "scale", "shift"), modulation or dtype) | forms
    return Case(op, workload, (tuple(shape),), tuple((name, forms[name]) for name in OPERANDS[op] if forms.get(name)))


def _cases_at(workload: str, shape: Shape, dtype: str, with_unused: bool) -> list[Case]:
    """A model uses only one kind of norm."""
    other_norm = "layer_norm" if workload == "ltx" else "rms_norm"
    affine = {"weight": dtype, "bias": dtype} if workload == "cogvideox" else {}
    ops = [op for op in OPERANDS if with_unused or not op.endswith(other_norm)]
    return with_backward([row_case(op, workload, shape, dtype, _MODULATION.get(workload, ""), **affine) for op in ops])


def transposed_result_cases(workload: str, shape: Sequence[int]) -> list[Case]:
    """Their streams all lie as the result does, or some do, or none."""
    cases = [
        row_case("modulate", workload, shape, "bfloat16", x="bfloat16 transposed"),
        row_case("modulate", workload, shape, "float32", "float32 per-token", x="float32 transposed", shift=""),
        row_case("gated_residual", workload, shape, "bfloat16", residual="bfloat16 transposed"),
        row_case("gated_residual", workload, shape, "float16"),
    ]
    return [case.having(TRANSPOSED_RESULT) for case in cases]


def _option_cases() -> list[Case]:
    affine = {"weight": "float32", "bias": "float32"}
    cases = [
        *[row_case(op, "per-token", _SHAPE, "float32", "float32 per-token", **affine) for op in OPERANDS],
        row_case(_GATED_NORM, "per-token", _WIDE, "float32", "float32 per-token", **affine),
        row_case(_GATED_NORM, "per-token-scale", _SHAPE, "float16", scale="float16 per-token", **affine),
        row_case(_GATED_NORM, "per-token-shift", _SHAPE, "bfloat16", shift="bfloat16 per-token"),
        row_case(_GATED_NORM, "float32-residual", _SHAPE, "bfloat16", residual="float32"),
        row_case(_GATED_NORM, "no-gate", _SHAPE, "bfloat16", "float32", gate=""),
        row_case(_GATED_NORM, "no-modulation", _SHAPE, "bfloat16", scale="", shift="", **affine),
        row_case("gated_residual_ada_rms_norm", "bare", _SHAPE, "float16", gate="", scale="", shift=""),
        row_case("ada_layer_norm", "shared", _SHAPE, "bfloat16", "bfloat16 shared", bias="bfloat16"),
        row_case("ada_rms_norm", "no-shift", _SHAPE, "bfloat16", shift=""),
        row_case("modulate", "no-scale", _SHAPE, "bfloat16", scale=""),
        row_case("modulate", "no-shift", _SHAPE, "float16", shift=""),
        row_case("modulate", "bare", _SHAPE, "float32", scale="", shift=""),
        row_case("ada_layer_norm", "transposed", (32, 256, 1152), "bfloat16", x="bfloat16 transposed"),
        row_case("gated_residual", "transposed", _SHAPE, "bfloat16", residual="bfloat16 transposed"),
    ]
    frozen = [
        row_case(op, "frozen", _SHAPE, "bfloat16").having("backward", "frozen") for op in ("modulate", _GATED_NORM)
    ]
    return [
        *_in_every_dtype("dtypes", _SHAPE),
        *with_backward(cases),
        *frozen,
        *transposed_result_cases("layouts", (32, 256, 1152)),
    ]


def _edge_cases() -> list[Case]:
    shapes = {
        "ones": (1, 1, 1),
        "H=1": (3, 5, 1),  # so a row stride of 1
        "S=1": (3, 1, 64),
        "H=2": (1, 7, 2),
        "odd-H": (2, 100, 1031),
        "one-wide-row": (1, 1, 48000),
        "69888-rows": (1, 69888, 64),
        "past-2^31": (6, 75600, 5120),
        "huge-stride": (2, 430000, 5120),
    }
    rows = [row_case(op, name, shape, "bfloat16") for name, shape in shapes.items() for op in ("modulate", _GATED_NORM)]
    rows += [row_case(op, "H=48000", _WIDE, "bfloat16", weight="bfloat16") for op in OPERANDS]
    rows += [row_case(op, "misaligned", _SHAPE, "bfloat16").having("misaligned") for op in ("modulate", _GATED_NORM)]
    return with_backward(rows)


def _in_every_dtype(workload: str, shape: Sequence[int]) -> list[Case]:
    return with_backward(
        [row_case(op, workload, shape, dtype, weight=dtype, bias=dtype) for op in OPERANDS for dtype in FLOATS]
    )


def _emulated_cases() -> list[Case]:
    """A backward's case runs the forward too, but judges only the gradients."""
    both_ways = [
        *[row_case(op, "dit-xl", (2, 19, 1152), "bfloat16") for op in OPERANDS],
        *[
            row_case(op, "transposed", (2, 37, 80), "bfloat16", **{names[0]: "bfloat16 transposed"})
            for op, names in OPERANDS.items()
        ],
        row_case(_GATED_NORM, "odd", (2, 5, 1031), "float32", weight="float32", bias="float32"),
        row_case(_GATED_NORM, "misaligned", (2, 19, 64), "float16").having("misaligned"),
    ]
    return [
        *both_ways,
        *[case.having("backward") for case in both_ways],
        *transposed_result_cases("whole-vectors", (2, 272, 41)),
        *transposed_result_cases("odd", (2, 37, 80)),
        row_case("ada_layer_norm", "far-too-wide", (1, 3, 20000), "bfloat16"),
        *with_backward([row_case(op, "too-wide", (1, 3, 8250), "bfloat16") for op in ROW_NORMS]),
    ]


def _recorded(call: Call) -> list[Case]:
    op, shape, operands = call["op"], call["shape"], call["operands"]
    unused = names_in(call, "unused", ["new_residual"]) if "frozen" in call else ()
    if unused and op == "gated_residual":
        raise ValueError("it is a backward with nothing to compute")
    if "frozen" in call and op == "gated_residual" and "gate" not in operands:
        op, unused = _GATED_NORM, ("out",)  # the one way to that launch
    names = OPERANDS[op]
    required = {name for name in names if name in _STREAMS or op == "gated_residual"}
    if not required <= set(operands) <= set(names):
        raise ValueError(f"the operands are {', '.join(operands)}; expected {', '.join(names)}")
    ordered = tuple((name, form_in(operands, name, FLOATS, _LAYOUTS)) for name in names if name in operands)
    options = names_in(call, "options", [] if op in ROW_NORMS else [TRANSPOSED_RESULT])
    return as_recorded(Case(op, label_of(shape), (tuple(shape),), ordered, options, unused=unused), call)


FAMILY = RowFamily(
    oracles=_ORACLES,
    operands=_operands,
    arguments=_arguments,
    streams=_STREAMS,
    kernels=_kernels,
    bytes_spared=_bytes_spared,
    other_peers=_other_peers,
    workloads=ROW_SHAPES,
    first_workloads=("flux1", "dit-xl", "ltx", "wan-1.3b", "wan-14b", "flux2"),  # only ltx has the RMS norms
    cases_at=_cases_at,
    checked=[*_in_every_dtype("small", (2, 37, 1152)), *transposed_result_cases("small", (2, 37, 1152))],
    audited=[*_option_cases(), *_edge_cases()],
    emulated=_emulated_cases(),
    recorded=_recorded,
    headlines=dict.fromkeys(ROW_NORMS, "norms"),
)
