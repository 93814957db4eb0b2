"""Plans how the gradient of a broadcast operand is summed: partial sums first, then `column_sums`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fused_ops.ops.rows.operators import at_rank_of
from fused_ops.ops.rows.partition import rows_within_int32
from fused_ops.runtime.launch import Launch, dtype_name, plan_launch
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.scope import Site
from fused_ops.runtime.tiling import Problem, ceil_div

SUM_SLOTS = 5


class Reduction(NamedTuple):
    # The backward kernel writes float32 [groups, terms, width], and `column_sums` adds up the terms.
    # None if that kernel writes the total itself.
    partials: tuple[int, int, int] | None
    total_shape: tuple[int, ...]
    dtype: torch.dtype  # the gradient's
    # Set for an operand that is broadcast over only some batch dimensions: torch sums the total down to it.
    ranked_shape: tuple[int, ...] | None = None

    @property
    def total_dtype(self) -> torch.dtype:
        return torch.float32 if self.ranked_shape else self.dtype


def reduction_for(shape: Sequence[int], dtype: torch.dtype, x_shape: Sequence[int], chunks: int) -> Reduction:
    ranked = at_rank_of(x_shape, shape)
    batch, own_batch = math.prod(x_shape[:-2]), math.prod(ranked[:-2])
    seq, width = ranked[-2:]
    if own_batch == 1 and batch > 1:
        return Reduction((1, batch, seq * width) if seq > 1 else (1, batch * chunks, width), tuple(shape), dtype)
    partials = None if seq > 1 else (batch, chunks, width)
    if own_batch == batch:
        return Reduction(partials, tuple(shape), dtype)
    return Reduction(partials, (*x_shape[:-2], seq, width), dtype, ranked)


def plan_column_sums(reductions: Sequence[Reduction], site: Site) -> Launch | None:
    jobs = [reduction.partials for reduction in reductions if reduction.partials]
    if not jobs:
        return None
    dtypes = " ".join(dtype_name(reduction.dtype) for reduction in reductions if reduction.partials)
    problem = Problem("column_sums", dtypes, max(jobs, key=lambda job: job[1]), reads=4)
    choice = look_up(problem, site)
    block = choice[0]["block_h"]
    rows = rows_within_int32(choice[0]["block_rows"], max(width for _, _, width in jobs))
    arguments: dict[str, Any] = {"ROWS": rows, "BLOCK": block}
    for slot in range(SUM_SLOTS):
        groups, terms, width = jobs[slot] if slot < len(jobs) else (0, 0, 0)
        arguments |= {f"groups{slot}": groups, f"terms{slot}": terms, f"width{slot}": width}
    units = sum(groups * ceil_div(width, block) for groups, _, width in jobs)
    return plan_launch(site, problem, choice, "rows.column_sums.column_sums", units, arguments)
