"""Every jit function of every registered kernel, with an H100's configs.

A new list operator, or a new entry of `adam_variants`, is here without an edit. Any other kernel needs a case.
"""

import dataclasses

import pytest
import torch
from fused_ops_autotune.cases.catalog import (
    LIST_OPS,
    adam_case,
    adam_variants,
    build,
    dtypes_of,
    list_case,
    row_case,
)
from fused_ops_autotune.compilers.jobs import jobs_of
from support import observed

import fused_ops
from fused_ops.ops.rows.operators import OPERATORS
from fused_ops.runtime import scope
from fused_ops.runtime.specs import KERNELS
from ptx.h100 import H100

FEW_CORES = dataclasses.replace(H100, cores=2)  # so that programs loop on small input as they do on large
SIZES = [(20000,), (0,), (24,), (1031,)]  # several chunks, whole and partial blocks, and nothing
GATED_NORMS = ["gated_residual_ada_layer_norm", "gated_residual_ada_rms_norm"]
# Row kernels all declare both functions. This one neither sums a row nor reads x, so no call makes it loop.
NEVER_PLANNED = {("gated_residual_backward", "looping_backward")}


def transposed(op):
    lead = OPERATORS[op].labels["x"]
    return row_case(op, "transposed", (2, 37, 80), "bfloat16", **{lead: "bfloat16 transposed"})


# A backward's case runs the forward too, but judges only the gradients.
ROW_CASES = [
    *[row_case(op, "dit-xl", (2, 19, 1152), "bfloat16") for op in OPERATORS],
    *map(transposed, OPERATORS),
    row_case(GATED_NORMS[0], "odd", (2, 5, 1031), "float32", weight="float32", bias="float32"),
    row_case(GATED_NORMS[0], "misaligned", (2, 19, 64), "float16").having("misaligned"),
]
CASES = [
    *ROW_CASES,
    *[case.having("backward") for case in ROW_CASES],
    row_case("ada_layer_norm", "too-wide", (1, 3, 20000), "bfloat16"),
    # Their backward reads the stored sum, which is never transposed.
    *[row_case(op, "too-wide", (1, 3, 8250), "bfloat16").having("backward") for op in GATED_NORMS],
    *[list_case(op, "small", SIZES, "bfloat16") for op in LIST_OPS],
    *[list_case("foreach_addcmul_", "small", SIZES, dtype) for dtype in dtypes_of("foreach_addcmul_")],
    list_case("foreach_addcmul", "misaligned", SIZES, "bfloat16").having("misaligned"),
    *adam_variants("small", SIZES),
    adam_case("misaligned", SIZES, "bfloat16", "stochastic", "misaligned"),
]


def functions_in(launches):
    return {(plan.configured.kernel.name, plan.call.function.name) for plan, _ in launches}


def test_the_cases_reach_every_function_of_every_kernel():
    reached = set().union(*(functions_in(jobs_of(case, FEW_CORES)) for case in CASES))
    declared = {(name, function.name) for name, kernel in KERNELS.items() for function in kernel.functions}
    assert reached == declared - NEVER_PLANNED


@pytest.mark.parametrize("case", dict.fromkeys(CASES), ids=str)
def test_accuracy(driver, case):
    """With exact results from the approximate instructions, and with results that are off by two units."""
    for driver.approx_ulps in (0, 2):
        driver.launches.clear()
        with scope.planning_for(FEW_CORES), observed() as seen:
            verdicts = build(case, torch.device("cpu")).verdicts()
        assert all(verdict.passed for verdict in verdicts), (driver.approx_ulps, verdicts)
        assert [launch.name for launch in driver.launches] == [plan.call.function.name for plan, _ in seen]
        assert functions_in(seen) >= functions_in(jobs_of(case, FEW_CORES))


def test_offsets_past_2_to_the_31(driver):
    """The storage is mapped lazily, so only the pages that are touched exist."""
    torch.use_deterministic_algorithms(False)
    storage = torch.empty(2**32 + 64, dtype=torch.bfloat16)
    for strides in [(2**31 - 16, 16, 1), (16, 2**30, 1)]:
        x = storage.as_strided((3, 3, 16), strides).copy_(torch.randn(3, 3, 16))
        with fused_ops.record_launches() as launches:
            assert torch.equal(fused_ops.modulate(x, torch.ones(16)), x * 2)
        assert launches[0].workspace_bytes == 0
    assert len(driver.launches) == 2
