"""The specs of the kernels that the rules share."""

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.base import Target
from fused_ops.backends.calls import JitFunction
from fused_ops.backends.config import Config
from fused_ops.multi_tensor.configs import ListKernel, ListProblem, list_kernel
from fused_ops.runtime.specs import KernelSpec, PerBackend, register_kernel, streams_nothing


def _one_warp(problem: ListProblem, target: Target) -> Config:
    return Config(num_warps=1)


def _ascend(problem: ListProblem, target: Target) -> Config:
    return Config(programs_per_core=1, multibuffer=ASCEND.buffers_twice(target))


COUNT_STEPS: KernelSpec[ListProblem, Config] = KernelSpec(
    name="count_steps",
    revision=1,
    functions=(JitFunction("fused_ops.optim.kernels.shared", "count_steps"),),
    config_type=Config,
    shape_rank=2,
    heuristics=PerBackend(gpu=_one_warp, ascend=_ascend, cpu=_one_warp, interpreter=_one_warp),
    search_spaces=None,
    bytes_moved=streams_nothing,
)
register_kernel(COUNT_STEPS)


def update_kernel(name: str, revision: int) -> ListKernel:
    """Registers a spec of the elementwise kernel. Each rule has its own, so that it is tuned by itself."""
    return register_kernel(list_kernel(name, revision, JitFunction("fused_ops.optim.kernels.elementwise", "update")))
