"""The tiles of the norms, which need whole rows. The operators without a norm use `RowTiling` as it is."""

import dataclasses
import math
from collections.abc import Sequence

from fused_ops.backends.ascend import ASCEND, is_950
from fused_ops.backends.base import Backend, Target
from fused_ops.backends.config import MAX_TILE, Range, Switch, parameter
from fused_ops.backends.gpu import GPU, is_a_desktop_card
from fused_ops.rows.configs import RowConfig, RowProblem, RowTiling
from fused_ops.runtime.specs import ChangeGroup, grid
from fused_ops.sizes import ceil_div, clamp, power_of_two_above, power_of_two_below

_PARTIAL_SUMS_SHARE = 0.08  # of the traffic on a GPU
_PARTIAL_SUMS_SHARE_ON_ATLAS = 0.2
_WIDE_FOR_ASCEND = 2048  # columns, above which a row may not fit its buffer twice


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormConfig(RowConfig):
    """A norm can hold its row as two pieces."""

    block_h: int = parameter(Range(8, MAX_TILE, powers_of_two=2, multiple_of=8))
    sum_by_thread: bool = parameter(Switch(), default=False, only_on="gpu", is_optional=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormProblem(RowProblem):
    """A norm either holds a row on chip or loops over it, since one program must see the whole row."""

    def loops_over_h(self, config: RowConfig) -> bool:
        return self.transposed or config.block_h < self.width

    def column_blocks(self, config: RowConfig) -> int:
        return super().column_blocks(config) if self.loops_over_h(config) else 1

    def tail(self, config: RowConfig) -> int:
        return config.block_h - config.head if config.head < self.width else 0

    def can_borrow(self, config: RowConfig, tuned_shape: Sequence[int], backend: Backend) -> bool:
        holds_both_or_neither = (config.block_h >= self.width) == (config.block_h >= tuned_shape[-1])
        return holds_both_or_neither and super().can_borrow(config, tuned_shape, backend)


def _cover(width: int) -> int:
    """Returns the narrowest tile of one or two power-of-two pieces that holds a row."""
    if width <= 256:
        return max(16, power_of_two_above(width))
    head = power_of_two_below(width)
    return head if head == width else head + max(64, power_of_two_above(width - head))


def _needs_many_registers(problem: RowProblem) -> bool:
    return problem.per_element.read + problem.per_element.written + 4 * problem.vectors > 32


def _fits_in_registers(problem: RowProblem) -> bool:
    widest = 8192 if problem.may_sum_columns else 16384
    if _needs_many_registers(problem):
        widest //= 2
    return _cover(problem.width) <= widest


def _backward_programs(problem: RowProblem, threads: int, target: Target) -> int:
    """Each core gets as many programs as its registers hold, unless their partial sums would add too much traffic."""
    read = problem.per_element.read
    fits_128_registers = (read <= 4 or (read <= 12 and problem.vectors <= 3)) and not is_a_desktop_card(target)
    resident = max(1, (512 if fits_128_registers else 256) // threads)
    # Of one column. A partial sum is 4 bytes, written and read again.
    streamed = problem.batch * problem.seq * (read + problem.per_element.written)
    affordable = int(_PARTIAL_SUMS_SHARE * streamed / (8 * problem.partial_sums * target.cores))
    return clamp(affordable, max(1, 256 // threads), resident)


def _tiles_for_wide_rows(problem: RowProblem) -> ChangeGroup:
    """On Ascend, a row that is held on chip is read only once, which is worth more than a second buffer."""
    on_chip = grid(block_h=[_cover(problem.width)], block_rows=[1], multibuffer=[True, False])
    unheld = on_chip[-1] | {"hold_modulation": False}
    return [*on_chip, unheld, *grid(block_h=[256], block_rows=[32, 16])]


def _heights_on_atlas(problem: RowProblem, target: Target) -> list[int]:
    """Each instruction takes a while to start, so these are the tallest tiles of whole rows that may fit."""
    two_buffers_and_two_floats = 2 * sum(problem.per_element) + 8
    tallest = min(64, ASCEND.buffer_bytes(target) // (two_buffers_and_two_floats * problem.width))
    return list(range(tallest, tallest // 2, -ceil_div(tallest, 16))) if tallest else []


def _fewest_rows_on_atlas(problem: RowProblem) -> list[int]:
    """A short input is spread over as many cores as its partial sums allow. A ragged last part may need the second."""
    if not problem.partial_sums:
        return [1]
    # A partial sum is 4 bytes, written and read again.
    rows = math.ceil(8 * problem.partial_sums / (_PARTIAL_SUMS_SHARE_ON_ATLAS * sum(problem.per_element)))
    return [rows, 2 * rows]


class NormTiling(RowTiling):
    config_type = NormConfig

    def bytes_reread(self, problem: RowProblem, config: RowConfig) -> int:
        """Returns an upper bound. A norm that loops over H passes over its input twice."""
        return problem.elements * problem.per_element.read if problem.loops_over_h(config) else 0

    def widths_to_try(self, problem: RowProblem, default: RowConfig) -> list[int]:
        """A norm that holds its row on chip keeps doing so."""
        return super().widths_to_try(problem, default) if problem.loops_over_h(default) else [default.block_h]

    # GPUs

    def on_gpu(self, problem: RowProblem, target: Target) -> RowConfig:
        if problem.transposed:
            return super().on_gpu(problem, target)
        if not _fits_in_registers(problem):
            columns, rows = (64, 32) if problem.may_sum_columns else (2048, 1)
            return self.gpu_tile(target, columns, rows)
        tile = self._whole_row(problem, target)
        if problem.partial_sums:
            programs = _backward_programs(problem, GPU.threads(tile, target), target)
            return self.loading_ahead(tile, problem, target, programs)
        if problem.may_sum_columns or problem.vectors >= 4:  # which would spill under the limit
            return tile
        return self.with_register_limit(tile, problem, target)

    def _whole_row(self, problem: RowProblem, target: Target) -> RowConfig:
        """Returns a tile in which a thread holds one or two 128-bit vectors of the row's head."""
        columns = _cover(problem.width)
        head = power_of_two_below(columns)
        each = 8 if problem.partial_sums or _needs_many_registers(problem) else 16
        # 512 threads get only 128 registers each.
        crowded = problem.may_sum_columns and (columns * problem.vectors > 5 * 5120 or is_a_desktop_card(target))
        threads = clamp(head // each, 64, 256 if crowded else 512)
        rows = max(1, threads * 8 // head)
        if columns > head:  # two elements of the tail for each thread, which would otherwise load 2 bytes at a time
            columns = max(columns, head + 2 * threads // rows)
        return self.gpu_tile(target, columns, rows, threads).changed({"sum_by_thread": True}, target.backend)

    def gpu_tiles_to_try(self, problem: RowProblem, default: RowConfig) -> ChangeGroup:
        tiles = super().gpu_tiles_to_try(problem, default)
        rows, warps = default.block_rows, default.num_warps
        if default.block_h >= problem.width:
            tiles.append({"block_h": power_of_two_above(problem.width), "block_rows": rows, "num_warps": warps})
        if default.block_h > _cover(problem.width):  # with no padding of the tail, half the threads load it in pairs
            half = {"num_warps": max(1, warps // 2), "programs_per_core": 2 * default.programs_per_core}
            tiles.append({"block_h": _cover(problem.width), "block_rows": rows} | half)
        return tiles

    def gpu_space(self, problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
        return [*super().gpu_space(problem, target, default), grid(sum_by_thread=[False])]

    # Ascend

    def columns_on_ascend(self, problem: RowProblem, room: int) -> int:
        if _cover(problem.width) <= room:
            return _cover(problem.width)
        return power_of_two_below(room) // (32 if problem.may_sum_columns else 8)

    def ascend_space(self, problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
        tiles, *others = super().ascend_space(problem, target, default)
        if problem.width > _WIDE_FOR_ASCEND:
            tiles += _tiles_for_wide_rows(problem)
        return [tiles, *others]

    def tiles_to_fit(self, problem: RowProblem, target: Target, default: RowConfig) -> ChangeGroup:
        if problem.loops_over_h(default):
            tiles = [
                tile for tile in _tiles_for_wide_rows(problem) if default.multibuffer or not tile.get("multibuffer")
            ]
        else:
            tiles = super().tiles_to_fit(problem, target, default)
        if is_950(target):  # for which no estimates could choose among more
            return tiles
        taller = grid(block_h=[_cover(problem.width)], block_rows=_heights_on_atlas(problem, target))
        shares = grid(rows_per_program=_fewest_rows_on_atlas(problem))
        return [tile | share for tile in [*taller, *tiles] for share in shares]

    # CPUs

    def on_cpu(self, problem: RowProblem, target: Target) -> RowConfig:
        config = super().on_cpu(problem, target)
        if problem.may_sum_columns:
            return config
        return dataclasses.replace(
            config, hold_modulation=True
        )  # Forward is limited by the arithmetic that this saves.

    def columns_on_cpu(self, problem: RowProblem) -> int:
        return min(_cover(problem.width), 2**16)
