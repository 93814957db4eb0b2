"""The specs of Adafactor's kernels. Only the update of tiled pieces is tuned: the others set the order of sums."""

import dataclasses
from collections.abc import Callable

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.base import Target, Traffic
from fused_ops.backends.calls import JitFunction
from fused_ops.backends.config import Config, Range, parameter
from fused_ops.backends.gpu import warp_size
from fused_ops.multi_tensor.configs import ListProblem
from fused_ops.runtime.specs import ChangeGroup, KernelSpec, PerBackend, around, grid, register_kernel, streams_nothing
from fused_ops.sizes import power_of_two_below

_MODULE = "fused_ops.optim.kernels.adafactor"
MOST_ROWS = 64
# Given more, ptxas takes them, and a core holds fewer programs of these two passes over the gradient.
_MAX_REGISTERS = {"ys": 72, "xs": 80}
WITH_WEIGHTS = "weights"  # in the variant of `XS` that sums the weights too, and would spill at that limit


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


Kernel = KernelSpec[ListProblem, TileConfig]
_Heuristic = Callable[[ListProblem, Target], TileConfig]


def _fixed(name: str, rows: int, lanes: int) -> _Heuristic:
    def heuristic(problem: ListProblem, target: Target) -> TileConfig:
        config = FixedConfig(block_rows=rows, block=lanes)
        if target.backend == "ascend":
            return dataclasses.replace(config, programs_per_core=1, multibuffer=ASCEND.buffers_twice(target))
        if target.backend == "gpu":
            limit = 0 if WITH_WEIGHTS in problem.variant.split() else _MAX_REGISTERS.get(name, 0)
            return dataclasses.replace(config, num_warps=128 // warp_size(target), max_registers=limit)
        return config

    return heuristic


def _fixed_kernel(name: str, function: str, tiles: PerBackend[tuple[int, int]]) -> Kernel:
    spec: Kernel = KernelSpec(
        name=f"adafactor_{name}",
        revision=1,
        functions=(JitFunction(_MODULE, function),),
        config_type=FixedConfig,
        shape_rank=2,
        heuristics=PerBackend(**{backend: _fixed(name, *tile) for backend, tile in vars(tiles).items()}),
        search_spaces=None,
        bytes_moved=_reads_gradients if name in ("ys", "xs") else streams_nothing,
    )
    return register_kernel(spec)


def _reads_gradients(problem: ListProblem, config: TileConfig) -> Traffic:
    return Traffic(read=problem.per_element.read * config.tile_elements, written=0)


# On Ascend, each lane of a strided access takes 32 bytes of the buffer.
_LANES = PerBackend(gpu=(1, 256), ascend=(1, 64), cpu=(1, 256), interpreter=(1, 4096))
YS = _fixed_kernel("ys", "tiled_ys", PerBackend(gpu=(32, 64), ascend=(16, 256), cpu=(4, 1024), interpreter=(64, 512)))
XS = _fixed_kernel("xs", "tiled_xs", PerBackend(gpu=(16, 128), ascend=(8, 512), cpu=(8, 2048), interpreter=(64, 512)))
TOTALS = _fixed_kernel("totals", "tiled_totals", _LANES)
STACKED_STATISTICS = _fixed_kernel("stacked_statistics", "stacked", _LANES)
STEP_SIZES = _fixed_kernel("step_sizes", "step_sizes", _LANES)
STACKED_UPDATE = _fixed_kernel("stacked_update", "update_stacked", _LANES)


def _gpu(problem: ListProblem, target: Target) -> TileConfig:
    return TileConfig(block_rows=8, block=128, num_warps=128 // warp_size(target))


def _ascend(problem: ListProblem, target: Target) -> TileConfig:
    room = power_of_two_below(ASCEND.room(problem.per_element, problem.narrow_lists + 2, target))
    return TileConfig(
        block_rows=max(2, room // 512), block=512, programs_per_core=1, multibuffer=ASCEND.buffers_twice(target)
    )


def _cpu(problem: ListProblem, target: Target) -> TileConfig:
    return TileConfig(block_rows=16, block=2048, prefetch=False)


def _interpreter(problem: ListProblem, target: Target) -> TileConfig:
    return TileConfig(block_rows=64, block=512)


def _space(problem: ListProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
    own = {"gpu": grid(num_warps=[2, 8]), "ascend": grid(multibuffer=[False, True]), "cpu": grid(prefetch=[True])}
    rows = [size for size in around(default.block_rows) if 2 <= size <= MOST_ROWS]
    return [grid(block_rows=rows), grid(block=around(default.block)), own.get(target.backend, [])]


def _bytes_moved(problem: ListProblem, config: TileConfig) -> Traffic:
    return problem.per_element.times(config.tile_elements)


UPDATE: Kernel = KernelSpec(
    name="adafactor_update",
    revision=1,
    functions=(JitFunction(_MODULE, "update_tiled"),),
    config_type=TileConfig,
    shape_rank=2,
    heuristics=PerBackend(gpu=_gpu, ascend=_ascend, cpu=_cpu, interpreter=_interpreter),
    search_spaces=PerBackend(gpu=_space, ascend=_space, cpu=_space, interpreter=_space),
    bytes_moved=_bytes_moved,
)
register_kernel(UPDATE)
