"""The gated activations of an MLP: SwiGLU and GEGLU."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.backends.calls import Pointers
from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape
from fused_ops.errors import ArgumentError
from fused_ops.ops.activations.plans import activation_kernel, plan_activation, recorded_activation
from fused_ops.rows.dispatch import call, register_operator
from fused_ops.rows.operands import Output, Outputs, Settings
from fused_ops.rows.operator import RowOperator, Tensors
from fused_ops.rows.plans import RowPlan
from fused_ops.runtime.plans import LaunchContext

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_LINEAR, _CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)


class Operands(NamedTuple):
    x: Any
    up: Any = None  # without it, x is packed


class _BackwardInputs(NamedTuple):
    d_out: Any
    x: Any
    up: Any


def _gate_and_up(x: Any, up: Any, gate_first: bool) -> tuple[Any, Any]:
    if up is not None:
        return x, up
    first, second = x.tensor_split(2, -1)
    return (first, second) if gate_first else (second, first)


def _share_and_slope(x: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """An activation is x times a share from 0 to 1. This returns that share and its derivative."""
    if activation == "gelu":
        return torch.erfc(x * -math.sqrt(0.5)) / 2, torch.exp(x * x / -2) / math.sqrt(2 * math.pi)
    if activation == "silu":
        return x.sigmoid(), x.sigmoid() * (-x).sigmoid()
    squares = x.clamp(-100, 100).square()
    inner = x * (_LINEAR + _CUBIC * squares)
    return inner.sigmoid(), inner.sigmoid() * (-inner).sigmoid() * (_LINEAR + 3 * _CUBIC * squares)


def _result_width(metas: Operands | _BackwardInputs) -> int:
    return metas.x.shape[-1] // 2 if metas.up is None else metas.x.shape[-1]


class _GatedActivation(RowOperator):
    def outputs(self, metas: Operands, settings: Settings) -> Outputs:
        x, up = metas
        activation, _ = settings
        if activation not in ACTIVATIONS:
            raise ArgumentError(f"activation is {activation!r}; expected one of {', '.join(ACTIVATIONS)}")
        check_dtype("x", x.dtype, FLOATS)
        if not x.shape or (up is None and x.shape[-1] % 2):
            raise ArgumentError(f"x has shape {list(x.shape)}; expected a last size, and an even one without `up`")
        if up is None:
            return {"out": Output((*x.shape[:-1], x.shape[-1] // 2), x.dtype)}
        check_shape("up", up.shape, x.shape)
        check_dtype("up", up.dtype, FLOATS)
        check_device("up", up.device, "x", x.device)
        return {"out": Output(x.shape, x.dtype)}

    def plan_forward(self, metas: Operands, settings: Settings, context: LaunchContext) -> RowPlan:
        activation, _ = settings
        written = self.outputs(metas, settings)
        return plan_activation(self.forward_kernel, metas, _result_width(metas), written, activation, context)

    def plan_backward(
        self, metas: _BackwardInputs, wanted: Outputs, settings: Settings, context: LaunchContext
    ) -> RowPlan:
        activation, _ = settings
        written = {f"d_{name}": gradient for name, gradient in wanted.items()}
        return plan_activation(self.backward_kernel, metas, _result_width(metas), written, activation, context)

    def forward_pointers(self, operands: Operands, results: Tensors, settings: Settings) -> Pointers:
        _, gate_first = settings
        return *_gate_and_up(operands.x, operands.up, gate_first), results["out"]

    def backward_pointers(self, inputs: _BackwardInputs, gradients: Tensors, settings: Settings) -> Pointers:
        _, gate_first = settings
        written = gradients.get("x"), gradients.get("up")
        if inputs.up is None:
            written = _gate_and_up(gradients["x"], None, gate_first)
        return inputs.d_out, *_gate_and_up(inputs.x, inputs.up, gate_first), *written

    def formula(self, operands: Operands, settings: Settings) -> Tensors:
        activation, gate_first = settings
        gate, up = _gate_and_up(operands.x.float(), operands.up, gate_first)
        share, _ = _share_and_slope(gate, activation)
        return {"out": gate * share * up}

    def gradient_formula(self, inputs: _BackwardInputs, wanted: Outputs, settings: Settings) -> Tensors:
        activation, gate_first = settings
        gate, up = _gate_and_up(inputs.x.float(), inputs.up, gate_first)
        share, slope = _share_and_slope(gate, activation)
        d_gate, d_up = inputs.d_out * (share + gate * slope) * up, inputs.d_out * (gate * share)
        if inputs.up is not None:
            return {"x": d_gate, "up": d_up}
        return {"x": torch.cat([d_gate, d_up] if gate_first else [d_up, d_gate], -1)}

    def recorded(self, metas: Operands, settings: Settings) -> dict[str, object]:
        activation, _ = settings
        return recorded_activation(self.name, metas, _result_width(metas), activation)


GATED_ACTIVATION = register_operator(
    _GatedActivation(
        name="gated_activation",
        operands=Operands,
        backward_inputs=_BackwardInputs,
        arguments=("x", "up"),
        required=("x",),
        settings=("str activation", "bool gate_first"),
        forward_kernel=activation_kernel("gated_activation", "forward"),
        backward_kernel=activation_kernel("gated_activation", "backward"),
    )
)


def gated_activation(
    x: Tensor, up: Tensor | None = None, *, activation: str = "silu", gate_first: bool = True
) -> Tensor:
    """Computes `activation(x) * up`, as in SwiGLU and GEGLU. Backward needs only these inputs.

    Args:
        x: `[..., W]`, or `[..., 2 * W]` if it holds both halves. Each operand may be float32, float16 or bfloat16,
            with any strides.
        up: Of x's shape. None says that x is packed, and then backward writes one packed gradient.
        activation: `"silu"`, `"gelu"` or `"gelu_tanh"`.
        gate_first: Whether the first half of a packed x is the activated one.

    Returns:
        A contiguous `[..., W]` tensor with x's dtype, computed in float32 and rounded once.

    Raises:
        ArgumentError: If an operand has another shape, dtype or device than these, or the activation is unknown.
    """
    (out,) = call(GATED_ACTIVATION, Operands(x, up), (str(activation), bool(gate_first)))
    return out
