"""Every jit function of every registered kernel, with an H100's configs."""

import dataclasses

import pytest
import torch
from emulation.cases import CASES, functions_in, unreached
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.compilers.jobs import jobs_of
from support import observed

from fused_ops.runtime import scope
from ptx.h100 import H100

FEW_CORES = dataclasses.replace(H100, cores=2)  # so that programs loop on small input as they do on large


def test_the_cases_reach_every_function_of_every_kernel():
    """Row kernels all declare both functions. This one neither sums a row nor reads x, so no call makes it loop."""
    assert unreached(FEW_CORES) == {("gated_residual_backward", "looping_backward")}


@pytest.mark.parametrize("case", dict.fromkeys(CASES), ids=str)
def test_accuracy(driver, case):
    """The approximate instructions give exact results, and then results that are off by two in the last place."""
    for driver.approx_ulps in (0, 2):
        driver.launches.clear()
        with scope.planning_for(FEW_CORES), observed() as seen:
            verdicts = build(case, torch.device("cpu")).verdicts()
        assert all(verdict.passed for verdict in verdicts), (driver.approx_ulps, verdicts)
        assert [launch.name for launch in driver.launches] == [plan.call.function.name for plan, _ in seen]
        assert functions_in(seen) >= functions_in(jobs_of(case, FEW_CORES))
