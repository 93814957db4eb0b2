"""The specs of the kernels that the rules share."""

from fused_ops.backends.base import Target, Traffic
from fused_ops.backends.calls import JitFunction
from fused_ops.backends.config import Config
from fused_ops.multi_tensor.configs import ListKernel, ListProblem, list_kernel
from fused_ops.runtime.specs import KernelSpec, Tiling, register_kernel


class _CountTiling(Tiling[ListProblem, Config]):
    """The kernel handles one number for each tensor, so it has no tile to choose."""

    config_type = Config
    shape_rank = 2

    def on_gpu(self, problem: ListProblem, target: Target) -> Config:
        return self.config(target, num_warps=1)

    def bytes_moved(self, problem: ListProblem, config: Config) -> Traffic:
        return Traffic(read=0, written=0)


COUNT_STEPS = KernelSpec(
    name="count_steps",
    revision=1,
    functions=(JitFunction("fused_ops.optim.kernels.shared", "count_steps"),),
    tiling=_CountTiling(),
    is_tunable=False,
)
register_kernel(COUNT_STEPS)


def update_kernel(name: str, revision: int) -> ListKernel:
    """Registers a spec of the elementwise kernel. Each rule has its own, so that it is tuned by itself."""
    return register_kernel(list_kernel(name, revision, JitFunction("fused_ops.optim.kernels.elementwise", "update")))
