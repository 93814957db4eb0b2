"""The row kernels' configs for when no table has one. A GPU's are in `gpu_heuristic`."""

import math

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.base import Target
from fused_ops.rows.configs import RowConfig, RowProblem, cover
from fused_ops.sizes import clamp, power_of_two_above, power_of_two_below

_WIDE_FOR_L1 = 2048  # columns, above which a few float32 values for each overflow a CPU's L1
_FITS_IN_CPU_CACHE = 2**23  # elements
_PAGE = 4096  # bytes


def ascend(problem: RowProblem, target: Target) -> RowConfig:
    room = ASCEND.room(problem.per_element, problem.vectors, target)
    tile = power_of_two_below(room)
    if not problem.is_norm:
        block_h = min(512, tile, max(16, power_of_two_above(problem.width)))
    elif cover(problem.width) <= room:
        block_h = cover(problem.width)
    else:
        block_h = tile // 32 if problem.is_backward else tile // 8
    # Per-row values pad to 32 bytes each, which `room` does not count.
    rows = min(32, power_of_two_below(room // block_h))
    return problem.config_type(
        block_h=block_h,
        block_rows=rows,
        rows_per_program=rows,
        hold_modulation=True,
        programs_per_core=1,
        multibuffer=ASCEND.buffers_twice(target),
    )


def cpu(problem: RowProblem, target: Target) -> RowConfig:
    width = problem.width
    if problem.writes_transposed and not problem.transposed:
        # Lanes past the last token cost nothing, so a tile holds whole columns. They follow each other in memory, and
        # the hardware's own prefetching keeps up only if nothing is skipped.
        return RowConfig(block_h=16, block_rows=2**16, rows_per_program=2**20, hold_modulation=False, prefetch=False)
    if problem.transposed:
        # Columns that lie whole pages apart compete for the same cache sets, unless more of each is read at once.
        # A taller tile of float32 would overflow L1.
        collides = problem.seq * problem.itemsize % _PAGE == 0
        block_h, rows = 64, 128 if collides and problem.itemsize == 2 else 64
    elif problem.is_norm:
        block_h, rows = min(cover(width), 2**16), 1
    elif problem.is_backward and width > _WIDE_FOR_L1 and problem.elements <= _FITS_IN_CPU_CACHE:
        block_h, rows = 512, 1  # so the sums stay in L1. From memory, whole rows stream better
    else:
        block_h, rows = clamp(power_of_two_above(width), 32, 2**13), 1
    return problem.config_type(
        block_h=block_h,
        block_rows=rows,
        # About as many rows in a program as there are programs: few partial sums, and work for many threads.
        rows_per_program=clamp(math.isqrt(problem.batch * problem.seq), 32, 2**12),
        # A norm's forward is limited by its arithmetic, which holding saves.
        hold_modulation=block_h <= _WIDE_FOR_L1 or (problem.is_norm and not problem.is_backward),
    )


def interpreter(problem: RowProblem, target: Target) -> RowConfig:
    """A program costs milliseconds, so its tiles are large."""
    block_h = clamp(power_of_two_above(problem.width), 8, 2**14)
    rows = min(power_of_two_above(problem.seq), 2**17 // block_h, 4096)
    return problem.config_type(block_h=block_h, block_rows=rows, rows_per_program=rows, hold_modulation=True)
