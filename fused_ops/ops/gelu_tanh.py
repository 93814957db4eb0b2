"""The tanh form of GELU with no gate, on the kernels of `gated_activation`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops.backends.calls import Pointers
from fused_ops.checks import FLOATS, check_dtype
from fused_ops.errors import ArgumentError
from fused_ops.ops.gated_activation import activation_kernel, plan_activation, recorded_activation
from fused_ops.rows.dispatch import call, register_operator
from fused_ops.rows.operator import Launches, RowOperator, Tensors
from fused_ops.rows.records import Output, Outputs, Settings
from fused_ops.runtime.plans import LaunchContext

_SATURATED = 100  # beyond this the slope is 0 or 1, and torch's own can overflow to NaN


class Operands(NamedTuple):
    x: Any


class _BackwardInputs(NamedTuple):
    d_out: Any
    x: Any


class _GeluTanh(RowOperator):
    def outputs(self, metas: Operands, settings: Settings) -> Outputs:
        check_dtype("x", metas.x.dtype, FLOATS)
        if not metas.x.shape:
            raise ArgumentError("x has shape []; expected a last size")
        return {"out": Output(metas.x.shape, metas.x.dtype)}

    def plan_forward(self, metas: Operands, settings: Settings, context: LaunchContext) -> Launches:
        width, written = metas.x.shape[-1], self.outputs(metas, settings)
        return plan_activation(self.forward_kernel, metas, width, written, "gelu_tanh", context)

    def plan_backward(
        self, metas: _BackwardInputs, wanted: Outputs, settings: Settings, context: LaunchContext
    ) -> Launches:
        width, written = metas.x.shape[-1], {"d_x": wanted["x"]}
        return plan_activation(self.backward_kernel, metas, width, written, "gelu_tanh", context)

    def forward_pointers(self, operands: Operands, results: Tensors, settings: Settings) -> Pointers:
        return operands.x, None, results["out"]

    def backward_pointers(self, inputs: _BackwardInputs, gradients: Tensors, settings: Settings) -> Pointers:
        return inputs.d_out, inputs.x, None, gradients["x"], None

    def formula(self, operands: Operands, settings: Settings) -> Tensors:
        return {"out": F.gelu(operands.x, approximate="tanh")}

    def gradient_formula(self, inputs: _BackwardInputs, wanted: Outputs, settings: Settings) -> Tensors:
        dtype = torch.promote_types(inputs.d_out.dtype, inputs.x.dtype)
        x = inputs.x.to(dtype).clamp(-_SATURATED, _SATURATED)
        return {"x": torch.ops.aten.gelu_backward(inputs.d_out.to(dtype), x, approximate="tanh")}

    def recorded(self, metas: Operands, settings: Settings) -> dict[str, object]:
        return recorded_activation(self.name, metas, metas.x.shape[-1], "gelu_tanh")


GELU_TANH = register_operator(
    _GeluTanh(
        name="gelu_tanh",
        operands=Operands,
        backward_inputs=_BackwardInputs,
        arguments=("x",),
        required=("x",),
        forward_kernel=activation_kernel("gelu_tanh", "forward"),
        backward_kernel=activation_kernel("gelu_tanh", "backward"),
    )
)


def gelu_tanh(x: Tensor) -> Tensor:
    """Computes `F.gelu(x, approximate="tanh")`, for the hidden layer of an MLP. Backward needs only x.

    Args:
        x: `[..., W]`, in float32, float16 or bfloat16, with any strides.

    Returns:
        A contiguous tensor with x's shape and dtype, computed in float32 and rounded once.

    Raises:
        ArgumentError: If x has no dimension, or another dtype.
    """
    (out,) = call(GELU_TANH, Operands(x))
    return out
