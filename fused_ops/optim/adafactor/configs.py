"""The specs of Adafactor's kernels. Only the update in usual tiles is tuned: most others set the order of sums."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.base import Target, Tile, Traffic
from fused_ops.backends.calls import JitFunction
from fused_ops.backends.config import Config, Range, parameter
from fused_ops.backends.gpu import warp_size
from fused_ops.multi_tensor.configs import ListProblem
from fused_ops.runtime.specs import AnyKernel, AnyTiling, ChangeGroup, KernelSpec, Tiling, around, grid, register_kernel
from fused_ops.sizes import power_of_two_below

_MODULE = "fused_ops.optim.kernels.adafactor"
MOST_ROWS = 64
WITH_WEIGHTS = "weights"  # in the variant of `XS` that sums the weights too, and would spill at its limit of registers


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileConfig(Config):
    block_rows: int = parameter(Range(2, MOST_ROWS, powers_of_two=1))
    block: int = parameter(Range(64, 2**14, powers_of_two=1))

    @property
    def tile_elements(self) -> int:
        return self.block_rows * self.block

    def describe_tile(self) -> str:
        return f"{self.block_rows}x{self.block}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class FixedConfig(TileConfig):
    """No table or override can change these, since replicas must agree on them."""

    block_rows: int = 1
    block: int = 256
    num_warps: int = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThinProblem(ListProblem):
    tile: Tile


class ThinTiles(NamedTuple):
    """Holds a backend's tiles for the matrices that would leave most of a usual tile empty.

    Each tile in use costs four launches, so most serve a range of sizes.
    """

    narrow: Mapping[int, Tile]  # by the most columns that each serves, in rising order
    short: Mapping[int, Tile]  # by the most rows
    strided: Tile  # for a matrix that has no unit stride

    def tile_for(self, rows: int, columns: int) -> Tile | None:
        narrow = [tile for most, tile in self.narrow.items() if columns <= most]
        short = [tile for most, tile in self.short.items() if rows <= most]
        return next(iter(narrow + short), None)


THIN_TILES = {
    "gpu": ThinTiles(narrow={8: Tile(256, 4), 32: Tile(64, 16)}, short={4: Tile(4, 256)}, strided=Tile(4, 256)),
    # A row in the buffer takes at least 32 bytes, and so does each lane of a strided access.
    "ascend": ThinTiles(narrow={32: Tile(128, 16), 128: Tile(32, 64)}, short={}, strided=Tile(4, 64)),
    "cpu": ThinTiles(
        narrow={
            4: Tile(512, 4),
            8: Tile(256, 8),
            31: Tile(128, 16),  # which the translator transposes, so that odd rows still fill whole vectors
            32: Tile(128, 32),
            64: Tile(64, 64),
            128: Tile(32, 128),
            1024: Tile(32, 256),
        },
        short={8: Tile(4, 1024)},
        strided=Tile(8, 256),
    ),
    "interpreter": ThinTiles(narrow={32: Tile(2048, 16)}, short={}, strided=Tile(64, 512)),
}


def _room_on_ascend(problem: ListProblem, target: Target) -> int:
    return power_of_two_below(ASCEND.room(problem.per_element, problem.narrow_lists + 2, target))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FixedTiling(Tiling[ListProblem, TileConfig]):
    """Has one tile on each backend, whatever the problem."""

    config_type = FixedConfig
    shape_rank = 2

    gpu: Tile
    ascend: Tile
    cpu: Tile
    interpreter: Tile
    max_registers: int = 0
    reads_gradients: bool = False  # otherwise the audit demands no vector code of the kernel

    def on_gpu(self, problem: ListProblem, target: Target) -> TileConfig:
        limit = 0 if WITH_WEIGHTS in problem.variant.split() else self.max_registers
        warps = 128 // warp_size(target)
        return self.config(target, block_rows=self.gpu.rows, block=self.gpu.lanes, num_warps=warps, max_registers=limit)

    def on_ascend(self, problem: ListProblem, target: Target) -> TileConfig:
        return self.config(target, block_rows=self.ascend.rows, block=self.ascend.lanes)

    def on_cpu(self, problem: ListProblem, target: Target) -> TileConfig:
        return self.config(target, block_rows=self.cpu.rows, block=self.cpu.lanes)

    def on_interpreter(self, problem: ListProblem, target: Target) -> TileConfig:
        return self.config(target, block_rows=self.interpreter.rows, block=self.interpreter.lanes)

    def bytes_moved(self, problem: ListProblem, config: TileConfig) -> Traffic:
        return Traffic(read=problem.per_element.read * config.tile_elements if self.reads_gradients else 0, written=0)


class _ThinTiling(Tiling[ThinProblem, TileConfig]):
    """Has the tile that the problem names."""

    config_type = FixedConfig
    shape_rank = 2

    def on_gpu(self, problem: ThinProblem, target: Target) -> TileConfig:
        warps = 128 // warp_size(target)
        return self.config(target, block_rows=problem.tile.rows, block=problem.tile.lanes, num_warps=warps)

    def on_ascend(self, problem: ThinProblem, target: Target) -> TileConfig:
        rows = min(problem.tile.rows, _room_on_ascend(problem, target) // problem.tile.lanes)
        return self.config(target, block_rows=rows, block=problem.tile.lanes)

    def on_cpu(self, problem: ThinProblem, target: Target) -> TileConfig:
        return self.config(target, block_rows=problem.tile.rows, block=problem.tile.lanes)

    on_interpreter = on_cpu

    def bytes_moved(self, problem: ThinProblem, config: TileConfig) -> Traffic:
        """Rows of any length and alignment share a tile, so the audit demands no wide accesses."""
        return Traffic(read=0, written=0)


class _UpdateTiling(Tiling[ListProblem, TileConfig]):
    config_type = TileConfig
    shape_rank = 2

    def on_gpu(self, problem: ListProblem, target: Target) -> TileConfig:
        return self.config(target, block_rows=8, block=128, num_warps=128 // warp_size(target))

    def on_ascend(self, problem: ListProblem, target: Target) -> TileConfig:
        return self.config(target, block_rows=max(2, _room_on_ascend(problem, target) // 512), block=512)

    def on_cpu(self, problem: ListProblem, target: Target) -> TileConfig:
        return self.config(target, block_rows=16, block=2048, prefetch=False)

    def on_interpreter(self, problem: ListProblem, target: Target) -> TileConfig:
        return self.config(target, block_rows=64, block=512)

    def _tiles(self, default: TileConfig) -> list[ChangeGroup]:
        rows = [size for size in around(default.block_rows) if 2 <= size <= MOST_ROWS]
        return [grid(block_rows=rows), grid(block=around(default.block))]

    def gpu_space(self, problem: ListProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
        return [*self._tiles(default), grid(num_warps=[2, 8])]

    def ascend_space(self, problem: ListProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
        return [*self._tiles(default), grid(multibuffer=[False, True])]

    def cpu_space(self, problem: ListProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
        return [*self._tiles(default), grid(prefetch=[True])]

    def interpreter_space(self, problem: ListProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
        return self._tiles(default)


def _kernel(name: str, function: str, tiling: AnyTiling) -> AnyKernel:
    spec = KernelSpec(
        name=f"adafactor_{name}",
        revision=1,
        functions=(JitFunction(_MODULE, function),),
        tiling=tiling,
        is_tunable=isinstance(tiling, _UpdateTiling),
    )
    return register_kernel(spec)


# Given more registers, ptxas takes them, and a core holds fewer programs of these two passes over the gradient.
_YS = _FixedTiling(
    gpu=Tile(32, 64),
    ascend=Tile(16, 256),
    cpu=Tile(4, 1024),
    interpreter=Tile(64, 512),
    max_registers=72,
    reads_gradients=True,
)
_XS = _FixedTiling(
    gpu=Tile(16, 128),
    ascend=Tile(8, 512),
    cpu=Tile(8, 2048),
    interpreter=Tile(64, 512),
    max_registers=80,
    reads_gradients=True,
)
# On Ascend, each lane of a strided access takes 32 bytes of the buffer.
_LANES = _FixedTiling(gpu=Tile(1, 256), ascend=Tile(1, 64), cpu=Tile(1, 256), interpreter=Tile(1, 4096))

YS = _kernel("ys", "tiled_ys", _YS)
XS = _kernel("xs", "tiled_xs", _XS)
TOTALS = _kernel("totals", "tiled_totals", _LANES)
STACKED_STATISTICS = _kernel("stacked_statistics", "stacked", _LANES)
STEP_SIZES = _kernel("step_sizes", "step_sizes", _LANES)
STACKED_UPDATE = _kernel("stacked_update", "update_stacked", _LANES)
UPDATE = _kernel("update", "update_tiled", _UpdateTiling())
THIN_YS = _kernel("thin_ys", "tiled_ys", _ThinTiling())
THIN_XS = _kernel("thin_xs", "tiled_xs", _ThinTiling())
THIN_UPDATE = _kernel("thin_update", "update_tiled", _ThinTiling())
