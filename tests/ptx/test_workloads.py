"""Every row operator at the workloads' widths, with an H100's configs."""

import pytest
from emulation.workloads import check_workload
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.modulation import ROW_SHAPES

from fused_ops.ops.modulation.operators import OPERATORS
from ptx.h100 import H100

# A backward's case runs the forward too, but not the binary that inference gets, which stores no statistics.
CASES = [case for name in ROW_SHAPES for op in OPERATORS for case in workloads.select(op, name)]
CASES += [case for op in ("norm_rope", "gated_activation", "gelu_tanh") for case in workloads.select(op)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_workload(driver, case):
    check_workload(case, H100, driver)
