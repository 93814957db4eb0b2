"""Every reason not to replace an expression by its operator. When in doubt, there is one."""

import math

import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node

from fused_ops.checks import FLOATS, dtype_name
from fused_ops.integrations.graph.consumers import values_of_free_layout
from fused_ops.integrations.graph.effects import Effects
from fused_ops.integrations.graph.matches import Match
from fused_ops.integrations.graph.nodes import cast_input, depends_on_data, example, is_tensor, same_shape
from fused_ops.ops.rows.records import STREAMS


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
        return "its eps depends on a tensor's data" if is_tensor(eps) or depends_on_data(eps) else None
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
        if not given.shape or given.shape[-1] != shape[-1]:
            return f"its {label} is broadcast along the last dimension"
    return None


class Obstacles:
    def __init__(self, graph: Graph) -> None:
        self.effects = Effects(graph)
        self._free_layouts = values_of_free_layout(graph)

    def _of_effects(self, match: Match) -> str | None:
        # The operator reads all its operands where the expression ends, under the modes that hold there.
        if between := self.effects.first_among(match.nodes):
            name = getattr(between.target, "__name__", between.target)
            return f"{name} comes in the middle of it, and may write to a tensor or switch a mode"
        if self.effects.reshapes_after(match.root, _values(match)):
            return "one of its tensors is later reshaped or detached in place"
        given = match.operands.given()
        saved = [given[name].node for name in given if name not in ("x", "shift")]
        if match.summed is not None:
            saved.append(match.summed)
        elif match.operands.branch is None:
            saved.append(match.operands.x.node)
        if match.result.requires_grad and self.effects.writes_after(match.root, saved):
            return "a tensor that its backward would need may be overwritten later"
        return None

    def _of_layout(self, match: Match) -> str | None:
        if match.result.is_contiguous() or match.root in self._free_layouts:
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
            or self._of_layout(match)
        )
