"""The specs of the kernels that add up squares."""

import dataclasses

from fused_ops.backends.base import Target, Traffic
from fused_ops.backends.calls import JitFunction
from fused_ops.backends.gpu import warp_size
from fused_ops.multi_tensor.configs import ListConfig, ListKernel, ListProblem
from fused_ops.runtime.specs import ChangeGroup, KernelSpec, Tiling, grid, register_kernel

_MODULE = "fused_ops.ops.list_norms.kernels"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SquaresConfig(ListConfig):
    """These values set the order of additions, on which replicas must agree.

    So no table or override can change them.
    """

    block: int = 4096
    blocks_per_program: int = 8
    num_warps: int = 8


class _SumsTiling(Tiling[ListProblem, ListConfig]):
    """Serves the second launches, which read only one number for each chunk and are not tuned."""

    config_type = SquaresConfig
    shape_rank = 2

    def on_gpu(self, problem: ListProblem, target: Target) -> ListConfig:
        return self.config(target, num_warps=256 // warp_size(target))

    def on_cpu(self, problem: ListProblem, target: Target) -> ListConfig:
        return self.config(target, block=512, blocks_per_program=64)

    def on_interpreter(self, problem: ListProblem, target: Target) -> ListConfig:
        return self.config(target, block=2**15, blocks_per_program=1)

    def bytes_moved(self, problem: ListProblem, config: ListConfig) -> Traffic:
        return Traffic(read=0, written=0)


class _SquaresTiling(_SumsTiling):
    """Serves the first launch, which streams the list. The tuner tries what leaves the order of additions alone."""

    def gpu_space(self, problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
        return [grid(programs_per_core=[4, 8]), grid(evict_first=[True])]

    def ascend_space(self, problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
        return [grid(multibuffer=[False, True]), grid(programs_per_core=[1, 2])]

    def cpu_space(self, problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
        return [grid(prefetch=[False, True])]

    def interpreter_space(self, problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
        return [grid(programs_per_core=[1])]

    def bytes_moved(self, problem: ListProblem, config: ListConfig) -> Traffic:
        """It only reads, even a list that a later launch writes."""
        return Traffic(read=problem.per_element.read * config.block, written=0)


def _kernel(name: str, tiling: _SumsTiling, is_tunable: bool) -> ListKernel:
    spec = KernelSpec(
        name=name, revision=1, functions=(JitFunction(_MODULE, name),), tiling=tiling, is_tunable=is_tunable
    )
    return register_kernel(spec)


CHUNK_SQUARES = _kernel("chunk_squares", _SquaresTiling(), is_tunable=True)
TOTAL_SQUARES = _kernel("total_squares", _SumsTiling(), is_tunable=False)
TENSOR_NORMS = _kernel("tensor_norms", _SumsTiling(), is_tunable=False)
