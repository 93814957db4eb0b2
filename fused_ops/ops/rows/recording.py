"""A row operator's call, as a shapes file has it."""

import math
from collections.abc import Collection

from fused_ops.checks import dtype_name
from fused_ops.ops.rows.operators import RowOperator, is_per_token
from fused_ops.ops.rows.records import MODULATION, Meta, Operands
from fused_ops.runtime import shape_log


def _call(operator: RowOperator, metas: Operands[Meta], transposed: bool) -> dict[str, object]:
    *batch, seq, width = metas.x.shape
    operands = {}
    for name, meta in metas.given().items():
        layout = ""
        if name == "x" and transposed:
            layout = " transposed"
        elif name in MODULATION and is_per_token(metas.x.shape, meta.shape):
            shared = math.prod(meta.shape[:-2]) == 1 < math.prod(batch)
            layout = " per-position" if shared else " per-token"
        operands[operator.labels[name]] = dtype_name(meta.dtype) + layout
    return {"op": operator.name, "shape": [math.prod(batch), seq, width], "operands": operands}


def note_forward(operator: RowOperator, metas: Operands[Meta], transposed: bool) -> None:
    shape_log.note(_call(operator, metas, transposed))


def note_backward(
    operator: RowOperator, metas: Operands[Meta], transposed: bool, wanted: Collection[str], has_d_summed: bool
) -> None:
    """A forward's record stands for the backward that computes everything. Any other needs its own."""
    only_sums = "out" not in operator.results
    frozen = [name for name in metas.given() if name not in wanted]
    if only_sums and "x" in frozen:
        frozen.remove("x")  # the residual's gradient is the incoming one
    unused = ["new_residual"] if "summed" in operator.results and not has_d_summed else []
    if frozen or unused or only_sums:
        labels = [operator.labels[name] for name in frozen]
        shape_log.note(_call(operator, metas, transposed) | {"frozen": labels, "unused": unused})
