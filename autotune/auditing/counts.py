"""What keeps a launch from the memory's ceiling, as far as that can be counted with no device."""

import functools

import torch
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.compilers.jobs import Outcome

from fused_ops.runtime.plans import Plan


@functools.lru_cache(maxsize=8)
def _fewest_bytes(case: Case) -> int:
    return build(case, torch.device("meta")).bytes_moved


def extra_traffic(case: Case, plan: Plan) -> float:
    """What the launch moves beyond the fewest bytes that the case must, as a share of those."""
    kernel = plan.configured.kernel
    extra = 2 * plan.workspace_bytes  # written, and read again
    if kernel.bytes_reread is not None:
        extra += kernel.bytes_reread(plan.configured.problem, plan.call.config)
    return round(extra / _fewest_bytes(case), 4)


def residency(plan: Plan, outcome: Outcome) -> dict[str, int]:
    """For NVIDIA's GPUs: the programs on a core at once, and what they load into shared memory ahead of need."""
    if "programs_that_fit" not in outcome.figures:
        return {}
    config, fitting = plan.call.config, outcome.figures["programs_that_fit"]
    programs = min(fitting, config.programs_per_core or fitting)
    tile_bytes = config.tile_elements * plan.configured.problem.per_element.read
    return {"resident_programs": programs, "bytes_ahead": programs * config.tiles_ahead * tile_bytes}
