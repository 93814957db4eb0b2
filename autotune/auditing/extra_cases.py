"""What the audit compiles besides the workloads: every dtype, every option that changes the code, and the edges."""

from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import adam_case, list_case, row_case, small_cases, with_backward

from fused_ops.ops.rows.operators import OPERATORS

_SHAPE = (2, 100, 1152)
_WIDE = (2, 100, 48000)
_GATED_NORM = "gated_residual_ada_layer_norm"


def option_cases() -> list[Case]:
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
    sizes = [(1152, 4), (77,), (0,)]
    heaviest = adam_case("heaviest", sizes, "float32", "ema", "clip", "l2", moments="int8")
    return [*small_cases(_SHAPE, sizes, "dtypes"), *with_backward(cases), *frozen, heaviest]


def edge_cases() -> list[Case]:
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
    lists = []
    for name, sizes in {"ones": [(1,)], "past-2^31": [(2**31 + 8,)], "misaligned": [(4096,), (7,)]}.items():
        options = ["misaligned"] if name == "misaligned" else []
        lists += [
            list_case(op, name, sizes, "bfloat16").having(*options)
            for op in ("foreach_addcmul_", "accumulate", "foreach_norm")
        ]
        lists.append(adam_case(name, sizes, "bfloat16", "stochastic", "clip", *options))
        lists.append(adam_case(name, sizes, "bfloat16", "stochastic", *options, moments="int8"))
    return [*with_backward(rows), *lists]
