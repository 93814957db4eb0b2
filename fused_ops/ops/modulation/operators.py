"""The six operators, as cases of one formula, and their calls as a shapes file has them."""

import dataclasses
import math
from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops.backends.calls import Pointers
from fused_ops.checks import dtype_name
from fused_ops.ops.modulation import formula, plans
from fused_ops.ops.modulation.formula import (
    AFFINE,
    MODULATION,
    RESULTS,
    STATISTICS,
    STREAMS,
    BackwardInputs,
    Operands,
    operands_of,
)
from fused_ops.rows.dispatch import register_operator
from fused_ops.rows.operands import Meta, Output, Outputs, Settings, is_per_token, is_transposed, transposed_order
from fused_ops.rows.operator import ComputeGradients, RowOperator, Tensors
from fused_ops.rows.plans import RowPlan
from fused_ops.runtime.plans import LaunchContext

TRANSPOSED_RESULT = "transposed-result"  # an option of a call


def _recorded_call(operator: RowOperator, metas: Operands[Meta], transposed: Collection[str]) -> dict[str, object]:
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


def _eps(settings: Settings) -> float:
    return settings[0] if settings else 0.0


@dataclasses.dataclass(eq=False, kw_only=True)
class Modulation(RowOperator):
    norm: str | None  # "layer" or "rms"

    def outputs(self, metas: Operands[Meta], settings: Settings) -> Outputs:
        formula.check_metas(self, metas)
        stream, statistic = Output(metas.x.shape, metas.x.dtype), Output((*metas.x.shape[:-1], 1), torch.float32)
        return {name: statistic if name in STATISTICS else stream for name in self.results}

    def check_backward(self, metas: BackwardInputs[Meta], wanted: Outputs, settings: Settings) -> None:
        formula.check_backward(self, metas, wanted)

    def plan_forward(self, metas: Operands[Meta], settings: Settings, context: LaunchContext) -> RowPlan:
        return plans.forward(self, self.norm, _eps(settings), metas, context)

    def plan_backward(
        self, metas: BackwardInputs[Meta], wanted: Outputs, settings: Settings, context: LaunchContext
    ) -> RowPlan:
        return plans.backward(self, self.norm, metas, wanted, context)

    def forward_pointers(self, operands: Operands[Tensor], results: Tensors, settings: Settings) -> Pointers:
        return (*operands, *map(results.get, RESULTS))

    def formula(self, operands: Operands[Tensor], settings: Settings) -> Tensors:
        return formula.forward(self.norm, _eps(settings), operands)

    def gradient_formula(self, inputs: BackwardInputs[Tensor], wanted: Outputs, settings: Settings) -> Tensors:
        return formula.backward(self.norm, _eps(settings), inputs, wanted)

    def recorded(self, metas: Operands[Meta], settings: Settings) -> dict[str, object]:
        return _recorded_call(self, metas, ["x"] if is_transposed(metas.x) else [])

    def recorded_backward(
        self, metas: BackwardInputs[Meta], wanted: Outputs, settings: Settings
    ) -> dict[str, object] | None:
        operands, only_sums = operands_of(self, metas, wanted), "out" not in self.results
        frozen = [name for name in operands.given() if name not in wanted]
        if only_sums and "x" in frozen:
            frozen.remove("x")  # the residual's gradient is the incoming one
        unused = ["new_residual"] if "summed" in self.results and metas.d_summed is None else []
        if not (frozen or unused or only_sums):
            return None
        call = _recorded_call(self, operands, ["x"] if metas.x is not None and is_transposed(metas.x) else [])
        return call | {"frozen": [self.labels[name] for name in frozen], "unused": unused}

    def saved(self, operands: Operands[Tensor], results: Tensors, wanted: Collection[str]) -> BackwardInputs[Tensor]:
        """Keeps only what the wanted gradients need."""
        return BackwardInputs(
            x=results.get("summed", operands.x) if self.norm or "scale" in wanted else None,
            branch=operands.branch if "gate" in wanted else None,
            gate=operands.gate,
            scale=operands.scale,
            weight=operands.weight,
            bias=operands.bias,
            mean=results.get("mean"),
            rstd=results.get("rstd"),
        )

    def gradients(self, inputs: BackwardInputs[Tensor], wanted: Outputs, compute: ComputeGradients) -> Tensors:
        if inputs.d_out is not None:
            return compute(self, inputs, wanted)
        if inputs.d_summed is None:
            return {}
        # Only the sum was used. Its gradient is the residual's as it stands.
        of_the_sum = BackwardInputs(d_summed=inputs.d_summed, branch=inputs.branch, gate=inputs.gate)
        of_the_branch = {name: wanted[name] for name in ("branch", "gate") if name in wanted}
        gradients = dict(compute(GATED_RESIDUAL, of_the_sum, of_the_branch))
        return gradients | {"x": inputs.d_summed} if "x" in wanted else gradients


@dataclasses.dataclass(eq=False, kw_only=True)
class _WithTransposedResult(Modulation):
    """It shares its kernels and its backward with the operator whose result is contiguous."""

    contiguous: Modulation

    def new_result(self, lead: Tensor, output: Output) -> Tensor:
        order = transposed_order(len(output.shape))
        return torch.empty_permuted(output.shape, order, dtype=output.dtype, device=lead.device)

    def plan_forward(self, metas: Operands[Meta], settings: Settings, context: LaunchContext) -> RowPlan:
        return plans.transposed_forward(self, metas, context)

    def recorded(self, metas: Operands[Meta], settings: Settings) -> dict[str, object]:
        transposed = [name for name, meta in metas.given().items() if name in STREAMS and is_transposed(meta)]
        return _recorded_call(self.contiguous, metas, transposed) | {"options": [TRANSPOSED_RESULT]}

    def gradients(self, inputs: BackwardInputs[Tensor], wanted: Outputs, compute: ComputeGradients) -> Tensors:
        return self.contiguous.gradients(inputs, wanted, compute)


OPERATORS: dict[str, Modulation] = {}  # by name


def _declare(
    name: str, *, norm: str | None, required: tuple[str, ...], optional: tuple[str, ...], results: tuple[str, ...]
) -> Modulation:
    forward_kernel, backward_kernel = plans.kernels(name, norm)
    OPERATORS[name] = Modulation(
        name=name,
        norm=norm,
        operands=Operands,
        backward_inputs=BackwardInputs,
        arguments=required + optional,
        required=required,
        labels={"x": "residual", "branch": "x"} if "branch" in required else {},
        settings=("float eps",) if norm else (),
        results=results,
        statistics=tuple(result for result in results if result in STATISTICS),
        forward_kernel=forward_kernel,
        backward_kernel=backward_kernel,
    )
    return register_operator(OPERATORS[name])


def _with_transposed_result(operator: Modulation) -> Modulation:
    fields = {field.name: getattr(operator, field.name) for field in dataclasses.fields(operator)}
    fields["name"] = f"{operator.name}_transposed"
    return register_operator(_WithTransposedResult(**fields, contiguous=operator), with_backward=False)


ADA_LAYER_NORM = _declare(
    "ada_layer_norm",
    norm="layer",
    required=("x",),
    optional=("scale", "shift", *AFFINE),
    results=("out", "mean", "rstd"),
)
ADA_RMS_NORM = _declare(
    "ada_rms_norm", norm="rms", required=("x",), optional=("scale", "shift", "weight"), results=("out", "rstd")
)
MODULATE = _declare("modulate", norm=None, required=("x",), optional=("scale", "shift"), results=("out",))
GATED_RESIDUAL = _declare("gated_residual", norm=None, required=(*STREAMS, "gate"), optional=(), results=("summed",))
MODULATE_TRANSPOSED = _with_transposed_result(MODULATE)
GATED_RESIDUAL_TRANSPOSED = _with_transposed_result(GATED_RESIDUAL)
GATED_LAYER_NORM = _declare(
    "gated_residual_ada_layer_norm",
    norm="layer",
    required=STREAMS,
    optional=(*MODULATION, *AFFINE),
    results=RESULTS,
)
GATED_RMS_NORM = _declare(
    "gated_residual_ada_rms_norm",
    norm="rms",
    required=STREAMS,
    optional=(*MODULATION, "weight"),
    results=("out", "summed", "rstd"),
)
