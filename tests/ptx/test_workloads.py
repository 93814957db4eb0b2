"""Every row operator at the workloads' widths, running the very binaries that the full-size workloads get.

The heuristics look at B and S too. So each case is planned at full size, and its configs are then imposed on a few
rows, for an H100 with so few cores that programs loop over them as they do at full size.
"""

import contextlib
import dataclasses
import itertools
from typing import NamedTuple

import pytest
import torch
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.compilers.jobs import jobs_of
from support import observed

import fused_ops
from fused_ops.ops.rows.operators import OPERATORS
from fused_ops.runtime import scope
from fused_ops.sizes import ceil_div
from ptx.h100 import H100

# A backward's case runs the forward too, but not the binary that inference gets, which stores no statistics.
CASES = [case for name in workloads.ROW_SHAPES for op in OPERATORS for case in workloads.select(op, name)]
_CORES = (1, 2, 4, 8, 16, 32)
_ROWS = (3, 7, 13, 23, 37, 67, 131, 263)  # primes, so that the last tile and the last chunk are partial


class Repeats(NamedTuple):
    """Counted only as far as more would show something new."""

    tiles_of_a_chunk: int  # four fill and drain a pipeline of three stages
    chunks_of_a_sample: int
    chunks_of_a_program: int

    @classmethod
    def of(cls, plan):
        call = plan.call
        chunks = call.arguments["chunks"]
        tiles = ceil_div(ceil_div(plan.configured.problem.seq, chunks), call.config.block_rows)
        return cls(
            tiles_of_a_chunk=min(tiles, 4),
            chunks_of_a_sample=min(chunks, 2),
            chunks_of_a_program=min(ceil_div(call.arguments["units"], call.grid[0]), 2),
        )

    def cover(self, other):
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


def row_plans(launches):
    return [plan for plan, _ in launches if plan.configured.kernel.name != "column_sums"]


@contextlib.contextmanager
def configs_of(launches):
    with contextlib.ExitStack() as stack:
        for plan, _ in launches:
            stack.enter_context(fused_ops.use_config(plan.report.kernel, **plan.report.config))
        yield


def shrunk(case, full_size):
    """The case with the fewest rows, and an H100 with the fewest cores, that repeat all that the full size does."""
    ((batch, _, width),) = case.shapes
    wanted = [Repeats.of(plan) for plan in row_plans(full_size)]
    for rows, cores in itertools.product(_ROWS, _CORES):
        small = dataclasses.replace(case, shapes=((min(batch, 2), rows, width),))
        target = dataclasses.replace(H100, cores=cores)
        repeats = [Repeats.of(plan) for plan in row_plans(jobs_of(small, target))]
        if all(got.cover(least) for got, least in zip(repeats, wanted, strict=True)):
            return small, target
    raise AssertionError(f"no small case has {wanted}")


def binary_of(job):
    """Triton's hash of what the audit compiles for this launch."""
    return job.function.load().run(*job.stand_ins(), **job.keywords(), grid=(1,), warmup=True).hash


@pytest.mark.parametrize("case", CASES, ids=str)
def test_workload(driver, case):
    full_size = jobs_of(case, H100)
    with configs_of(full_size):
        small, target = shrunk(case, full_size)
        with scope.planning_for(target), observed() as seen:
            verdicts = build(small, torch.device("cpu")).verdicts()
    assert all(verdict.passed for verdict in verdicts), verdicts
    assert len(driver.launches) == len(seen)
    assert {launch.binary for launch in driver.launches} >= {binary_of(job) for _, job in full_size}
