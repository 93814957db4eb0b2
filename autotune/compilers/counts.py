"""What keeps a launch from the memory's ceiling, as far as that can be counted with no device."""

import functools
import math
from typing import NamedTuple

import torch
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.compilers import hivm
from fused_ops_autotune.compilers.jobs import Outcome

from fused_ops.runtime.plans import Plan

# An Atlas A2 has 48 vector cores at 1.8 GHz, which each do a repeat in a cycle, and 1.6 TB/s of memory.
ASCEND_BYTES_A_SECOND = 1.6e12
_ASCEND_BYTES_A_REPEAT = ASCEND_BYTES_A_SECOND / 48 / 1.8e9
_FLOATS_A_REPEAT = hivm.REPEAT_BYTES // 4
_LEAST_BURST_BYTES = 512
_MOST_TRAFFIC = 1.2


@functools.lru_cache(maxsize=8)
def _fewest_bytes(case: Case) -> int:
    return build(case, torch.device("meta")).bytes_moved


def extra_traffic(case: Case, plan: Plan) -> float:
    """Returns what the launch moves beyond the fewest bytes that the case must, as a share of those."""
    extra = 2 * plan.workspace_bytes  # written, and read again
    extra += plan.kernel.tiling.bytes_reread(plan.problem, plan.config)
    return round(extra / _fewest_bytes(case), 4)


def residency(plan: Plan, outcome: Outcome) -> dict[str, int]:
    """Returns how many programs an NVIDIA core holds at once, and what they load into shared memory ahead of need."""
    if "programs_that_fit" not in outcome.figures:
        return {}
    config, fitting = plan.config, outcome.figures["programs_that_fit"]
    programs = min(fitting, config.programs_per_core or fitting)
    tile_bytes = config.tile_elements * plan.problem.per_element.read
    return {"resident_programs": programs, "bytes_ahead": programs * config.tiles_ahead * tile_bytes}


class Shortfall(NamedTuple):
    """Says how far a kernel's counts are from their aims, with the gravest first. All zeros meet them."""

    full_barriers: int = 0
    passes: int = 0
    burst_bytes: int = 0
    traffic: float = 0.0


class VectorCounts(NamedTuple):
    """Counts what Ascend's vector cores do in a kernel's main loop."""

    passes: float  # float32 vector operations on every element
    budget: float  # the passes that fit in the time of the least traffic
    full_barriers: int
    burst_bytes: int  # on average
    traffic: float  # as a multiple of the least

    def shortfall(self) -> Shortfall:
        return Shortfall(
            full_barriers=self.full_barriers,
            passes=max(0, math.ceil(self.passes - self.budget)),
            burst_bytes=max(0, _LEAST_BURST_BYTES - self.burst_bytes),
            traffic=max(0.0, round(self.traffic - _MOST_TRAFFIC, 2)),
        )


def vector_counts(plan: Plan, outcome: Outcome) -> VectorCounts | None:
    """Returns the counts of a launch on Ascend. The least traffic is that of the large operands, each moved once."""
    if not outcome.main_loops:
        return None
    kernel, problem, config = plan.kernel, plan.problem, plan.config
    # A kernel that reads its input twice has a loop for each time. Any other's loops cover different elements.
    rereads = kernel.tiling.bytes_reread(problem, config) > 0
    work = hivm.total(outcome.main_loops) if rereads else max(outcome.main_loops, key=lambda loop: loop.repeats)
    tile, least = problem.elements_in_a_tile(config), sum(problem.per_element)
    moved = work.bytes_moved / tile + 2 * plan.workspace_bytes / problem.elements
    return VectorCounts(
        passes=round(work.repeats * _FLOATS_A_REPEAT / tile, 1),
        budget=round(least / _ASCEND_BYTES_A_REPEAT * _FLOATS_A_REPEAT, 1),
        full_barriers=sum(loop.full_barriers for loop in outcome.main_loops),
        burst_bytes=work.bytes_moved // work.bursts,
        traffic=round(moved / least, 2),
    )
