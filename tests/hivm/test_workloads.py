"""Every workload, with its shipped tiles: the rows at their real widths, and the lists."""

import pytest
from emulation.workloads import check_workload

from hivm.atlas import ATLAS
from hivm.shipped import WORKLOADS


@pytest.mark.parametrize("case", WORKLOADS, ids=str)
def test_workload(driver, case):
    check_workload(case, ATLAS, driver)
