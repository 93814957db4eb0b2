"""The row operators, as cases of the one formula in `kernels.rows.forward`, and the operands that they accept."""

from collections.abc import Sequence

from torch import Tensor

from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape, check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.ops.rows import specs
from fused_ops.ops.rows.records import AFFINE, MODULATION, STREAMS, Meta, Operands, Results


class RowOperator:
    """`required` and `optional` name fields of `Operands`, and `results` those of `Results`."""

    def __init__(
        self,
        name: str,
        *,
        norm: str | None,  # "layer" or "rms"
        required: tuple[str, ...],
        optional: tuple[str, ...],
        results: tuple[str, ...],
    ) -> None:
        self.name, self.norm, self.required, self.results = name, norm, required, results
        self.arguments = required + optional
        # What callers know each operand as.
        self.labels = {field: field for field in Operands._fields}
        if "branch" in required:
            self.labels |= {"x": "residual", "branch": "x"}
        self.labels_in_order = tuple(self.labels.values())
        self.forward_kernel = specs.row_kernel(f"{name}_forward", specs.FORWARD, is_norm=norm is not None)
        self.backward_kernel = specs.row_kernel(f"{name}_backward", specs.BACKWARD, is_norm=norm is not None)


ADA_LAYER_NORM = RowOperator(
    "ada_layer_norm",
    norm="layer",
    required=("x",),
    optional=("scale", "shift", *AFFINE),
    results=("out", "mean", "rstd"),
)
ADA_RMS_NORM = RowOperator(
    "ada_rms_norm", norm="rms", required=("x",), optional=("scale", "shift", "weight"), results=("out", "rstd")
)
MODULATE = RowOperator("modulate", norm=None, required=("x",), optional=("scale", "shift"), results=("out",))
GATED_RESIDUAL = RowOperator("gated_residual", norm=None, required=(*STREAMS, "gate"), optional=(), results=("summed",))
GATED_LAYER_NORM = RowOperator(
    "gated_residual_ada_layer_norm",
    norm="layer",
    required=STREAMS,
    optional=(*MODULATION, *AFFINE),
    results=Results._fields,
)
GATED_RMS_NORM = RowOperator(
    "gated_residual_ada_rms_norm",
    norm="rms",
    required=STREAMS,
    optional=(*MODULATION, "weight"),
    results=("out", "summed", "rstd"),
)
OPERATORS = {
    operator.name: operator
    for operator in (ADA_LAYER_NORM, ADA_RMS_NORM, MODULATE, GATED_RESIDUAL, GATED_LAYER_NORM, GATED_RMS_NORM)
}


def at_rank_of(x_shape: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """A modulation operand's shape with x's rank. [*B, H] is per sample, never right-aligned against S."""
    return (*shape[:-1], *[1] * (len(x_shape) - len(shape)), shape[-1])


def is_per_token(x_shape: Sequence[int], shape: Sequence[int]) -> bool:
    return at_rank_of(x_shape, shape)[-2] > 1


def check_types(operator: RowOperator, operands: Operands[Tensor]) -> None:
    for name in operator.arguments:
        value = getattr(operands, name)
        if value is not None or name in operator.required:
            check_tensor(operator.labels[name], value)


def _check_modulation(name: str, shape: Sequence[int], x_shape: Sequence[int]) -> None:
    width = x_shape[-1]
    if len(shape) == len(x_shape):
        fits = all(size == 1 or size == full for size, full in zip(shape, x_shape, strict=True))
    else:
        fits = len(shape) == 1 or list(shape[:-1]) == list(x_shape[:-2])
    if not (shape and fits and shape[-1] == width):
        raise ArgumentError(
            f"{name} has shape {list(shape)}; expected {[*x_shape[:-2], width]} (per sample), [{width}] (shared), "
            f"or {list(x_shape)} with any of its leading sizes replaced by 1"
        )


def check_metas(operator: RowOperator, metas: Operands[Meta]) -> None:
    x, x_label = metas.x, operator.labels["x"]
    if len(x.shape) < 2:
        raise ArgumentError(f"{x_label} has shape {list(x.shape)}; expected [*B, S, H], of rank 2 or more")
    for name, meta in metas.given().items():
        label = operator.labels[name]
        check_dtype(label, meta.dtype, FLOATS)
        check_device(label, meta.device, x_label, x.device)
        if name in MODULATION:
            _check_modulation(label, meta.shape, x.shape)
        else:
            check_shape(label, meta.shape, x.shape[-1:] if name in AFFINE else x.shape)
