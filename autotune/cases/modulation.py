"""Cases of the adaptive norms, modulation and gated residuals.

The layouts are "transposed", "per-token", "shared", and "per-position", which is per token and shared by the samples.
"""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from fused_ops_autotune.cases.base import FLOATS, Case, Trial, with_backward
from fused_ops_autotune.cases.family import Call, form_in, names_in
from fused_ops_autotune.cases.rows import RowFamily, RowTrial, Tensors
from torch import Tensor

import fused_ops
from fused_ops.ops.modulation.operators import GATED_RESIDUAL, OPERATORS, TRANSPOSED_RESULT
from fused_ops.rows.reductions import COLUMN_SUMS
from fused_ops.runtime.specs import AnyKernel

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
ROW_NORMS = tuple(name for name, operator in OPERATORS.items() if operator.norm)
_LAYOUTS = ("transposed", "per-token", "per-position", "shared")
_SHAPE = (2, 100, 1152)
_WIDE = (2, 100, 48000)
_GATED_NORM = "gated_residual_ada_layer_norm"


def eager(op: str, transposed_result: bool = False, **given: Tensor) -> Tensors:
    """Computes the expression that a model would have, on operands that broadcast against x. It keeps x's strides."""
    x, results = given["x"], {}
    if "residual" in given:
        x = given["residual"] + (given["gate"] * x if "gate" in given else x)
        if "stored" in given:  # the oracle normalises the sum as it was stored
            results["new_residual"], x = x, x + (given["stored"] - x).detach()
        else:
            results["new_residual"] = x = x.to(given["residual"].dtype)
        if op == "gated_residual":
            return results
    dtype = x.dtype
    weight, bias = (given[name].to(dtype) if name in given else None for name in ("weight", "bias"))
    if op in ("ada_layer_norm", "gated_residual_ada_layer_norm"):
        x = F.layer_norm(x, x.shape[-1:], weight, bias, 1e-5)
    elif op in ("ada_rms_norm", "gated_residual_ada_rms_norm"):
        x = F.rms_norm(x, x.shape[-1:], weight, 1e-6)
    if "scale" in given:
        x = x * (1 + given["scale"])
    if "shift" in given:
        x = x + given["shift"]
    return {"out": x.to(dtype), **results}


def ours(op: str, **given: Any) -> Tensors:
    operator = OPERATORS[op]
    absent = {operator.labels[name]: None for name in operator.arguments}
    results = getattr(fused_ops, op)(**absent | given)
    if isinstance(results, Tensor):
        return {"new_residual" if op == "gated_residual" else "out": results}
    return dict(zip(("out", "new_residual"), results, strict=True))


def _contiguous_eager(op: str, **given: Any) -> Tensors:
    """Eager's result has the strides of x. This has ours, so it pays for transposing too."""
    return {name: result.contiguous() for name, result in eager(op, **given).items()}


def _liger(op: str, x: Tensor, scale: Tensor, shift: Tensor, **affine: Tensor) -> Tensors:
    """Liger's LayerNorm has no modulation, so it does less work than we do."""
    from liger_kernel.transformers import functional

    if op == "ada_rms_norm":
        operands = x, affine.get("weight"), scale[:, 0], shift[:, 0]
        return {"out": functional.liger_modulated_rms_norm(*operands, in_place=False)}
    return {"out": functional.liger_layer_norm(x, scale[0, 0].to(x.dtype), shift[0, 0].to(x.dtype), 1e-5)}


def _mindiesd(op: str, x: Tensor, scale: Tensor, shift: Tensor, **affine: Tensor) -> Tensors:
    importlib.import_module("mindiesd")
    results = torch.ops.mindiesd.adaln_v2(x, scale, shift, affine.get("weight"), affine.get("bias"), 1e-5)
    return {"out": results[0]}


class ModulationTrial(RowTrial):
    eager, ours = staticmethod(eager), staticmethod(ours)
    streams = ("x", "residual")

    def __init__(self, case: Case, device: torch.device) -> None:
        names = [] if case.op == "gated_residual" else ["out"]
        if "residual" in dict(case.operands):
            names.append("new_residual")
        super().__init__(case, device, dict.fromkeys(names, case.shapes[0]))
        if self.backward:
            sizes = {name: tensor.nbytes for name, tensor in self.given.items()}
            unread = sizes.get("shift", 0) + (sizes["x"] if "residual" in sizes and "gate" not in sizes else 0)
            passed_through = 2 * sizes["residual"] if case.op == "gated_residual" else 0
            self.bytes_moved -= unread + passed_through

    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        if "backward" not in case.options:
            return [OPERATORS[case.op].forward_kernel]
        operator = GATED_RESIDUAL if "out" in case.unused else OPERATORS[case.op]
        if all(name in ("x", "residual") or "per-token" in form for name, form in case.operands):
            return [operator.backward_kernel]
        return [operator.backward_kernel, COLUMN_SUMS]

    def _operand(self, name: str, dtype: str, layout: str = "") -> Tensor:
        batch, seq, width = self.case.shapes[0]
        if name in ("weight", "bias") or layout == "shared":
            return self.random((width,), dtype)
        if layout == "per-position":
            return self.random((1, seq, width), dtype)
        if name not in ("x", "residual"):  # a chunk of one projection, as in the models
            return self.random((batch, seq if layout == "per-token" else 1, 6, width), dtype)[:, :, 1]
        if layout == "transposed":
            return self.random((batch, width, seq), dtype).transpose(1, 2)
        return self.random((batch, seq, width), dtype)

    def operands(self) -> Tensors:
        return {name: self._operand(name, *form.split()) for name, form in self.case.operands}

    def keywords(self, rows: slice) -> dict[str, Any]:
        layout = {"transposed_result": True} if TRANSPOSED_RESULT in self.case.options else {}
        return {"op": self.case.op, **layout}

    def stored(self, results: Tensors) -> Tensor | None:
        if "residual" not in self.given:
            return None
        with torch.no_grad():
            return (ours(self.case.op, **self.given) if self.backward else results)["new_residual"]

    def other_peers(self) -> dict[str, Callable[..., Tensors]]:
        functions: dict[str, Callable[..., Tensors]] = {}
        if any("transposed" in form for _, form in self.case.operands) and TRANSPOSED_RESULT not in self.case.options:
            functions["compile-contiguous"] = torch.compile(_contiguous_eager, dynamic=False)
        is_plain_norm = self.case.op in ("ada_layer_norm", "ada_rms_norm")
        if self.device.type == "cuda" and is_plain_norm and importlib.util.find_spec("liger_kernel"):
            functions["liger"] = _liger
        is_adaln = self.case.op == "ada_layer_norm" and not self.backward
        if self.device.type == "npu" and is_adaln and importlib.util.find_spec("mindiesd"):
            functions["mindiesd"] = _mindiesd
        return functions


def row_case(op: str, workload: str, shape: Sequence[int], dtype: str, modulation: str = "", **forms: str) -> Case:
    """`modulation` is the form of gate, scale and shift. `forms` replace an operand's; "" leaves it out."""
    operator = OPERATORS[op]
    defaults = {"x": dtype, "residual": dtype} | dict.fromkeys(("gate", "scale", "shift"), modulation or dtype) | forms
    names = [operator.labels[name] for name in operator.arguments]
    return Case(op, workload, (tuple(shape),), tuple((name, defaults[name]) for name in names if defaults.get(name)))


def _row_cases(workload: str, shape: Sequence[int], dtype: str, all_ops: bool) -> list[Case]:
    """A model has one kind of norm, so unless `all_ops` the other kind is left out."""
    other_norm = "layer" if workload == "ltx" else "rms"
    affine = {"weight": dtype, "bias": dtype} if workload == "cogvideox" else {}
    ops = [op for op, operator in OPERATORS.items() if all_ops or operator.norm != other_norm]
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
        *[row_case(op, "per-token", _SHAPE, "float32", "float32 per-token", **affine) for op in OPERATORS],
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
    rows += [row_case(op, "H=48000", _WIDE, "bfloat16", weight="bfloat16") for op in OPERATORS]
    rows += [row_case(op, "misaligned", _SHAPE, "bfloat16").having("misaligned") for op in ("modulate", _GATED_NORM)]
    return with_backward(rows)


def _in_every_dtype(workload: str, shape: Sequence[int]) -> list[Case]:
    return with_backward(
        [row_case(op, workload, shape, dtype, weight=dtype, bias=dtype) for op in OPERATORS for dtype in FLOATS]
    )


class ModulationFamily(RowFamily):
    ops = tuple(OPERATORS)
    workloads = ROW_SHAPES
    first_workloads = ("flux1", "dit-xl", "ltx", "wan-1.3b", "wan-14b", "flux2")  # only ltx has the RMS norms

    def trial_type(self, op: str) -> type[Trial]:
        return ModulationTrial

    def workload_cases(self, workload: str, dtype: str | None, all_ops: bool, whole: bool) -> list[Case]:
        return _row_cases(workload, ROW_SHAPES[workload], dtype or "bfloat16", all_ops)

    def shape_cases(self, sizes: tuple[int, ...], op: str | None, dtype: str | None) -> list[Case]:
        if len(sizes) != 3:
            return []
        return _row_cases(self.describe_shape(sizes), sizes, dtype or "bfloat16", all_ops=op is not None)

    def small_cases(self) -> list[Case]:
        return [*_in_every_dtype("small", (2, 37, 1152)), *transposed_result_cases("small", (2, 37, 1152))]

    def audit_cases(self) -> list[Case]:
        return [*_option_cases(), *_edge_cases()]

    def headline(self, op: str) -> str | None:
        return "norms" if op in ROW_NORMS else None

    def recorded_cases(self, call: Call) -> list[Case]:
        op, shape, operands = call["op"], call["shape"], call["operands"]
        unused = names_in(call, "unused", ["new_residual"]) if "frozen" in call else ()
        if unused and op == "gated_residual":
            raise ValueError("it is a backward with nothing to compute")
        if "frozen" in call and op == "gated_residual" and "gate" not in operands:
            op, unused = "gated_residual_ada_layer_norm", ("out",)  # the one way to that launch
        operator = OPERATORS[op]
        names = [operator.labels[name] for name in operator.arguments]
        if not {operator.labels[name] for name in operator.required} <= set(operands) <= set(names):
            raise ValueError(f"the operands are {', '.join(operands)}; expected {', '.join(names)}")
        ordered = tuple((name, form_in(operands, name, FLOATS, _LAYOUTS)) for name in names if name in operands)
        options = names_in(call, "options", [] if operator.norm else [TRANSPOSED_RESULT])
        case = Case(op, self.describe_shape(shape), (tuple(shape),), ordered, options, unused=unused)
        return self.as_recorded(case, call)
