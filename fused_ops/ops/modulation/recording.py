"""A call of one of these operators, as a shapes file has it."""

import math
from collections.abc import Collection

from fused_ops.checks import dtype_name
from fused_ops.ops.modulation.checks import operands_of
from fused_ops.ops.modulation.records import MODULATION, STREAMS, BackwardInputs, Operands
from fused_ops.rows.operator import RowOperator
from fused_ops.rows.records import Meta, Outputs
from fused_ops.rows.views import is_per_token, is_transposed

TRANSPOSED_RESULT = "transposed-result"  # an option of a call


def _call(operator: RowOperator, metas: Operands[Meta], transposed: Collection[str]) -> dict[str, object]:
    *batch, seq, width = metas.x.shape
    operands = {}
    for name, meta in metas.given().items():
        layout = ""
        if name in transposed:
            layout = " transposed"
        elif name in MODULATION and is_per_token(metas.x.shape, meta.shape):
            shared = math.prod(meta.shape[:-2]) == 1 < math.prod(batch)
            layout = " per-position" if shared else " per-token"
        operands[operator.labels[name]] = dtype_name(meta.dtype) + layout
    return {"op": operator.name, "shape": [math.prod(batch), seq, width], "operands": operands}


def forward_call(operator: RowOperator, metas: Operands[Meta]) -> dict[str, object]:
    return _call(operator, metas, ["x"] if is_transposed(metas.x) else [])


def call_with_transposed_result(operator: RowOperator, metas: Operands[Meta]) -> dict[str, object]:
    """Its kernel can read the branch transposed too."""
    transposed = [name for name, meta in metas.given().items() if name in STREAMS and is_transposed(meta)]
    return _call(operator, metas, transposed) | {"options": [TRANSPOSED_RESULT]}


def backward_call(operator: RowOperator, metas: BackwardInputs[Meta], wanted: Outputs) -> dict[str, object] | None:
    """A forward's record stands for the backward that computes everything. Any other needs its own."""
    operands, only_sums = operands_of(operator, metas, wanted), "out" not in operator.results
    frozen = [name for name in operands.given() if name not in wanted]
    if only_sums and "x" in frozen:
        frozen.remove("x")  # the residual's gradient is the incoming one
    unused = ["new_residual"] if "summed" in operator.results and metas.d_summed is None else []
    if not (frozen or unused or only_sums):
        return None
    call = _call(operator, operands, ["x"] if metas.x is not None and is_transposed(metas.x) else [])
    return call | {"frozen": [operator.labels[name] for name in frozen], "unused": unused}
