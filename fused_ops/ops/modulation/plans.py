"""Plans the launches of these operators."""

import dataclasses
import math
from collections.abc import Mapping

from fused_ops.backends.base import Traffic
from fused_ops.backends.calls import Argument, JitFunction
from fused_ops.checks import dtype_name
from fused_ops.ops.modulation.configs import NormConfig, NormProblem, NormTiling
from fused_ops.ops.modulation.formula import (
    AFFINE,
    BACKWARD_STREAMS,
    MODULATION,
    STATISTICS,
    STREAMS,
    BackwardInputs,
    Operands,
)
from fused_ops.rows.configs import RowConfig, RowProblem, RowTiling
from fused_ops.rows.operands import INT32_LIMIT, Meta, Outputs, View, copies_in, is_per_token, view_of
from fused_ops.rows.operator import RowOperator
from fused_ops.rows.plans import Partition, RowPlan, partition, row_kernel, row_plan, stride_arguments
from fused_ops.rows.reductions import reduction_for
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import Configured, LaunchContext
from fused_ops.runtime.specs import AnyKernel

_REVISION = 4
_LARGE_SUMS_BYTES = 48 * 1024  # a quarter of an Atlas A2's unified buffer
_KERNELS = "fused_ops.ops.modulation.kernels"
_ON_CHIP_FORWARD = JitFunction(_KERNELS, "on_chip_forward")
_ON_CHIP_BACKWARD = JitFunction(_KERNELS, "on_chip_backward")
# These two serve a norm's rows that are too wide for the chip, and a transposed x.
_LOOPING_FORWARD = JitFunction(_KERNELS, "looping_forward")
_LOOPING_BACKWARD = JitFunction(_KERNELS, "looping_backward")
_TRANSPOSED_FORWARD = JitFunction(_KERNELS, "transposed_forward")  # for a transposed result


def kernels(name: str, norm: str | None) -> tuple[AnyKernel, AnyKernel]:
    """Registers the specs of an operator's forward and backward, and returns them."""
    tiling, transposing = (NormTiling(), ()) if norm else (RowTiling(), (_TRANSPOSED_FORWARD,))
    forward_kernel = row_kernel(
        f"{name}_forward", _REVISION, tiling, _ON_CHIP_FORWARD, _LOOPING_FORWARD, needing_any_rows=transposing
    )
    return forward_kernel, row_kernel(f"{name}_backward", _REVISION, tiling, _ON_CHIP_BACKWARD, _LOOPING_BACKWARD)


def _holds(configured: Configured[RowProblem, RowConfig], views: Mapping[str, View]) -> bool:
    """Returns whether the gain and the offset are computed once for all the rows of a part."""
    per_token = any(views[name].is_streamed for name in ("scale", "shift") if name in views)
    return (
        bool(configured.config.hold_modulation)
        and not per_token
        and not configured.problem.loops_over_h(configured.config)
    )


def _on_chip_arguments(
    configured: Configured[RowProblem, RowConfig], tiles: Partition, hold: bool
) -> dict[str, Argument]:
    problem, config, context = configured.problem, configured.config, configured.context
    threads = context.backend.threads(config, context.target)
    wants_sums_by_thread = isinstance(config, NormConfig) and config.sum_by_thread
    can_sum_by_thread = tiles.rows == 1 and threads <= (tiles.tail or tiles.head)
    is_backward_without_norm = problem.may_sum_columns and not isinstance(problem, NormProblem)
    return {
        "TAIL": tiles.tail,
        "THREADS": threads if wants_sums_by_thread and can_sum_by_thread else 0,  # see `kernels.statistics`
        "HOLD": hold,
        "HOLD_GATE": hold and (context.backend.has_large_buffer or is_backward_without_norm),
    }


def _forward_problem(
    operator: RowOperator, norm: str | None, metas: Operands[Meta], views: Mapping[str, View]
) -> RowProblem:
    x, given = metas.x, metas.given()
    problem_type = NormProblem if norm else RowProblem
    return problem_type(
        variant=" ".join(view.describe(name, given[name].dtype) for name, view in views.items()),
        per_element=Traffic(
            read=sum(given[name].dtype.itemsize for name, view in views.items() if view.is_streamed),
            written=x.dtype.itemsize * (len(operator.results) - len(operator.statistics)),
        ),
        batch=math.prod(x.shape[:-2]),
        seq=x.shape[-2],
        width=x.shape[-1],
        itemsize=x.dtype.itemsize,
        vectors=sum(not view.is_streamed for view in views.values()),
        transposed=views["x"].col_stride != 1,
        computes_little=True,
    )


def forward(
    operator: RowOperator, norm: str | None, eps: float, metas: Operands[Meta], context: LaunchContext
) -> RowPlan:
    views = {
        name: view_of(meta, metas.x.shape, context.backend, is_stream=name in STREAMS, may_transpose=name == "x")
        for name, meta in metas.given().items()
    }
    configured = look_up(operator.forward_kernel, _forward_problem(operator, norm, metas, views), context)
    tiles, hold = partition(configured, views), _holds(configured, views)
    reread: tuple[str, ...] = ()
    if context.backend.rereads_broadcast_rows and tiles.rows > 1:
        reread = ("gate",) if hold else MODULATION
    arguments = tiles.arguments | stride_arguments((*STREAMS, *MODULATION), views, reread)
    arguments |= {"eps": float(eps), "NORM": norm, "BY_CASTING": context.backend.rounds_by_casting}
    if configured.problem.loops_over_h(configured.config):
        return row_plan(configured, arguments, tiles.tasks, copies_in(views), function=_LOOPING_FORWARD)
    arguments |= _on_chip_arguments(configured, tiles, hold)
    return row_plan(configured, arguments, tiles.tasks, copies_in(views), function=_ON_CHIP_FORWARD)


def transposed_forward(operator: RowOperator, metas: Operands[Meta], context: LaunchContext) -> RowPlan:
    """Plans an operator that has no norm, and whose result is transposed."""
    seq, width = metas.x.shape[-2:]
    if not context.backend.reads_any_rows or width * seq >= INT32_LIMIT:
        by_rows = forward(operator, None, 0.0, metas, context)
        workspace = by_rows.workspace_bytes + math.prod(metas.x.shape) * metas.x.dtype.itemsize
        return dataclasses.replace(by_rows, workspace_bytes=workspace, is_staged=True)
    views = {
        name: view_of(meta, metas.x.shape, context.backend, is_stream=name in STREAMS, may_transpose=name in STREAMS)
        for name, meta in metas.given().items()
    }
    problem = _forward_problem(operator, None, metas, views)
    problem = dataclasses.replace(
        problem,
        variant=f"{problem.variant} result^T",
        transposed=any(view.is_streamed and view.row_stride != 1 for view in views.values()),
        writes_transposed=True,
    )
    configured = look_up(operator.forward_kernel, problem, context)
    tiles = partition(configured, views)
    arguments = tiles.arguments | stride_arguments((*STREAMS, *MODULATION), views)
    arguments |= {f"{name}_col": views[name].col_stride if name in views else None for name in STREAMS}
    return row_plan(configured, arguments, tiles.tasks, copies_in(views), function=_TRANSPOSED_FORWARD)


def backward(
    operator: RowOperator, norm: str | None, metas: BackwardInputs[Meta], wanted: Outputs, context: LaunchContext
) -> RowPlan:
    x_shape = metas.incoming().shape
    given = {name: meta for name, meta in metas.given().items() if name not in STATISTICS}
    views = {
        name: view_of(meta, x_shape, context.backend, is_stream=name in BACKWARD_STREAMS, may_transpose=name == "x")
        for name, meta in given.items()
    }
    full_size = [name for name, output in wanted.items() if name in STREAMS or is_per_token(x_shape, output.shape)]
    variant = [view.describe(name, given[name].dtype) for name, view in views.items()]
    variant += [
        f"d_{name}={dtype_name(output.dtype)}{'[]' if name in full_size else ''}" for name, output in wanted.items()
    ]
    partial_sums = len(wanted) - len(full_size)
    is_scale_per_token = "scale" in views and views["scale"].is_streamed
    reloaded = {"gate", *AFFINE} if is_scale_per_token else {"gate"}
    problem_type = NormProblem if norm else RowProblem
    problem = problem_type(
        variant=" ".join(variant),
        per_element=Traffic(
            read=sum(given[name].dtype.itemsize for name, view in views.items() if view.is_streamed),
            written=sum(wanted[name].dtype.itemsize for name in full_size),
        ),
        batch=math.prod(x_shape[:-2]),
        seq=x_shape[-2],
        width=x_shape[-1],
        itemsize=metas.incoming().dtype.itemsize,
        vectors=sum(not view.is_streamed for view in views.values()) + min(3, partial_sums),
        partial_sums=partial_sums,
        reloaded_bytes=sum(
            given[name].dtype.itemsize for name in views.keys() & reloaded if not views[name].is_streamed
        ),
        transposed="x" in views and views["x"].col_stride != 1,
        may_sum_columns=True,
    )
    configured = look_up(operator.backward_kernel, problem, context)
    tiles = partition(configured, views)
    reductions = {
        name: reduction_for(output, x_shape, tiles.chunks) for name, output in wanted.items() if name not in STREAMS
    }
    arguments = tiles.arguments | stride_arguments((*BACKWARD_STREAMS, "gate", "scale"), views)
    arguments |= {"NORM": norm, "SHIFT_PER_TOKEN": "shift" in full_size}
    if problem.loops_over_h(configured.config):
        return row_plan(configured, arguments, tiles.tasks, copies_in(views), reductions, _LOOPING_BACKWARD)
    arguments |= _on_chip_arguments(configured, tiles, _holds(configured, views))
    # Adding a tile's rows up first takes more instructions, but leaves room for a taller tile.
    sums_are_large = 4 * partial_sums * tiles.rows * tiles.head >= _LARGE_SUMS_BYTES
    arguments["SUM_ROWS"] = 1 if norm and sums_are_large and context.backend.adds_rows_cheaply else tiles.rows
    return row_plan(configured, arguments, tiles.tasks, copies_in(views), reductions, _ON_CHIP_BACKWARD)
