"""Small cases that reach every jit function of every registered kernel.

A new list operator or update rule, or a new entry of `adam_variants`, is here without an edit.
Any other kernel needs a case.
"""

from fused_ops_autotune.cases import norm_rope
from fused_ops_autotune.cases.adam_cases import adam_case, adam_variants
from fused_ops_autotune.cases.base import with_backward
from fused_ops_autotune.cases.gated_activation import gated_case
from fused_ops_autotune.cases.gelu_tanh import gelu_case
from fused_ops_autotune.cases.lists import LIST_OPS, RULE_SHAPES, dtypes_of, list_case
from fused_ops_autotune.cases.modulation import ROW_NORMS, row_case, transposed_result_cases
from fused_ops_autotune.cases.rules import rule_variants
from fused_ops_autotune.compilers.jobs import jobs_of

from fused_ops import backends
from fused_ops.ops.activations.gated_activation import ACTIVATIONS
from fused_ops.ops.modulation.operators import OPERATORS
from fused_ops.runtime.specs import KERNELS

SIZES = [(20000,), (0,), (24,), (1031,)]  # several chunks, whole and partial blocks, and nothing
GATED_NORM = "gated_residual_ada_layer_norm"


def transposed(op):
    lead = OPERATORS[op].labels["x"]
    return row_case(op, "transposed", (2, 37, 80), "bfloat16", **{lead: "bfloat16 transposed"})


# A backward's case runs the forward too, but judges only the gradients.
ROW_CASES = [
    *[row_case(op, "dit-xl", (2, 19, 1152), "bfloat16") for op in OPERATORS],
    *map(transposed, OPERATORS),
    row_case(GATED_NORM, "odd", (2, 5, 1031), "float32", weight="float32", bias="float32"),
    row_case(GATED_NORM, "misaligned", (2, 19, 64), "float16").having("misaligned"),
]
CASES = [
    *ROW_CASES,
    *[case.having("backward") for case in ROW_CASES],
    *transposed_result_cases("whole-vectors", (2, 272, 41)),
    *transposed_result_cases("odd", (2, 37, 80)),
    row_case("ada_layer_norm", "far-too-wide", (1, 3, 20000), "bfloat16"),
    *with_backward([row_case(op, "too-wide", (1, 3, 8250), "bfloat16") for op in ROW_NORMS]),
    *norm_rope.variants("small"),
    *with_backward([gated_case("small", (2, 19, 1160), "bfloat16", activation) for activation in ACTIVATIONS]),
    *with_backward([gelu_case("small", (2, 19, 1160), "bfloat16")]),
    *with_backward([gelu_case("small", (2, 19, 1160), "bfloat16").having("joined")]),
    *[list_case(op, "small", SIZES, "bfloat16") for op in LIST_OPS],
    *[list_case("foreach_addcmul_", "small", SIZES, dtype) for dtype in dtypes_of("foreach_addcmul_")],
    list_case("foreach_addcmul", "misaligned", SIZES, "bfloat16").having("misaligned"),
    *adam_variants("small", SIZES),
    *rule_variants("small", RULE_SHAPES),
    adam_case("misaligned", SIZES, "bfloat16", "stochastic", "misaligned"),
]


def functions_in(launches):
    return {(plan.kernel.name, plan.call.function.name) for plan, _ in launches}


def unreached(target):
    """Returns each kernel and jit function that none of the cases launches on the target."""
    reached = set().union(*(functions_in(jobs_of(case, target)) for case in CASES))
    serving = {
        (name, one.name) for name, kernel in KERNELS.items() for one in kernel.functions_for(backends.of(target))
    }
    return serving - reached
