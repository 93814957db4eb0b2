"""The specs of the kernels that add up squares."""

import dataclasses

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.base import Target, Traffic
from fused_ops.backends.calls import JitFunction
from fused_ops.backends.gpu import warp_size
from fused_ops.multi_tensor.configs import ListConfig, ListKernel, ListProblem
from fused_ops.runtime.specs import ChangeGroup, KernelSpec, PerBackend, grid, register_kernel, streams_nothing

_MODULE = "fused_ops.ops.list_norms.kernels"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SquaresConfig(ListConfig):
    """These values set the order of additions, on which replicas must agree.

    So no table or override can change them.
    """

    block: int = 4096
    blocks_per_program: int = 8
    num_warps: int = 8


def _gpu(problem: ListProblem, target: Target) -> ListConfig:
    return SquaresConfig(num_warps=256 // warp_size(target))


def _ascend(problem: ListProblem, target: Target) -> ListConfig:
    return SquaresConfig(programs_per_core=1, multibuffer=ASCEND.buffers_twice(target))


def _cpu(problem: ListProblem, target: Target) -> ListConfig:
    return SquaresConfig(block=512, blocks_per_program=64)


def _interpreter(problem: ListProblem, target: Target) -> ListConfig:
    return SquaresConfig(block=2**15, blocks_per_program=1)


def _gpu_space(problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
    return [grid(programs_per_core=[4, 8]), grid(evict_first=[True])]


def _ascend_space(problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
    return [grid(multibuffer=[False, True]), grid(programs_per_core=[1, 2])]


def _cpu_space(problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
    return [grid(prefetch=[False, True])]


def _interpreter_space(problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
    return [grid(programs_per_core=[1])]


def _bytes_moved(problem: ListProblem, config: ListConfig) -> Traffic:
    """It only reads, even a list that a later launch writes."""
    return Traffic(read=problem.per_element.read * config.block, written=0)


CHUNK_SQUARES: ListKernel = KernelSpec(
    name="chunk_squares",
    revision=1,
    functions=(JitFunction(_MODULE, "chunk_squares"),),
    config_type=SquaresConfig,
    shape_rank=2,
    heuristics=PerBackend(gpu=_gpu, ascend=_ascend, cpu=_cpu, interpreter=_interpreter),
    search_spaces=PerBackend(gpu=_gpu_space, ascend=_ascend_space, cpu=_cpu_space, interpreter=_interpreter_space),
    bytes_moved=_bytes_moved,
)
register_kernel(CHUNK_SQUARES)


def _second_launch(name: str) -> ListKernel:
    """It reads one number a chunk."""
    spec = dataclasses.replace(
        CHUNK_SQUARES,
        name=name,
        functions=(JitFunction(_MODULE, name),),
        search_spaces=None,
        bytes_moved=streams_nothing,
    )
    return register_kernel(spec)


TOTAL_SQUARES = _second_launch("total_squares")
TENSOR_NORMS = _second_launch("tensor_norms")
