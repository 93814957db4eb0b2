"""The row kernels' configs on each backend, for when no table has one."""

import dataclasses
import math

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.gpu import GPU, is_amd, warp_size
from fused_ops.backends.targets import Target
from fused_ops.ops.rows.configs import RowConfig, RowProblem, cover
from fused_ops.sizes import clamp, power_of_two_above, power_of_two_below

_WIDE_FOR_L1 = 2048  # columns, above which a few float32 values for each overflow a CPU's L1
_FITS_IN_CPU_CACHE = 2**23  # elements


def _column_block(width: int, widest: int) -> int:
    """The widest block that wastes at most a twentieth of its lanes."""
    block = min(widest, max(16, power_of_two_above(width)))
    while block > 64 and -width % block > width / 20:
        block //= 2
    return block


def _gpu_backward(config: RowConfig, threads: int, problem: RowProblem, target: Target) -> RowConfig:
    """Every program writes a row of partial sums, so there are few of them, and they prefetch instead."""
    resident = programs = 3
    if problem.is_norm:
        fits_128_registers = problem.vectors <= 3 and problem.per_element.read <= 12
        resident = max(1, (512 if fits_128_registers else 256) // threads)
        programs = clamp(problem.batch * problem.seq // (16 * target.cores), 1, resident)
    stages = 1
    if not is_amd(target):
        room = GPU.buffer_bytes(target) * 3 // 4 // resident
        stages += min(2, room // (config.tile_elements * problem.per_element.read))
    return dataclasses.replace(
        config,
        rows_per_program=max(config.block_rows, 8),
        programs_per_core=programs,
        hold_modulation=True,
        num_stages=stages,
    )


def gpu(problem: RowProblem, target: Target) -> RowConfig:
    width, is_backward = problem.width, problem.is_backward
    heavy = problem.per_element.read + problem.per_element.written + 4 * problem.vectors > 32
    widest = (4096 if heavy else 8192) if is_backward else (8192 if heavy else 16384)
    looping = problem.transposed or (problem.is_norm and cover(width) > widest)
    threads = 256
    if looping:
        block_h, rows = (64, 32) if is_backward or problem.transposed else (2048, 1)
    elif problem.is_norm:
        block_h = cover(width)
        head = power_of_two_below(block_h)
        # A thread holds one or two 128-bit vectors of the row's head.
        crowded = is_backward and block_h * problem.vectors > 5 * 5120  # 512 threads get only 128 registers each
        threads = clamp(head // (8 if is_backward or heavy else 16), 64, 256 if crowded else 512)
        rows = max(1, threads * 8 // head)
    else:
        block_h = _column_block(width, 256)
        rows = 2048 // block_h
    config = problem.config_type(
        block_h=block_h,
        block_rows=rows,
        rows_per_program=rows,
        hold_modulation=False,
        num_warps=threads // warp_size(target),
    )
    return _gpu_backward(config, threads, problem, target) if is_backward and not looping else config


def ascend(problem: RowProblem, target: Target) -> RowConfig:
    room = ASCEND.room(problem.per_element, problem.vectors, target)
    tile = power_of_two_below(room)
    if not problem.is_norm:
        block_h = _column_block(problem.width, min(512, tile))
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
    if problem.transposed:
        block_h, rows = 64, 128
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
