"""Sums the gradient of a broadcast operand. A backward kernel writes partial sums, and `column_sums` adds them up."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fused_ops.backends.base import Backend, Target, Traffic
from fused_ops.backends.calls import Argument, JitFunction
from fused_ops.checks import dtype_name
from fused_ops.rows.configs import TileConfig, is_near
from fused_ops.rows.operands import Output, at_rank_of, rows_within_int32
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext, Plan
from fused_ops.runtime.specs import ChangeGroup, KernelSpec, Problem, Tiling, around, grid, register_kernel
from fused_ops.sizes import ceil_div, clamp, power_of_two_above


@dataclasses.dataclass(frozen=True, kw_only=True)
class SumsProblem(Problem):
    """The sizes are those of the gradient that has the most terms."""

    groups: int
    terms: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.groups, self.terms, self.width

    @property
    def elements(self) -> int:
        return self.groups * self.terms * self.width

    def can_borrow(self, config: TileConfig, tuned_shape: Sequence[int], backend: Backend) -> bool:
        return is_near(self.width, tuned_shape[-1])


class _SumsTiling(Tiling[SumsProblem, TileConfig]):
    config_type = TileConfig
    shape_rank = 3

    def on_gpu(self, problem: SumsProblem, target: Target) -> TileConfig:
        rows, columns = (8, 256) if problem.terms <= 32 else (64, 32)
        return self.config(target, block_rows=rows, block_h=columns)

    def on_ascend(self, problem: SumsProblem, target: Target) -> TileConfig:
        return self.config(target, block_rows=16, block_h=128)

    def on_cpu(self, problem: SumsProblem, target: Target) -> TileConfig:
        return self.config(target, block_rows=1, block_h=512)

    def on_interpreter(self, problem: SumsProblem, target: Target) -> TileConfig:
        rows, columns = min(power_of_two_above(problem.terms), 32), clamp(power_of_two_above(problem.width), 8, 2**13)
        return self.config(target, block_rows=rows, block_h=columns)

    def gpu_space(self, problem: SumsProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
        return [[{"block_rows": 2048 // block, "block_h": block} for block in (16, 32, 64, 256)] + grid(num_warps=[8])]

    def ascend_space(self, problem: SumsProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
        return [grid(block_h=around(default.block_h)), grid(multibuffer=[False, True])]

    def cpu_space(self, problem: SumsProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
        return [grid(block_h=around(default.block_h))]

    interpreter_space = cpu_space


COLUMN_SUMS = KernelSpec(
    name="column_sums",
    revision=1,
    functions=(JitFunction("fused_ops.rows.kernels", "column_sums"),),
    tiling=_SumsTiling(),
)
register_kernel(COLUMN_SUMS)
SUM_SLOTS = 5  # the gradients that one launch can sum


class Partials(NamedTuple):
    """Gives the shape of the float32 sums that a backward kernel writes. `column_sums` adds up the terms."""

    groups: int
    terms: int
    width: int


class Reduction(NamedTuple):
    partials: Partials | None  # None if the backward kernel writes the total itself
    total: Output
    # Set for an operand that is broadcast over only some batch dimensions: torch sums the total down to it.
    ranked_shape: tuple[int, ...] | None = None

    @property
    def workspace_bytes(self) -> int:
        partial_sums = math.prod(self.partials) if self.partials else 0
        return 4 * (partial_sums + (math.prod(self.total.shape) if self.ranked_shape else 0))


def reduction_for(gradient: Output, x_shape: Sequence[int], chunks: int) -> Reduction:
    ranked = at_rank_of(x_shape, gradient.shape)
    batch, own_batch = math.prod(x_shape[:-2]), math.prod(ranked[:-2])
    seq, width = ranked[-2:]
    if own_batch == 1 and batch > 1:
        terms = batch if seq > 1 else batch * chunks
        return Reduction(Partials(groups=1, terms=terms, width=seq * width), gradient)
    partials = None if seq > 1 else Partials(groups=batch, terms=chunks, width=width)
    if own_batch == batch:
        return Reduction(partials, gradient)
    return Reduction(partials, Output((*x_shape[:-2], seq, width), torch.float32), ranked)


def plan_column_sums(reductions: Sequence[Reduction], context: LaunchContext) -> Plan | None:
    jobs = [reduction.partials for reduction in reductions if reduction.partials]
    if not jobs:
        return None
    tallest = max(jobs, key=lambda job: job.terms)
    problem = SumsProblem(
        variant=" ".join(dtype_name(reduction.total.dtype) for reduction in reductions if reduction.partials),
        per_element=Traffic(read=4, written=0),
        groups=tallest.groups,
        terms=tallest.terms,
        width=tallest.width,
    )
    configured = look_up(COLUMN_SUMS, problem, context)
    block = configured.config.block_h
    rows = rows_within_int32(configured.config.block_rows, max(job.width for job in jobs))
    arguments: dict[str, Argument] = {"ROWS": rows, "BLOCK": block}
    for slot in range(SUM_SLOTS):
        job = jobs[slot] if slot < len(jobs) else Partials(groups=0, terms=0, width=0)
        arguments |= {f"groups{slot}": job.groups, f"terms{slot}": job.terms, f"width{slot}": job.width}
    return configured.plan(arguments, tasks=sum(job.groups * ceil_div(job.width, block) for job in jobs))
