"""What the kernels that walk a manifest share: their config, heuristics and search spaces."""

import dataclasses
from collections.abc import Sequence

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.base import OUTGROWS_CPU_CACHE, Backend, Target
from fused_ops.backends.calls import JitFunction
from fused_ops.backends.config import MAX_TILE, Config, Range, Switch, parameter
from fused_ops.backends.gpu import is_a_desktop_card, registers_for, warp_size
from fused_ops.runtime.specs import ChangeGroup, KernelSpec, Problem, Tiling, around, grid
from fused_ops.sizes import clamp, power_of_two_above, power_of_two_below


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListConfig(Config):
    block: int = parameter(Range(8, MAX_TILE, powers_of_two=1))
    blocks_per_program: int = parameter(Range(1, 1024))
    evict_first: bool = parameter(Switch(), default=False, only_on="gpu")

    @property
    def tile_elements(self) -> int:
        return self.block

    @property
    def chunk(self) -> int:
        return self.block * self.blocks_per_program


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListProblem(Problem):
    entries: int
    total_elements: int
    lists: int = 1  # that have a value for each element
    narrow_lists: int = 0  # of 16 bits, each of which is widened on chip
    has_unread_output: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.entries, self.total_elements

    @property
    def elements(self) -> int:
        return self.total_elements

    def output_outgrows_cpu_cache(self, elements: int) -> bool:
        return self.has_unread_output and self.per_element.written * elements >= OUTGROWS_CPU_CACHE

    def can_borrow(self, config: ListConfig, tuned_shape: Sequence[int], backend: Backend) -> bool:
        if not backend.has_streaming_stores:
            return True
        return self.output_outgrows_cpu_cache(tuned_shape[-1]) == self.output_outgrows_cpu_cache(self.elements)


ListKernel = KernelSpec[ListProblem, ListConfig]


class ListTiling(Tiling[ListProblem, ListConfig]):
    config_type = ListConfig
    shape_rank = 2

    def on_gpu(self, problem: ListProblem, target: Target) -> ListConfig:
        # With a limit, 1,024 threads are resident. Over five lists, or 16 and 32 bits together, may spill under it.
        read = problem.per_element.read
        all_narrow = read <= 2 * problem.narrow_lists <= 10
        all_wide = problem.narrow_lists == 0 and read <= 20
        limit = registers_for(1024) if (all_narrow or all_wide) and not is_a_desktop_card(target) else 0
        return self.config(target, block=32 * warp_size(target), blocks_per_program=4, max_registers=limit)

    def on_ascend(self, problem: ListProblem, target: Target) -> ListConfig:
        room = ASCEND.room(problem.per_element, problem.narrow_lists, target)
        return self.config(target, block=power_of_two_below(room), blocks_per_program=16)

    def on_cpu(self, problem: ListProblem, target: Target) -> ListConfig:
        large_output = problem.output_outgrows_cpu_cache(problem.elements)
        if problem.has_unread_output and not large_output:  # the hardware is slow to fetch it for its stores
            return self.config(target, block=1024, blocks_per_program=64, prefetch=True)
        # One pass over long runs of memory, which the hardware's own prefetching follows.
        if problem.lists <= 2:  # too few runs to keep memory busy, but a block this wide is covered in two
            return self.config(target, block=2**16, blocks_per_program=1, prefetch=False, stream_stores=large_output)
        return self.config(target, block=4096, blocks_per_program=16, prefetch=False, stream_stores=large_output)

    def on_interpreter(self, problem: ListProblem, target: Target) -> ListConfig:
        block = clamp(power_of_two_above(2 * problem.elements // problem.entries), 1024, 2**16)
        return self.config(target, block=block, blocks_per_program=16)

    def gpu_space(self, problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
        blocks = [
            {"block": each * warps * warp_size(target), "num_warps": warps, "max_registers": limit}
            for warps in (4, 16)
            for each, limit in ((8, default.max_registers), (16, 0))
        ]
        return [
            blocks + grid(max_registers=[0]),
            grid(blocks_per_program=[2, 8]),
            grid(programs_per_core=[8]),
            grid(evict_first=[True]),
        ]

    def ascend_space(self, problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
        return [
            grid(block=around(default.block)),
            grid(blocks_per_program=[2, 8, 32]),
            grid(multibuffer=[False, True]),
            grid(programs_per_core=[1, 2]),
        ]

    def cpu_space(self, problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
        stream_stores = (
            [False, True] if default.stream_stores else [False]
        )  # a timing omits the cost to the next reader
        caching = grid(prefetch=[False, True], stream_stores=stream_stores)
        return [grid(block=around(default.block)), grid(blocks_per_program=[1, 4, 16, 64]), caching]

    def interpreter_space(self, problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
        return [grid(block=around(default.block))]

    def tiles_to_fit(self, problem: ListProblem, target: Target, default: ListConfig) -> ChangeGroup:
        return grid(block=[4 * default.block, 2 * default.block])


def list_kernel(name: str, revision: int, function: JitFunction) -> ListKernel:
    """Returns the spec of a kernel that streams its lists, and whose results no config can change.

    It is not yet registered.
    """
    return KernelSpec(name=name, revision=revision, functions=(function,), tiling=ListTiling())
