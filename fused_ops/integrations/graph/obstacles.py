"""Every reason not to replace an expression by its operator. When in doubt, there is one."""

import math

import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fused_ops.checks import FLOATS, dtype_name
from fused_ops.integrations.graph.consumers import values_of_free_layout
from fused_ops.integrations.graph.effects import Effects
from fused_ops.integrations.graph.escapes import Escapes
from fused_ops.integrations.graph.matches import Match
from fused_ops.integrations.graph.nodes import (
    cast_input,
    depends_on_data,
    example,
    is_contiguous,
    is_tensor,
    same_shape,
    same_size,
)
from fused_ops.ops.modulation.records import STREAMS


def _values(match: Match) -> list[Node]:
    return [*(given.node for given in match.operands.given().values()), *match.nodes]


def _of_types(match: Match) -> str | None:
    for tensor in [example(node) for node in _values(match) if is_tensor(node)]:
        if type(tensor) is not FakeTensor or tensor.layout != torch.strided:
            return "it has a tensor that is not a plain dense one, such as a DTensor"
        if tensor.device != match.result.device:
            return "its tensors are on different devices"
        if tensor.dtype not in FLOATS:
            return f"it has a tensor of dtype {dtype_name(tensor.dtype)}"
    return None


def _of_eps(match: Match) -> str | None:
    eps = match.eps
    if isinstance(eps, Node):
        if is_tensor(eps) or depends_on_data(eps):
            return "its eps depends on a tensor's data"
        is_of_a_size = any(symbol.is_integer for symbol in free_symbols(example(eps)))
        return "its eps depends on a dynamic size" if is_of_a_size else None
    return None if isinstance(eps, (int, float)) and 0 <= eps < math.inf else f"its eps is {eps}"


def _of_roundings(match: Match) -> str | None:
    """The kernel does not round on the way. A rounding to neither the input's dtype nor the result's is meant."""
    harmless = (torch.float32, match.operands.x.dtype, match.result.dtype)
    for node in match.inner:
        if cast_input(node) is not None and example(node).dtype not in harmless:
            return f"it rounds to {dtype_name(example(node).dtype)} on the way"
    return None


def _of_shapes(match: Match) -> str | None:
    shape = match.result.shape
    if len(shape) < 2:
        return "it has fewer than two dimensions"
    for name, given in match.operands.given().items():
        label = match.operator.labels[name]
        if name in STREAMS and not same_shape(given.shape, shape):
            return f"its {label} is broadcast"
        if not given.shape or not same_size(given.shape[-1], shape[-1]):
            return f"its {label} is broadcast along the last dimension"
    return None


class Obstacles:
    def __init__(self, graph: Graph, with_inductor: bool) -> None:
        self.effects = Effects(graph)
        self.escapes = Escapes(graph, self.effects)
        self._with_inductor = with_inductor
        self._free_layouts = values_of_free_layout(graph)

    def _of_effects(self, match: Match) -> str | None:
        # The operator reads all its operands where the expression ends, under the modes that hold there.
        if between := self.effects.first_among(match.nodes):
            name = getattr(between.target, "__name__", between.target)
            return f"{name} comes in the middle of it, and may write to a tensor or switch a mode"
        if self.effects.reshapes_after(match.root, _values(match)):
            return "one of its tensors is later reshaped or detached in place"
        saved = [getattr(match.operands, name).node for name in match.saved]
        if match.summed is not None and match.result.requires_grad:
            saved.append(match.summed)
        if self.effects.writes_after(match.root, saved):
            return "a tensor that its backward would need may be overwritten later"
        return None

    def _of_escapes(self, match: Match) -> str | None:
        summed = match.summed if match.result.requires_grad else None
        if self._with_inductor:
            # The whole graph is one node to autograd. Inductor's view of the sum would not share its version counter.
            return "a view of its sum is returned" if summed and self.escapes.is_returned_as_view(summed) else None
        bypassed = [node for node in match.nodes.difference(match.inner) if is_tensor(node)]
        if any(example(node).requires_grad and self.escapes.is_returned(node) for node in bypassed):
            return "a value inside it is returned, and would lose part of its gradient"
        if summed is not None:
            # Autograd runs the operator's backward as a whole, so the sum must get no gradient unless the norm does.
            past_the_norm = self.escapes.gradient_sources(summed, without=match.nodes)
            if not past_the_norm <= self.escapes.gradient_sources(match.root, without=set()):
                return "its sum can get a gradient while its norm gets none"
        return None

    def _of_layout(self, match: Match) -> str | None:
        if is_contiguous(match.result) or match.root in self._free_layouts:
            return None
        return "its result is not contiguous, and later code may rely on its strides"

    def find(self, match: Match) -> str | None:
        return (
            match.flaw
            or _of_types(match)
            or _of_eps(match)
            or _of_roundings(match)
            or _of_shapes(match)
            or self._of_effects(match)
            or self._of_escapes(match)
            or self._of_layout(match)
        )
