"""The tanh form of GELU with no gate, on the kernels of `gated_activation`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops.backends.calls import Pointers
from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape
from fused_ops.errors import ArgumentError
from fused_ops.ops.activations.plans import activation_kernel, plan_activation, recorded_activation
from fused_ops.rows.dispatch import call, register_operator
from fused_ops.rows.operands import Output, Outputs, Settings
from fused_ops.rows.operator import ComputeGradients, RowOperator, Tensors
from fused_ops.rows.plans import RowPlan
from fused_ops.runtime.plans import LaunchContext

_SATURATED = 100  # beyond this the slope is 0 or 1, and torch's own can overflow to NaN


class Operands(NamedTuple):
    x: Any
    prefix: Any = None


class _BackwardInputs(NamedTuple):
    d_out: Any
    x: Any


class _GeluTanh(RowOperator):
    def outputs(self, metas: Operands, settings: Settings) -> Outputs:
        x, prefix = metas
        check_dtype("x", x.dtype, FLOATS)
        if not x.shape:
            raise ArgumentError("x has shape []; expected a last size")
        if prefix is None:
            return {"out": Output(x.shape, x.dtype)}
        if x.shape[-1] == 0 or not prefix.shape:
            raise ArgumentError(f"prefix has shape {list(prefix.shape)} and x {list(x.shape)}; expected rows to join")
        check_shape("prefix", prefix.shape, (*x.shape[:-1], prefix.shape[-1]))
        check_dtype("prefix", prefix.dtype, (x.dtype,))
        check_device("prefix", prefix.device, "x", x.device)
        return {"out": Output((*x.shape[:-1], prefix.shape[-1] + x.shape[-1]), x.dtype)}

    def plan_forward(self, metas: Operands, settings: Settings, context: LaunchContext) -> RowPlan:
        x, prefix = metas
        written, skipped = {"out": Output(x.shape, x.dtype)}, 0 if prefix is None else prefix.shape[-1]
        return plan_activation(self.forward_kernel, Operands(x), x.shape[-1], written, "gelu_tanh", context, skipped)

    def plan_backward(
        self, metas: _BackwardInputs, wanted: Outputs, settings: Settings, context: LaunchContext
    ) -> RowPlan:
        width, written = metas.x.shape[-1], {"d_x": wanted["x"]}
        return plan_activation(self.backward_kernel, metas, width, written, "gelu_tanh", context)

    def forward_pointers(self, operands: Operands, results: Tensors, settings: Settings) -> Pointers:
        x, prefix = operands
        return x, None, results["out"] if prefix is None else results["out"][..., prefix.shape[-1] :]

    def finish_forward(self, operands: Operands, results: Tensors) -> None:
        if operands.prefix is not None:
            results["out"][..., : operands.prefix.shape[-1]] = operands.prefix

    def operands_in(self, inputs: _BackwardInputs) -> Operands:
        return Operands(inputs.x)

    def gradients(self, inputs: _BackwardInputs, wanted: Outputs, compute: ComputeGradients) -> Tensors:
        """The prefix's gradient is a view, and the kernel sees only the rest."""
        if inputs.d_out is None:
            return {}
        width = inputs.x.shape[-1]
        d_prefix, d_activated = inputs.d_out.split([inputs.d_out.shape[-1] - width, width], -1)
        gradients = {"prefix": d_prefix} if "prefix" in wanted else {}
        if "x" in wanted:
            gradients |= compute(self, inputs._replace(d_out=d_activated), {"x": wanted["x"]})
        return gradients

    def backward_pointers(self, inputs: _BackwardInputs, gradients: Tensors, settings: Settings) -> Pointers:
        return inputs.d_out, inputs.x, None, gradients["x"], None

    def formula(self, operands: Operands, settings: Settings) -> Tensors:
        activated = F.gelu(operands.x, approximate="tanh")
        return {"out": activated if operands.prefix is None else torch.cat([operands.prefix, activated], -1)}

    def gradient_formula(self, inputs: _BackwardInputs, wanted: Outputs, settings: Settings) -> Tensors:
        dtype = torch.promote_types(inputs.d_out.dtype, inputs.x.dtype)
        x = inputs.x.to(dtype).clamp(-_SATURATED, _SATURATED)
        return {"x": torch.ops.aten.gelu_backward(inputs.d_out.to(dtype), x, approximate="tanh")}

    def recorded(self, metas: Operands, settings: Settings) -> dict[str, object]:
        return recorded_activation(self.name, Operands(metas.x), metas.x.shape[-1], "gelu_tanh")


GELU_TANH = register_operator(
    _GeluTanh(
        name="gelu_tanh",
        operands=Operands,
        backward_inputs=_BackwardInputs,
        arguments=("x", "prefix"),
        required=("x",),
        forward_kernel=activation_kernel("gelu_tanh", "forward"),
        backward_kernel=activation_kernel("gelu_tanh", "backward"),
    )
)


def gelu_tanh(x: Tensor, prefix: Tensor | None = None) -> Tensor:
    """Computes `F.gelu(x, approximate="tanh")`, for the hidden layer of an MLP. Backward needs only x.

    Args:
        x: `[..., W]`, in float32, float16 or bfloat16, with any strides.
        prefix: `[..., P]` in x's dtype, or None. Each row of the result starts with its row, as after `torch.cat`.

    Returns:
        A contiguous `[..., P + W]` tensor with x's dtype, computed in float32 and rounded once.

    Raises:
        ArgumentError: If an operand has another shape, dtype or device than these, or W is 0 beside a prefix.
    """
    (out,) = call(GELU_TANH, Operands(x, prefix))
    return out
