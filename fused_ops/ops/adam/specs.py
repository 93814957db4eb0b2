"""The specs of the Adam kernels."""

from fused_ops.backends.ascend import ASCEND
from fused_ops.backends.calls import JitFunction
from fused_ops.backends.config import Config
from fused_ops.backends.targets import Target
from fused_ops.multi_tensor.specs import ListProblem, list_kernel
from fused_ops.runtime.specs import KernelSpec, PerBackend, register_kernel, streams_nothing

_MODULE = "fused_ops.kernels.lists.adam"

UPDATE = register_kernel(list_kernel("adam_update", revision=2, function=JitFunction(_MODULE, "update")))


def _one_warp(problem: ListProblem, target: Target) -> Config:
    return Config(num_warps=1)


def _ascend(problem: ListProblem, target: Target) -> Config:
    return Config(programs_per_core=1, multibuffer=ASCEND.buffers_twice(target))


ADVANCE: KernelSpec[ListProblem, Config] = KernelSpec(
    name="adam_advance",
    revision=1,
    functions=(JitFunction(_MODULE, "advance"),),
    config_type=Config,
    shape_rank=2,
    heuristics=PerBackend(gpu=_one_warp, ascend=_ascend, cpu=_one_warp, interpreter=_one_warp),
    search_spaces=None,
    bytes_moved=streams_nothing,
)
register_kernel(ADVANCE)
