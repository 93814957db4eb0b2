"""Every row operator at the workloads' widths, with an H100's configs."""

import pytest
from emulation.workloads import check_workload
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.catalog import ROW_FAMILIES

from ptx.h100 import H100

# A backward's case runs the forward too, but not the binary that inference gets, which stores no statistics.
CASES = [
    case
    for family in ROW_FAMILIES
    for name in family.workloads
    for op in family.ops
    for case in workloads.select(op, name)
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_workload(driver, case):
    check_workload(case, H100, driver)
