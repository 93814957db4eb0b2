"""Plans the launches of the activations."""

import math

from fused_ops.backends.base import Traffic
from fused_ops.backends.calls import JitFunction
from fused_ops.checks import dtype_name
from fused_ops.rows.configs import RowProblem, RowTiling
from fused_ops.rows.operands import Meta, Outputs, Record, View, copies_in, given, view_of
from fused_ops.rows.plans import RowPlan, partition, row_kernel, row_plan, stride_arguments
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext
from fused_ops.runtime.specs import AnyKernel

_REVISION = 2


def _as_rows(meta: Meta) -> Meta:
    return meta if len(meta.shape) > 1 else meta._replace(shape=(1, *meta.shape), strides=(0, *meta.strides))


def plan_activation(
    kernel: AnyKernel,
    metas: Record,
    width: int,
    written: Outputs,
    activation: str,
    context: LaunchContext,
    skipped_columns: int = 0,
) -> RowPlan:
    """Plans a forward or a backward. `width` is the activation's, and `skipped_columns` lie between written rows."""
    inputs = {name: _as_rows(meta) for name, meta in given(metas).items()}
    views = {
        name: view_of(meta, meta.shape, context.backend, is_stream=True, may_transpose=False)
        for name, meta in inputs.items()
    }
    *batch, seq, _ = inputs["x"].shape
    written_row = skipped_columns + max(output.shape[-1] for output in written.values())
    variant = [activation, *(f"{name}={dtype_name(meta.dtype)}" for name, meta in inputs.items()), *written]
    problem = RowProblem(
        variant=" ".join(variant),
        per_element=Traffic(
            read=sum(meta.dtype.itemsize * meta.shape[-1] // width for meta in inputs.values()),
            written=sum(output.dtype.itemsize * output.shape[-1] // width for output in written.values()),
        ),
        batch=math.prod(batch),
        seq=seq,
        width=width,
        itemsize=metas.x.dtype.itemsize,
    )
    configured = look_up(kernel, problem, context)
    tiles = partition(configured, views | {"written": View(0, written_row)})
    read = {"gate": views["x"], "up": views.get("up", views["x"])}
    if "d_out" in views:
        read["d_out"] = views["d_out"]
    arguments = tiles.arguments | stride_arguments(read, read)
    arguments |= {"ACTIVATION": activation, "WRITTEN_ROW": written_row}
    return row_plan(configured, arguments, tiles.tasks, copies_in(views))


def recorded_activation(op: str, metas: Record, width: int, activation: str) -> dict[str, object]:
    *batch, seq, _ = _as_rows(metas.x).shape
    operands = {name: dtype_name(meta.dtype) for name, meta in given(metas).items()}
    return {"op": op, "shape": [math.prod(batch), seq, width], "operands": operands, "options": [activation]}


def activation_kernel(op: str, direction: str) -> AnyKernel:
    function = JitFunction("fused_ops.ops.activations.kernels", f"gated_{direction}")
    return row_kernel(f"{op}_{direction}", _REVISION, RowTiling(), function)
