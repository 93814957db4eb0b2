"""The spec of a kernel that sees its operands as [batch, seq, H]."""

from typing import NamedTuple

from fused_ops.backends.base import Traffic
from fused_ops.backends.calls import JitFunction
from fused_ops.rows import gpu_heuristic, heuristics, search_spaces
from fused_ops.rows.configs import NormConfig, RowConfig, RowProblem
from fused_ops.runtime.specs import KernelSpec, PerBackend, register_kernel

RowKernel = KernelSpec[RowProblem, RowConfig]


class RowFunctions(NamedTuple):
    on_chip: JitFunction
    looping: JitFunction | None = None  # for a norm's rows that are too wide for the chip, and for a transposed x
    transposed: JitFunction | None = None  # for a transposed result


def _bytes_moved(problem: RowProblem, config: RowConfig) -> Traffic:
    return problem.per_element.times(config.block_rows * config.head)


def _bytes_reread(problem: RowProblem, config: RowConfig) -> int:
    """Returns an upper bound. A norm that loops over H passes over its input twice."""
    return problem.elements * problem.per_element.read if problem.is_norm and problem.loops_over_h(config) else 0


def row_kernel(name: str, revision: int, functions: RowFunctions, is_norm: bool = False) -> RowKernel:
    spec: RowKernel = KernelSpec(
        name=name,
        revision=revision,
        functions=tuple(function for function in functions if function is not None),
        needing_any_rows=(functions.transposed,) if functions.transposed else (),
        config_type=NormConfig if is_norm else RowConfig,
        shape_rank=3,
        heuristics=PerBackend(
            gpu=gpu_heuristic.config_for,
            ascend=heuristics.ascend,
            cpu=heuristics.cpu,
            interpreter=heuristics.interpreter,
        ),
        search_spaces=PerBackend(
            gpu=search_spaces.gpu,
            ascend=search_spaces.ascend,
            cpu=search_spaces.cpu,
            interpreter=search_spaces.interpreter,
        ),
        bytes_moved=_bytes_moved,
        bytes_reread=_bytes_reread,
        may_contract=True,
        tiles_to_fit=search_spaces.tiles_to_fit,
    )
    return register_kernel(spec)
