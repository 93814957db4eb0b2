"""Cases of `dequantize`.

A shape of `(B, S, K)` stands for a weight of `B * S` rows. A case's dtype is the result's. Its settings are the sides
of the block that one scale serves, where 0 stands for the weight's own.
"""

from collections.abc import Sequence

import torch
from fused_ops_autotune.cases import npu_operators
from fused_ops_autotune.cases.base import DTYPES, FLOATS, Case, label_of
from fused_ops_autotune.cases.family import Call, form_in
from fused_ops_autotune.cases.rows import Arguments, Function, Oracle, Random, RowFamily, Shape, Tensors
from torch import Tensor

from fused_ops.sizes import ceil_div

_E4M3, _E5M2 = "float8_e4m3fn", "float8_e5m2"
_CODINGS = (_E4M3, _E5M2, "int8")
_SHAPES: dict[str, Shape] = {"flux1": (1, 3072, 3072), "flux1-mlp": (1, 12288, 3072)}
_SMALL = 1, 130, 1160
_BLOCKS = {"tensor": (0, 0), "rows": (1, 0), "columns": (0, 1), "groups": (1, 64), "blocks": (128, 128)}


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Other devices may have no cast from float8, so the host does it for them."""
    if weight.device.type in ("cpu", "cuda", "meta") or weight.dtype == torch.int8:
        return weight.to(dtype)
    return weight.view(torch.int8).cpu().view(weight.dtype).to(dtype).to(weight.device)


def _dequantize(
    weight: Tensor, scale: Tensor | None = None, *, dtype: torch.dtype, block: Sequence[int] | None = None
) -> Tensor:
    values = _cast(weight, dtype)
    if scale is None:
        return values
    if block is None:
        return values * scale.to(dtype)
    (height, width), (rows, columns) = weight.shape, block
    if height % rows or width % columns:
        return values * scale.to(dtype).repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:height, :width]
    blocks = values.reshape(height // rows, rows, width // columns, columns)
    return (blocks * scale.to(dtype)[:, None, :, None]).reshape(height, width)


def _weight_shape(case: Case) -> tuple[int, int]:
    batch, seq, width = case.shapes[0]
    return batch * seq, width


def _block(case: Case) -> tuple[int, int]:
    (height, width), settings = _weight_shape(case), dict(case.settings)
    return settings["rows"] or height, settings["columns"] or width


def _operands(case: Case, random: Random) -> Tensors:
    """The weight is held as bytes, which every device can copy. All are finite, and small enough for float16."""
    (height, width), forms = _weight_shape(case), dict(case.operands)
    codes = random((ceil_div(height * width, 4),), "int32").view(torch.int8)[: height * width].view(height, width)
    if forms["weight"] != "int8":
        codes &= ~0x10
    if "scale" not in forms:
        return {"weight": codes}
    rows, columns = _block(case)
    return {"weight": codes, "scale": random((ceil_div(height, rows), ceil_div(width, columns)), forms["scale"])}


def _arguments(case: Case, operands: Tensors, tokens: slice) -> Arguments:
    weight = operands["weight"].to(torch.int8).view(getattr(torch, dict(case.operands)["weight"]))
    has_blocks = any(side for _, side in case.settings)
    return {**operands, "weight": weight, "dtype": DTYPES[case.dtype], "block": _block(case) if has_blocks else None}


def _other_peers(case: Case, device: torch.device) -> dict[str, Function]:
    suits = "int8" in case.options and {"tensor", "columns"} & set(case.options) and case.dtype != "float32"
    return {npu_operators.PEER: npu_operators.dequantize} if suits and npu_operators.can_run(device) else {}


def dequantize_case(
    workload: str, shape: Sequence[int], dtype: str, coding: str, block: Sequence[int], scale: str
) -> Case:
    """`scale` is that operand's dtype, or is empty if there is none."""
    operands = (("out", dtype), ("weight", coding), *([("scale", scale)] if scale else []))
    layout = next((name for name, sides in _BLOCKS.items() if sides == tuple(block)), label_of(block))
    options = (coding.removeprefix("float8_"), layout if scale else "unscaled")
    return Case(
        "dequantize", workload, (tuple(shape),), operands, options, settings=(("rows", block[0]), ("columns", block[1]))
    )


def _cases_at(workload: str, shape: Shape, dtype: str, with_unused: bool) -> list[Case]:
    """A shape of the user's is that of a stream, unless this operator is named."""
    if workload not in _SHAPES and not with_unused:
        return []
    return [
        dequantize_case(workload, shape, dtype, _E4M3, _BLOCKS[name], "float32")
        for name in ("tensor", "groups", "blocks")
    ]


def _every_layout(workload: str, shape: Shape) -> list[Case]:
    """Between them, these have every coding, dtype and kind of scale."""
    return [
        dequantize_case(workload, shape, "bfloat16", _E4M3, _BLOCKS["blocks"], "float32"),
        dequantize_case(workload, shape, "bfloat16", _E5M2, _BLOCKS["rows"], "float16"),
        dequantize_case(workload, shape, "float16", _E5M2, _BLOCKS["tensor"], ""),
        dequantize_case(workload, shape, "float32", _E4M3, _BLOCKS["columns"], "float32"),
        dequantize_case(workload, shape, "float32", "int8", _BLOCKS["groups"], "bfloat16"),
    ]


def _recorded(call: Call) -> list[Case]:
    shape, operands, block = call["shape"], call["operands"], call["block"]
    if not operands.keys() <= {"out", "weight", "scale"}:
        raise ValueError(f"the operands are {', '.join(operands)}; expected out, weight, scale")
    if (
        not isinstance(block, list)
        or len(block) != 2
        or not all(type(side) is int and 0 <= side < 2**63 for side in block)
    ):
        raise ValueError(f"block is {block!r}; expected two sizes")
    dtype, coding = form_in(operands, "out", FLOATS), form_in(operands, "weight", _CODINGS)
    if "scale" not in operands:
        return [dequantize_case(label_of(shape), shape, dtype, coding, _BLOCKS["tensor"], "")]
    return [dequantize_case(label_of(shape), shape, dtype, coding, block, form_in(operands, "scale", FLOATS))]


FAMILY = RowFamily(
    oracles={"dequantize": Oracle(_dequantize)},
    operands=_operands,
    arguments=_arguments,
    other_peers=_other_peers,
    kernels=lambda case: ["dequantize"],
    streams=("weight",),
    constants=("weight", "scale"),
    workloads=_SHAPES,
    cases_at=_cases_at,
    checked=[
        *(
            dequantize_case("small", _SMALL, dtype, _E4M3, _BLOCKS["blocks"], "float32")
            for dtype in ("float32", "float16")
        ),
        *_every_layout("small", _SMALL),
    ],
    audited=[
        *_every_layout("layouts", (1, 200, 3420)),
        dequantize_case("ones", (1, 1, 1), "bfloat16", _E4M3, _BLOCKS["tensor"], "bfloat16"),
        dequantize_case("narrow", (1, 130, 200), "bfloat16", _E4M3, _BLOCKS["groups"], "float32"),
        dequantize_case("past-2^31", (1, 2**18, 13824), "bfloat16", _E4M3, (512, 512), "float32"),
    ],
    emulated=_every_layout("small", (1, 19, 1160)),
    recorded=_recorded,
    headlines={"dequantize": "dequantize"},
)
