"""Runs the very binaries that a full-size workload gets, on few elements.

The heuristics look at B and S too. So each case is planned at full size, and its configs are then imposed on a few
rows, for a chip with so few cores that programs loop over them as they do at full size.
"""

import contextlib
import dataclasses
import itertools
from typing import NamedTuple

import torch
from fused_ops_autotune.cases.catalog import FAMILY_OF, build
from fused_ops_autotune.cases.sizing import resized
from fused_ops_autotune.compilers.jobs import jobs_of
from support import observed

import fused_ops
from fused_ops.runtime import scope
from fused_ops.sizes import ceil_div

_LIST = ((70000,), (0,), (1031,), (7,), (96, 130), (24, 4, 2, 2))  # the last is a stack of matrices
_CORES = (1, 2, 3, 4, 8, 16, 32, 64)
_ROWS = (3, 7, 13, 23, 37, 67, 131, 251, 263, 509)  # primes, so that the last tile and the last chunk are partial


class Repeats(NamedTuple):
    """Repeats are counted only as far as more would show something new."""

    tiles_of_a_chunk: int  # four fill and drain a pipeline of three stages
    chunks_of_a_sample: int
    chunks_of_a_program: int

    @classmethod
    def of(cls, plan):
        call, prefix = plan.call, ""
        if "chunks" not in call.arguments:  # norm_rope has these for each stream, and the longer one counts
            prefix = "last_" if call.arguments["last_seq"] else "lead_"
        chunks, seq = call.arguments[f"{prefix}chunks"], call.arguments[f"{prefix}seq"]
        tiles = ceil_div(ceil_div(seq, chunks), call.arguments.get("ROWS", 1))
        tasks = call.arguments.get("tasks") or call.arguments["batch"] * chunks
        return cls(
            tiles_of_a_chunk=min(tiles, 4),
            chunks_of_a_sample=min(chunks, 2),
            chunks_of_a_program=min(ceil_div(tasks, call.grid[0]), 2),
        )

    def cover(self, other):
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


def row_plans(launches):
    return [plan for plan, _ in launches if plan.kernel.name != "column_sums"]


@contextlib.contextmanager
def configs_of(launches):
    with contextlib.ExitStack() as stack:
        for plan, _ in launches:
            if plan.kernel.is_tunable:
                stack.enter_context(fused_ops.use_config(plan.report.kernel, **plan.report.config))
        yield


def with_joined_tokens(case, joined):
    """norm_rope's tile holds several tokens only if every length is a multiple of their number."""
    shapes = tuple((batch, joined * seq, *widths) for batch, seq, *widths in case.shapes)
    settings = tuple((name, joined * value if name == "start" else value) for name, value in case.settings)
    return dataclasses.replace(case, shapes=shapes, settings=settings)


def shrunk(case, chip, full_size):
    """Returns the case with the fewest rows, and the chip with the fewest cores, that repeat all of the full size."""
    if FAMILY_OF[case.op].kind == "lists":
        return dataclasses.replace(case, shapes=_LIST), dataclasses.replace(chip, cores=2)
    wanted = [Repeats.of(plan) for plan in row_plans(full_size)]
    joined = max(plan.call.arguments.get("TOKENS", 1) for plan in row_plans(full_size))
    for rows, cores in itertools.product(_ROWS, _CORES):
        small = with_joined_tokens(resized(case, min(case.shapes[0][0], 2), rows), joined)
        target = dataclasses.replace(chip, cores=cores)
        repeats = [Repeats.of(plan) for plan in row_plans(jobs_of(small, target))]
        if all(got.cover(least) for got, least in zip(repeats, wanted, strict=True)):
            return small, target
    raise AssertionError(f"no small case has {wanted}")


def check_workload(case, chip, driver):
    full_size = jobs_of(case, chip)
    with configs_of(full_size):
        small, target = shrunk(case, chip, full_size)
        with scope.planning_for(target), observed() as seen:
            verdicts = build(small, torch.device("cpu")).verdicts()
    assert all(verdict.passed for verdict in verdicts), verdicts
    assert len(driver.launches) == len(seen)
    assert {launch.binary for launch in driver.launches} >= {job.compile().hash for _, job in full_size}
