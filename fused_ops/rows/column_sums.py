"""The spec of the second launch of a backward, which adds up partial sums."""

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.base import Traffic
from fused_ops.backends.calls import JitFunction
from fused_ops.backends.targets import Target
from fused_ops.rows.configs import SumsProblem, TileConfig
from fused_ops.runtime.specs import ChangeGroup, KernelSpec, PerBackend, around, grid, register_kernel
from fused_ops.sizes import clamp, power_of_two_above


def _gpu(problem: SumsProblem, target: Target) -> TileConfig:
    return TileConfig(block_rows=8, block_h=256) if problem.terms <= 32 else TileConfig(block_rows=64, block_h=32)


def _ascend(problem: SumsProblem, target: Target) -> TileConfig:
    return TileConfig(block_rows=16, block_h=128, programs_per_core=1, multibuffer=ASCEND.buffers_twice(target))


def _cpu(problem: SumsProblem, target: Target) -> TileConfig:
    return TileConfig(block_rows=1, block_h=512)


def _interpreter(problem: SumsProblem, target: Target) -> TileConfig:
    return TileConfig(
        block_rows=min(power_of_two_above(problem.terms), 32),
        block_h=clamp(power_of_two_above(problem.width), 8, 2**13),
    )


def _widths(problem: SumsProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
    return [grid(block_h=around(default.block_h))]


def _gpu_space(problem: SumsProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
    return [[{"block_rows": 2048 // block, "block_h": block} for block in (16, 32, 64, 256)] + grid(num_warps=[8])]


def _ascend_space(problem: SumsProblem, target: Target, default: TileConfig) -> list[ChangeGroup]:
    return [*_widths(problem, target, default), grid(multibuffer=[False, True])]


def _bytes_moved(problem: SumsProblem, config: TileConfig) -> Traffic:
    return problem.per_element.times(config.tile_elements)


COLUMN_SUMS: KernelSpec[SumsProblem, TileConfig] = KernelSpec(
    name="column_sums",
    revision=1,
    functions=(JitFunction("fused_ops.kernels.rows.column_sums", "column_sums"),),
    config_type=TileConfig,
    shape_rank=3,
    heuristics=PerBackend(gpu=_gpu, ascend=_ascend, cpu=_cpu, interpreter=_interpreter),
    search_spaces=PerBackend(gpu=_gpu_space, ascend=_ascend_space, cpu=_widths, interpreter=_widths),
    bytes_moved=_bytes_moved,
)
register_kernel(COLUMN_SUMS)
