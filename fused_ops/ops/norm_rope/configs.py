"""Tiles of a token's heads: their config, heuristics and search spaces."""

import dataclasses
import math
from collections.abc import Sequence

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.base import Backend, Target, Tile
from fused_ops.backends.config import Config, Range, parameter
from fused_ops.backends.gpu import GPU, is_amd, warp_size
from fused_ops.runtime.specs import ChangeGroup, Problem, Tiling, around, grid
from fused_ops.sizes import ceil_div, clamp, power_of_two_above, power_of_two_below

_MOST_HEADS = 4096  # in a tile
_GPU_TILE = 8192  # elements
_SCRATCH_BYTES = 8192  # of a GPU's shared memory, for a program's sums
_TABLE_BYTES = 16  # at most, for each lane of a head: a float32 cosine and sine, each with a gap after it
_CPU_TILE = 1024  # elements, so that a few float32 copies stay in L1


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadsConfig(Config):
    # At most. Where a tile cannot have any size, the power of two below. They may be those of several tokens.
    block_heads: int = parameter(Range(1, _MOST_HEADS))
    rows_per_program: int = parameter(Range(1, 2**20))  # tokens
    num_stages: int = parameter(Range(1, 8), default=1, only_on="gpu")
    head_lanes: int = 16  # of a head's pieces together

    @property
    def tile_elements(self) -> int:
        return self.block_heads * self.head_lanes

    @property
    def tiles_ahead(self) -> int:
        return self.num_stages - 1

    def describe_tile(self) -> str:
        return f"{self.block_heads}x{self.head_lanes}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadsProblem(Problem):
    batch: int
    tokens: int
    heads: int
    width: int
    split: int  # see `kernels.py`
    least_tile: Tile
    across: bool
    sums: int  # the gradients that are summed over tokens, for each stream
    joinable_tokens: int = 1  # the most that a tile can hold: a power of two

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.tokens, self.heads, self.width

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def pieces(self) -> int:
        return 2 if self.split < self.width else 1

    def lanes(self, any_width: bool) -> int:
        """Returns the width of a piece."""
        widest = max(self.split, self.width - self.split)
        return max(self.least_tile.lanes, ceil_div(widest, 16) * 16 if any_width else power_of_two_above(widest))

    def tiles(self, config: HeadsConfig) -> int:
        return ceil_div(self.heads, config.block_heads)

    def tokens_in_a_tile(self, config: HeadsConfig) -> int:
        return min(self.joinable_tokens, power_of_two_below(max(1, config.block_heads // self.heads)))

    def elements_in_a_tile(self, config: HeadsConfig) -> float:
        return self.tokens_in_a_tile(config) * self.heads * self.width / self.tiles(config)

    def can_borrow(self, config: HeadsConfig, tuned_shape: Sequence[int], backend: Backend) -> bool:
        return list(tuned_shape[2:]) == [self.heads, self.width]


def _gpu_threads(problem: HeadsProblem, tile_elements: int, target: Target) -> int:
    """The fewer threads share a token, the less its sums and its row of the table cost, until they spill."""
    if problem.sums:
        return clamp(tile_elements // 16, 64, 256)
    threads = clamp(tile_elements // 32, 64, 256)
    # With a thread for each lane, the weight would be loaded two bytes at a time.
    wants_fewer = problem.across or threads == problem.lanes(any_width=False)
    return threads // 2 if wants_fewer and problem.per_element.read <= 2 and not is_amd(target) else threads


class HeadsTiling(Tiling[HeadsProblem, HeadsConfig]):
    config_type = HeadsConfig
    shape_rank = 4

    def on_gpu(self, problem: HeadsProblem, target: Target) -> HeadsConfig:
        """A program takes all the heads of a token, so that it reads the table's row once."""
        lanes = problem.pieces * problem.lanes(any_width=False)
        heads = min(power_of_two_above(problem.heads), _GPU_TILE // lanes)
        threads = _gpu_threads(problem, heads * lanes, target)
        warps = threads // warp_size(target)
        config = self.config(target, block_heads=heads, head_lanes=lanes, rows_per_program=1, num_warps=warps)
        if not problem.sums:
            return config
        # Few programs, since each writes a row of partial sums. They load ahead instead.
        # NVIDIA's code would spill from the 128 registers that a thread has when 512 are resident.
        programs = (512 if config.tile_elements <= 16 * threads and is_amd(target) else 256) // threads
        room = GPU.buffer_bytes(target) // programs - _SCRATCH_BYTES
        token_bytes = config.tile_elements * problem.per_element.read + lanes * _TABLE_BYTES
        tiles_ahead = min(4 if programs == 1 else 2, room // token_bytes)
        if heads < problem.heads or is_amd(target):
            tiles_ahead = 0
        return dataclasses.replace(config, rows_per_program=4, programs_per_core=programs, num_stages=1 + tiles_ahead)

    def on_ascend(self, problem: HeadsProblem, target: Target) -> HeadsConfig:
        lanes = problem.pieces * problem.lanes(any_width=True)
        room = ASCEND.room(problem.per_element, problem.sums + problem.across, target)
        tiles = ceil_div(problem.heads, max(1, room // lanes))
        config = self.config(target, block_heads=ceil_div(problem.heads, tiles), head_lanes=lanes, rows_per_program=1)
        if problem.across and tiles > 1:  # A norm across several tiles needs the room for its sums.
            return dataclasses.replace(config, multibuffer=False)
        return config

    def on_cpu(self, problem: HeadsProblem, target: Target) -> HeadsConfig:
        lanes = problem.pieces * problem.lanes(any_width=False)
        heads = power_of_two_below(min(problem.heads, _CPU_TILE // lanes))
        while -problem.heads % heads > problem.heads / 8:  # absent heads are computed too
            heads //= 2
        tokens = clamp(math.isqrt(problem.batch * problem.tokens), 32, 2**12)
        return self.config(target, block_heads=heads, head_lanes=lanes, rows_per_program=tokens)

    def on_interpreter(self, problem: HeadsProblem, target: Target) -> HeadsConfig:
        lanes = problem.pieces * problem.lanes(any_width=False)
        heads = min(power_of_two_above(problem.heads), 128)
        return self.config(target, block_heads=heads, head_lanes=lanes, rows_per_program=64)

    def gpu_space(self, problem: HeadsProblem, target: Target, default: HeadsConfig) -> list[ChangeGroup]:
        tiles = grid(block_heads=[default.block_heads, 8], num_warps=around(default.num_warps))
        if problem.sums:
            return [tiles, grid(programs_per_core=[1, 2], num_stages=[1, 3])]
        return [tiles, grid(rows_per_program=[2, 4])]

    def tiles_to_fit(self, problem: HeadsProblem, target: Target, default: HeadsConfig) -> ChangeGroup:
        """All the heads come before fewer, since a norm across them then reads its input once."""
        tokens = [count for count in (8, 4, 2) if count <= problem.joinable_tokens]
        joined = grid(block_heads=[count * problem.heads for count in tokens if count * problem.heads <= _MOST_HEADS])
        whole = grid(block_heads=[problem.heads], multibuffer=dict.fromkeys([default.multibuffer, False]))
        return joined + whole + grid(block_heads=[ceil_div(problem.heads, tiles) for tiles in (2, 3)])

    def ascend_space(self, problem: HeadsProblem, target: Target, default: HeadsConfig) -> list[ChangeGroup]:
        return [self.tiles_to_fit(problem, target, default), grid(programs_per_core=[1, 2, 4])]

    def cpu_space(self, problem: HeadsProblem, target: Target, default: HeadsConfig) -> list[ChangeGroup]:
        shares = grid(rows_per_program=around(default.rows_per_program))
        return [grid(block_heads=around(default.block_heads)), shares, grid(prefetch=[False, True])]

    def interpreter_space(self, problem: HeadsProblem, target: Target, default: HeadsConfig) -> list[ChangeGroup]:
        return [grid(block_heads=around(default.block_heads))]

    def bytes_reread(self, problem: HeadsProblem, config: HeadsConfig) -> int:
        return problem.elements * problem.per_element.read if problem.across and problem.tiles(config) > 1 else 0
