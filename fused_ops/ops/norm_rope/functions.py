"""The public function, and what it declares to the row engine."""

import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fused_ops.backends.calls import Pointers
from fused_ops.checks import check_number
from fused_ops.errors import ArgumentError
from fused_ops.ops.norm_rope import formula, plans
from fused_ops.ops.norm_rope.formula import (
    BIASES,
    STREAMS,
    TABLES,
    WEIGHTS,
    BackwardInputs,
    Operands,
    Options,
    is_across_heads,
    tokens_of,
)
from fused_ops.rows.dispatch import call, register_operator
from fused_ops.rows.operands import Output, Outputs, Settings
from fused_ops.rows.operator import RowOperator, Tensors
from fused_ops.rows.plans import RowPlan
from fused_ops.runtime.plans import LaunchContext


def _mean_and_rstd(statistics: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    count = 0 if statistics is None else statistics.shape[0]
    if statistics is None or count == 0:
        return None, None
    if count == 1:  # a kernel takes only its address
        return None, statistics
    return statistics[0], statistics[1]


def _tables(operands: Operands | BackwardInputs) -> Pointers:
    return (operands.cos, operands.sin) if plans.turns(operands) else (None, None)


_read_in_forward = operator.attrgetter(*STREAMS, *WEIGHTS, *BIASES)
_read_in_backward = operator.attrgetter("d_out", *STREAMS, *WEIGHTS)


class _NormRope(RowOperator):
    def outputs(self, metas: Operands, settings: Settings) -> Outputs:
        options = Options(*settings)
        formula.check_metas(metas, options)
        batch, _, heads, width = metas.x.shape
        rows = batch, tokens_of(metas), 1 if is_across_heads(metas) else heads
        return {
            "out": Output((batch, tokens_of(metas), heads, width), metas.x.dtype),
            "statistics": Output((options.statistics, *rows), torch.float32),
        }

    def plan_forward(self, metas: Operands, settings: Settings, context: LaunchContext) -> RowPlan:
        return plans.plan(metas, {}, Options(*settings), context)

    def plan_backward(
        self, metas: BackwardInputs, wanted: Outputs, settings: Settings, context: LaunchContext
    ) -> RowPlan:
        return plans.plan(metas, wanted, Options(*settings), context)

    def forward_pointers(self, operands: Operands, results: Tensors, settings: Settings) -> Pointers:
        read = _read_in_forward(operands)
        return *read, *_tables(operands), results["out"], *_mean_and_rstd(results.get("statistics"))

    def backward_pointers(self, inputs: BackwardInputs, gradients: Tensors, settings: Settings) -> Pointers:
        read = _read_in_backward(inputs)
        written = map(gradients.get, (*STREAMS, *WEIGHTS, *BIASES))
        return *read, *_tables(inputs), *_mean_and_rstd(inputs.statistics), *written

    def saved(self, operands: Operands, results: Tensors, wanted: Collection[str]) -> BackwardInputs:
        """Without a norm, backward needs only the sizes of x."""
        saved = super().saved(operands, results, wanted)
        if results["statistics"].shape[0]:
            return saved
        streams = {name: getattr(operands, name) for name in STREAMS}
        return saved._replace(**{name: x.new_empty(()).expand(x.shape) for name, x in streams.items() if x is not None})

    def formula(self, operands: Operands, settings: Settings) -> Tensors:
        return formula.forward(operands, Options(*settings))

    def gradient_formula(self, inputs: BackwardInputs, wanted: Outputs, settings: Settings) -> Tensors:
        return formula.backward(inputs, Options(*settings))

    def recorded(self, metas: Operands, settings: Settings) -> dict[str, object]:
        return plans.recorded(metas, Options(*settings))


NORM_ROPE = register_operator(
    _NormRope(
        name="norm_rope",
        operands=Operands,
        backward_inputs=BackwardInputs,
        arguments=Operands._fields,
        required=("x",),
        constants=TABLES,
        settings=("float eps", "str? norm", "bool interleaved", "int? rotary_dim", "SymInt start"),
        results=("out", "statistics"),
        statistics=("statistics",),
        forward_kernel=plans.FORWARD,
        backward_kernel=plans.BACKWARD,
    )
)


def _per_stream(name: str, value: Tensor | Sequence[Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
    if not isinstance(value, (tuple, list)):
        return value, None  # type: ignore[return-value]
    if len(value) != 2:
        raise ArgumentError(f"{name} has {len(value)} items; expected a tensor, or one for each of two streams")
    return value[0], value[1]


def _check_integer(name: str, value: object) -> None:
    if not isinstance(value, (int, torch.SymInt)):
        raise ArgumentError(f"{name} is {value!r}; expected an integer")


def norm_rope(
    x: Tensor | tuple[Tensor, Tensor],
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    weight: Tensor | tuple[Tensor, Tensor] | None = None,
    bias: Tensor | tuple[Tensor, Tensor] | None = None,
    eps: float = 1e-6,
    *,
    norm: str | None = "rms",
    interleaved: bool = True,
    rotary_dim: int | None = None,
    start: int = 0,
) -> Tensor:
    """Normalises the heads of q or of k, joins two streams, and applies the rotary embedding, in one launch.

    An element y and its partner p become `y * cos - p * sin` if y is the first of the two, and `y * cos + p * sin` if
    it is the second.

    Args:
        x: `[B, S, N, D]` in float32, float16 or bfloat16, with any strides. Or a tuple of two, of one dtype, which are
            normalised apart and then joined along S.
        cos: `[T, W]` or `[B or 1, T, N or 1, W]`, in any float dtype. W is `rotary_dim`, or half of that if partners
            share their angle. None means no rotation. The tables get no gradient.
        sin: Of the shape of `cos`. A complex table goes in as `.real` and `.imag`.
        weight: `[D]` normalises each head, and `[N * D]` all heads together. A tuple, if x is one. None normalises
            each head.
        bias: Shaped as `weight`, for a layer norm.
        eps: Added to the mean square, or to the biased variance.
        norm: `"rms"`, `"layer"`, or None to rotate only.
        interleaved: Whether the partners are elements 2i and 2i + 1. Otherwise they are i and i + `rotary_dim` / 2.
        rotary_dim: How many of a head's first elements turn. By default, all.
        start: Tokens `start` to `start + T` of the joined streams turn.

    Returns:
        A contiguous `[B, S, N, D]` tensor with x's dtype, computed in float32 and rounded once.

    Raises:
        ArgumentError: If an argument has another shape, dtype, device or value than these, or a table requires grad.
    """
    check_number("eps", eps)
    _check_integer("start", start)
    if rotary_dim is not None:
        _check_integer("rotary_dim", rotary_dim)
        rotary_dim = operator.index(rotary_dim)
    operands = Operands(*_per_stream("x", x), *_per_stream("weight", weight), *_per_stream("bias", bias), cos, sin)
    options = Options(float(eps), None if norm is None else str(norm), bool(interleaved), rotary_dim, start)
    out, *_ = call(NORM_ROPE, operands, tuple(options))
    return out
