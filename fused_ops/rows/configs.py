"""Tiles of some rows and columns of `[batch, seq, H]` operands: their config, heuristics and search spaces."""

import dataclasses
import math
from collections.abc import Sequence

from fused_ops.backends.ascend import ASCEND, is_950
from fused_ops.backends.base import OUTGROWS_CPU_CACHE, Backend, Target, Traffic
from fused_ops.backends.config import MAX_TILE, Config, Range, Switch, parameter
from fused_ops.backends.gpu import GPU, is_amd, registers_for, warp_size
from fused_ops.runtime.specs import ChangeGroup, Problem, Tiling, around, grid
from fused_ops.sizes import ceil_div, clamp, power_of_two_above, power_of_two_below

_BYTES_IN_FLIGHT = 40 * 1024  # on a GPU's core. An H100 is slower with half as many, and with twice as many
_SCRATCH_BYTES = 4096  # of a GPU's shared memory, for a program's sums
_WIDE_FOR_L1 = 2048  # columns, above which a few float32 values for each overflow a CPU's L1
_FITS_IN_CPU_CACHE = 2**23  # elements
_PAGE = 4096  # bytes
_CACHE_LINE = 64  # bytes
_NARROW_FOR_CPU = 16  # columns, up to which the translator runs its loops along a tall tile's rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileConfig(Config):
    block_h: int = parameter(Range(8, MAX_TILE, powers_of_two=1))
    block_rows: int = parameter(Range(1, 2**16, powers_of_two=1))

    @property
    def tile_elements(self) -> int:
        return self.block_h * self.block_rows

    @property
    def head(self) -> int:
        """Returns the width of the tile, or that of the wider piece if the tile has two."""
        return power_of_two_below(self.block_h)

    def describe_tile(self) -> str:
        return f"{self.block_rows}x{self.block_h}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowConfig(TileConfig):
    block_rows: int = parameter(Range(1, 2**16))  # Where a tile cannot have any size, the power of two below
    rows_per_program: int = parameter(Range(1, 2**20))
    # Keeps any broadcast operands on chip from row to row. Users and tuned tables know it by this name.
    hold_modulation: bool = parameter(Switch())
    num_stages: int = parameter(Range(1, 8), default=1, only_on="gpu")
    evict_first: bool = parameter(Switch(), default=False, only_on="gpu")

    @property
    def tiles_ahead(self) -> int:
        return self.num_stages - 1


def is_near(width: int, tuned_width: int) -> bool:
    return tuned_width / 2 < width < tuned_width * 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowProblem(Problem):
    batch: int
    seq: int
    width: int
    itemsize: int  # of x
    vectors: int = 0  # float32 values held for each column: broadcast operands and column sums
    may_sum_columns: bool = False  # each program may write a row of partial sums
    partial_sums: int = 0  # gradients for which each part of a sample writes a float32 row
    reloaded_bytes: int = 0  # for each column, of the small operands that are not held between rows
    transposed: bool = False  # a stream is laid out otherwise than the result
    writes_transposed: bool = False
    computes_little: bool = False  # so that memory limits a CPU in float32

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.seq, self.width

    @property
    def elements(self) -> int:
        return self.batch * self.seq * self.width

    def loops_over_h(self, config: RowConfig) -> bool:
        """Returns whether one program goes through all the tiles of a row, one after another."""
        return self.transposed and not self.writes_transposed

    def column_blocks(self, config: RowConfig) -> int:
        """Returns the number of tiles that lie side by side in a row."""
        return ceil_div(self.width, config.head)

    def tail(self, config: RowConfig) -> int:
        """Returns the width of a tile's second piece, or 0 if the tile is one piece."""
        return 0

    def elements_in_a_tile(self, config: RowConfig) -> float:
        return config.block_rows * self.width / self.column_blocks(config)

    @property
    def suits_streaming_stores(self) -> bool:
        """Returns whether a CPU would fill whole cache lines of a large output, while it waits on memory.

        Where arithmetic is the limit, as with 16 bits, streaming costs a little.
        """
        fills_lines = not (self.transposed or self.writes_transposed) and self.width * self.itemsize % _CACHE_LINE == 0
        is_large = self.per_element.written * self.elements >= OUTGROWS_CPU_CACHE
        return self.computes_little and self.itemsize == 4 and fills_lines and is_large

    def can_borrow(self, config: RowConfig, tuned_shape: Sequence[int], backend: Backend) -> bool:
        if config.stream_stores and not self.suits_streaming_stores:
            return False
        tuned_width = tuned_shape[-1]
        return is_near(self.width, tuned_width) if backend.tiles_suit_nearby_widths else self.width == tuned_width


def column_block(width: int, widest: int) -> int:
    """Returns the widest block that wastes at most a twentieth of its lanes."""
    block = min(widest, max(16, power_of_two_above(width)))
    while block > 64 and -width % block > width / 20:
        block //= 2
    return block


class RowTiling(Tiling[RowProblem, RowConfig]):
    """Serves kernels whose columns are independent, so that a row can be cut anywhere."""

    config_type = RowConfig
    shape_rank = 3
    tiles_narrow_rows = True  # on a CPU, where a tile is otherwise one row

    def bytes_moved(self, problem: RowProblem, config: RowConfig) -> Traffic:
        return problem.per_element.times(config.block_rows * config.head)

    def widths_to_try(self, problem: RowProblem, default: RowConfig) -> list[int]:
        return around(default.head)

    def tiles_to_try(self, problem: RowProblem, default: RowConfig) -> ChangeGroup:
        return grid(block_h=self.widths_to_try(problem, default), block_rows=around(default.block_rows))

    # On a GPU the kernels wait on memory, so the aim is many bytes in flight on each core. Most get them from many
    # resident programs. A kernel that sums columns gives each program many rows, which it loads ahead instead.

    def on_gpu(self, problem: RowProblem, target: Target) -> RowConfig:
        if problem.writes_transposed:  # Every stream is read in runs of at least 64 bytes, whichever way it lies.
            columns, rows = (32, 64) if problem.transposed else (8, 256)
            return self.gpu_tile(target, columns, rows)
        if problem.transposed:
            return self.gpu_tile(target, columns=64, rows=32)
        if problem.partial_sums:
            return self._summing_tile(problem, target)
        columns = column_block(problem.width, 256)
        if problem.may_sum_columns:
            return self.gpu_tile(target, columns, rows=2048 // columns, threads=128)
        return self.with_register_limit(self.gpu_tile(target, columns, rows=2048 // columns), problem, target)

    def _summing_tile(self, problem: RowProblem, target: Target) -> RowConfig:
        """A program ends by adding up its threads' sums, which is slow unless its tile is narrow and its warps few."""
        columns = column_block(problem.width, 64)
        tile = self.gpu_tile(target, columns, rows=2048 // columns, threads=128)
        rows = clamp(power_of_two_below(problem.seq // 128), 64, 256)
        return dataclasses.replace(
            self.loading_ahead(tile, problem, target, programs=4),
            programs_per_core=0,
            rows_per_program=max(tile.block_rows, rows),
            max_registers=registers_for(512) if problem.per_element.read <= 4 else 0,
        )

    def gpu_tile(self, target: Target, columns: int, rows: int, threads: int = 256) -> RowConfig:
        """Returns the config in which each program has one tile."""
        warps = threads // warp_size(target)
        return self.config(
            target, block_h=columns, block_rows=rows, rows_per_program=rows, hold_modulation=False, num_warps=warps
        )

    def loading_ahead(self, tile: RowConfig, problem: RowProblem, target: Target, programs: int) -> RowConfig:
        """Returns the config in which each core has that many programs, which load ahead as far as memory allows."""
        tiles_ahead = 0
        if not is_amd(target):
            room = GPU.buffer_bytes(target) // programs - _SCRATCH_BYTES
            tile_bytes = tile.tile_elements * (problem.per_element.read + problem.reloaded_bytes)
            tiles_ahead = min(clamp(ceil_div(_BYTES_IN_FLIGHT, programs * tile_bytes), 2, 4), room // tile_bytes)
        return dataclasses.replace(
            tile,
            rows_per_program=max(tile.block_rows, 8),
            programs_per_core=programs,
            hold_modulation=True,
            num_stages=1 + tiles_ahead,
        )

    def with_register_limit(self, tile: RowConfig, problem: RowProblem, target: Target) -> RowConfig:
        """Limits a thread's registers so that a core holds many programs, unless the tile would then spill."""
        if tile.tile_elements * problem.itemsize > 48 * GPU.threads(tile, target):  # over three vectors a thread
            return tile
        # With four broadcast operands, Blackwell's code needs over 64 registers.
        resident_threads = 768 if target.arch in ("sm_100", "sm_120") and problem.vectors >= 4 else 1024
        return dataclasses.replace(tile, max_registers=registers_for(resident_threads))

    def gpu_tiles_to_try(self, problem: RowProblem, default: RowConfig) -> ChangeGroup:
        warps, size = default.num_warps, default.tile_elements
        tiles = [tile | {"num_warps": count} for tile in self.tiles_to_try(problem, default) for count in around(warps)]
        if len(tiles) <= 9:
            return tiles
        # Keep the size of the tile, or the elements for each thread.
        return [
            tile for tile in tiles if tile["block_h"] * tile["block_rows"] in (size, size * tile["num_warps"] // warps)
        ]

    def gpu_space(self, problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
        tiles, eviction = self.gpu_tiles_to_try(problem, default), grid(evict_first=[True])
        for tile in tiles:
            if tile["block_h"] * tile["block_rows"] * default.num_warps > default.tile_elements * tile["num_warps"]:
                tile["max_registers"] = 0  # since each thread has more elements
        if problem.partial_sums:
            programs = grid(programs_per_core=[1, 2, 3, 4], num_stages=[min(3, default.num_stages)])
            shares = [] if default.programs_per_core else grid(rows_per_program=around(default.rows_per_program))
            return [tiles, programs + shares + grid(num_stages=[3, 4, 5]), grid(max_registers=[128]), eviction]
        # Held operands, and the loop over rows, need more registers than one tile does.
        persistent = grid(hold_modulation=[True], max_registers=[0], programs_per_core=[4, 8], num_stages=[3])
        return [tiles, persistent + grid(max_registers=[0]), eviction]

    # Ascend

    def on_ascend(self, problem: RowProblem, target: Target) -> RowConfig:
        room = ASCEND.room(problem.per_element, problem.vectors, target)
        columns = self.columns_on_ascend(problem, room)
        # Per-row values pad to 32 bytes each, which `room` does not count.
        rows = min(32, power_of_two_below(room // columns))
        return self.config(target, block_h=columns, block_rows=rows, rows_per_program=rows, hold_modulation=True)

    def columns_on_ascend(self, problem: RowProblem, room: int) -> int:
        """Returns the width of a tile, given how many of its elements fit the buffer."""
        return min(512, power_of_two_below(room), max(16, power_of_two_above(problem.width)))

    def ascend_space(self, problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
        buffering = grid(multibuffer=[False, True], hold_modulation=[False, True])
        tiles = self.tiles_to_try(problem, default)
        if default.block_rows > 2:  # A tile may have any height.
            tiles += grid(block_rows=[default.block_rows - 1, default.block_rows + 1])
        return [tiles, buffering, grid(programs_per_core=[1, 2, 4])]

    def tiles_to_fit(self, problem: RowProblem, target: Target, default: RowConfig) -> ChangeGroup:
        heights = [4 * default.block_rows, 2 * default.block_rows]
        if not is_950(target):  # which keeps to powers of two, since no executor checks its code
            heights.append(3 * default.block_rows // 2)
        return [*grid(block_rows=[rows for rows in heights if rows <= 64]), {}, {"multibuffer": False}]

    # CPUs

    def on_cpu(self, problem: RowProblem, target: Target) -> RowConfig:
        if problem.writes_transposed and not problem.transposed:
            # Lanes past the last token cost nothing, so a tile holds whole columns. They follow each other in memory,
            # and the hardware's own prefetching keeps up only if nothing is skipped.
            return self.config(
                target, block_h=16, block_rows=2**16, rows_per_program=2**20, hold_modulation=False, prefetch=False
            )
        if problem.transposed:
            # Columns that lie whole pages apart compete for the same cache sets, unless more of each is read at once.
            # A taller tile of float32 would overflow L1.
            collides = problem.seq * problem.itemsize % _PAGE == 0
            columns, rows = 64, 128 if collides and problem.itemsize == 2 else 64
        elif self.tiles_narrow_rows and problem.width <= _NARROW_FOR_CPU and problem.seq >= 128:
            columns, rows = (8, 256) if problem.width <= 8 else (16, 128)
        else:
            columns, rows = self.columns_on_cpu(problem), 1
        return self.config(
            target,
            block_h=columns,
            block_rows=rows,
            # About as many rows in a program as there are programs: few partial sums, and work for many threads.
            rows_per_program=clamp(math.isqrt(problem.batch * problem.seq), 32, 2**12),
            hold_modulation=columns <= _WIDE_FOR_L1,
            stream_stores=problem.suits_streaming_stores,
        )

    def columns_on_cpu(self, problem: RowProblem) -> int:
        if problem.may_sum_columns and problem.width > _WIDE_FOR_L1 and problem.elements <= _FITS_IN_CPU_CACHE:
            return 512  # so the sums stay in L1. From memory, whole rows stream better
        return clamp(power_of_two_above(problem.width), 32, 2**13)

    def cpu_space(self, problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
        return [
            self.tiles_to_try(problem, default),
            grid(hold_modulation=[False, True]),
            grid(rows_per_program=around(default.rows_per_program)),
            grid(prefetch=[False, True]),
        ]

    # In the interpreter a program costs milliseconds, so its tiles are large.

    def on_interpreter(self, problem: RowProblem, target: Target) -> RowConfig:
        columns = clamp(power_of_two_above(problem.width), 8, 2**14)
        rows = min(power_of_two_above(problem.seq), 2**17 // columns, 4096)
        return self.config(target, block_h=columns, block_rows=rows, rows_per_program=rows, hold_modulation=True)

    def interpreter_space(self, problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
        return [grid(block_rows=around(default.block_rows)), grid(rows_per_program=[4 * default.block_rows])]
