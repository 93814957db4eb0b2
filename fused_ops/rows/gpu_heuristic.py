"""The row kernels' configs on a GPU, for when no table has one.

The kernels wait on memory, so the aim is many bytes in flight on each core. Forward gets them from many resident
programs. Backward has few programs, since each writes a row of partial sums, and they load ahead instead.
"""

import dataclasses
from typing import NamedTuple

from fused_ops.backends.base import Target
from fused_ops.backends.gpu import GPU, is_a_desktop_card, is_amd, registers_for, warp_size
from fused_ops.rows.configs import NormConfig, RowConfig, RowProblem, column_block, cover
from fused_ops.sizes import ceil_div, clamp, power_of_two_below

_PARTIAL_SUMS_SHARE = 0.08  # of the traffic
_TILES_IN_FLIGHT = 4  # on a core
_SCRATCH_BYTES = 4096  # of shared memory, for a program's sums


class _Tile(NamedTuple):
    columns: int
    rows: int
    threads: int


def _is_heavy(problem: RowProblem) -> bool:
    return problem.per_element.read + problem.per_element.written + 4 * problem.vectors > 32


def _loops_over_h(problem: RowProblem) -> bool:
    widest = 8192 if problem.is_backward else 16384
    if _is_heavy(problem):
        widest //= 2
    return problem.transposed or (problem.is_norm and cover(problem.width) > widest)


def _whole_row(problem: RowProblem, target: Target) -> _Tile:
    """A thread holds one or two 128-bit vectors of the row's head."""
    columns = cover(problem.width)
    head = power_of_two_below(columns)
    each = 8 if problem.is_backward or _is_heavy(problem) or problem.vectors >= 4 else 16
    # 512 threads get only 128 registers each.
    crowded = problem.is_backward and (columns * problem.vectors > 5 * 5120 or is_a_desktop_card(target))
    threads = clamp(head // each, 64, 256 if crowded else 512)
    rows = max(1, threads * 8 // head)
    if columns > head:  # two elements of the tail for each thread, which would otherwise load 2 bytes at a time
        columns = max(columns, head + 2 * threads // rows)
    return _Tile(columns, rows, threads)


def _tile(problem: RowProblem, target: Target) -> _Tile:
    if _loops_over_h(problem):
        if problem.is_backward or problem.transposed:
            return _Tile(columns=64, rows=32, threads=256)
        return _Tile(columns=2048, rows=1, threads=256)
    if problem.is_norm:
        return _whole_row(problem, target)
    columns = column_block(problem.width, 256)
    return _Tile(columns, rows=2048 // columns, threads=256)


def _forward_threads(problem: RowProblem, target: Target) -> int:
    """Returns those resident on a core. With a weight and a bias too, Blackwell's code needs over 64 registers."""
    return 768 if target.arch in ("sm_100", "sm_120") and problem.vectors >= 4 else 1024


def _backward_programs(problem: RowProblem, tile: _Tile, target: Target) -> int:
    """Each core gets as many programs as its registers hold, unless their partial sums would add too much traffic."""
    if not problem.is_norm:
        return 3
    read = problem.per_element.read
    fits_128_registers = (read <= 4 or (read <= 12 and problem.vectors <= 3)) and not is_a_desktop_card(target)
    resident = max(1, (512 if fits_128_registers else 256) // tile.threads)
    # Of one column. A partial sum is 4 bytes, written and read again.
    streamed = problem.batch * problem.seq * (read + problem.per_element.written)
    affordable = int(_PARTIAL_SUMS_SHARE * streamed / (8 * max(1, problem.partial_sums) * target.cores))
    return clamp(affordable, max(1, 256 // tile.threads), resident)


def _backward(config: RowConfig, problem: RowProblem, tile: _Tile, target: Target) -> RowConfig:
    programs = _backward_programs(problem, tile, target)
    tiles_ahead = 0
    if not is_amd(target):
        room = GPU.buffer_bytes(target) // programs - _SCRATCH_BYTES
        tile_bytes = config.tile_elements * (problem.per_element.read + problem.reloaded_bytes)
        tiles_ahead = min(max(2, ceil_div(_TILES_IN_FLIGHT, programs)), room // tile_bytes)
    return dataclasses.replace(
        config,
        rows_per_program=max(tile.rows, 8),
        programs_per_core=programs,
        hold_modulation=True,
        num_stages=1 + tiles_ahead,
    )


def _for_a_transposed_result(problem: RowProblem, target: Target) -> RowConfig:
    """Every stream is read in runs of at least 64 bytes, whichever way it lies."""
    columns, rows = (32, 64) if problem.transposed else (8, 256)
    warps = 256 // warp_size(target)
    return RowConfig(block_h=columns, block_rows=rows, rows_per_program=rows, hold_modulation=False, num_warps=warps)


def config_for(problem: RowProblem, target: Target) -> RowConfig:
    if problem.writes_transposed:
        return _for_a_transposed_result(problem, target)
    tile = _tile(problem, target)
    config = problem.config_type(
        block_h=tile.columns,
        block_rows=tile.rows,
        rows_per_program=tile.rows,
        hold_modulation=False,
        num_warps=tile.threads // warp_size(target),
    )
    if _loops_over_h(problem):
        return config
    if isinstance(config, NormConfig):
        config = dataclasses.replace(config, sum_by_thread=True)
    if problem.is_backward:
        return _backward(config, problem, tile, target)
    if config.tile_elements * problem.itemsize <= 48 * tile.threads:  # more than three vectors each would spill
        config = dataclasses.replace(config, max_registers=registers_for(_forward_threads(problem, target)))
    return config
