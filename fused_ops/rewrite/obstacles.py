"""Every reason not to replace an expression by its operator. When in doubt, there is one."""

import math

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fused_ops import torch_internals
from fused_ops.checks import FLOATS, dtype_name
from fused_ops.ops.modulation.formula import STREAMS
from fused_ops.ops.norm_rope.formula import TABLE_DTYPES, WIDEST_HEAD
from fused_ops.rewrite.effects import Effects, storages
from fused_ops.rewrite.escapes import Escapes
from fused_ops.rewrite.lanes import BLANKS
from fused_ops.rewrite.matches import GeluMatch, HeadsMatch, Match, ModulationMatch
from fused_ops.rewrite.nodes import (
    cast_input,
    constant,
    depends_on_data,
    example,
    fix,
    is_only_for,
    is_tensor,
    memory_order,
    name_of,
    same_shape,
    same_size,
    traced_value,
)
from fused_ops.rewrite.options import RewriteOptions

_ROTATION_DTYPES = (*TABLE_DTYPES, torch.complex64, torch.complex128)
_VARIES = "its last size may vary, and each would need a kernel of its own"


def _values(match: Match) -> list[Node]:
    return [*(given.node for given in match.inputs), *match.nodes]


def _rotation_values(match: Match) -> set[Node]:
    """Returns the tables, and what lies inside a rotation. Models often keep those in float64."""
    if not isinstance(match, HeadsMatch) or not match.rotations:
        return set()
    return {*(piece.table for piece in match.pieces), *match.inner}


def _of_types(match: Match) -> str | None:
    of_rotations = _rotation_values(match)
    for node in filter(is_tensor, _values(match)):
        tensor = example(node)
        if not torch_internals.is_plain_fake(tensor) or tensor.layout != torch.strided:
            return "it has a tensor that is not a plain dense one, such as a DTensor"
        if tensor.is_meta:
            return "its tensors are on the meta device"
        if tensor.device != match.result.device:
            return "its tensors are on different devices"
        if tensor.dtype not in (_ROTATION_DTYPES if node in of_rotations else FLOATS):
            return f"it has a tensor of dtype {dtype_name(tensor.dtype)}"
    return None


def _of_eps(eps: float | Node) -> str | None:
    if isinstance(eps, Node):
        if is_tensor(eps) or depends_on_data(eps):
            return "its eps depends on a tensor's data"
        is_of_a_size = any(symbol.is_integer for symbol in free_symbols(example(eps)))
        return "its eps depends on a dynamic size" if is_of_a_size else None
    return None if isinstance(eps, (int, float)) and 0 <= eps < math.inf else f"its eps is {eps}"


def _of_roundings(match: Match) -> str | None:
    """The kernel does not round on the way. A rounding to neither the input's dtype nor the result's is meant."""
    harmless = (torch.float64, torch.float32, match.x.dtype, match.result.dtype)
    for node in match.inner:
        if (cast_input(node, TABLE_DTYPES) or name_of(node) in BLANKS) and example(node).dtype not in harmless:
            return f"it rounds to {dtype_name(example(node).dtype)} on the way"
    return None


def _of_heads(match: HeadsMatch) -> str | None:
    for stream in match.streams:
        for given in (stream.weight, stream.bias):
            if given is not None and not same_shape(given.shape, example(stream.x.node).shape[-1:]):
                return "its weight or bias is broadcast along the last dimension"
    width = constant(match.result.shape[-1])
    if width is None:
        return "the size of its heads is dynamic"
    if width > WIDEST_HEAD and not _can_be_cut_into_heads(match, width):
        return f"its heads have more than {WIDEST_HEAD} elements"
    return _of_eps(match.other_eps)


def _can_be_cut_into_heads(match: HeadsMatch, width: int) -> bool:
    if match.result.dim() != 3 or match.token_dims[0] != 1 or (match.norm and match.streams[0].weight is None):
        return False
    return all(rotation.interleaved and rotation.rotary_dim == width for rotation in match.rotations)


def _of_shapes(match: Match) -> str | None:
    if isinstance(match, HeadsMatch):
        return _of_heads(match)
    if not isinstance(match, ModulationMatch):
        return None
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


def _of_layout(match: Match) -> str | None:
    return None if memory_order(match.result) is not None else "its result has gaps or overlaps in memory"


class Obstacles:
    def __init__(self, graph: Graph, options: RewriteOptions) -> None:
        self.effects = Effects(graph)
        self.escapes = Escapes(graph, self.effects)
        self.options = options

    def _is_unrelated_assignment(self, node: Node, match: Match) -> bool:
        """The rotation of q often comes between the norm of k and its rotation. Any two inputs may share memory."""
        target = node.all_input_nodes[:1]
        if name_of(node) != "setitem" or self.escapes.is_input(target[0]):
            return False
        return storages(target).isdisjoint(storages(_values(match)))

    def _of_effects(self, match: Match) -> str | None:
        # The operator reads all its operands where the expression ends, under the modes that hold there.
        for between in self.effects.among(match.nodes):
            if not self._is_unrelated_assignment(between, match):
                name = getattr(between.target, "__name__", between.target)
                return f"{name} comes in the middle of it, and may write to a tensor or switch a mode"
        position = self.effects.position
        if any(position[user] < position[match.end] for user in match.root.users if not is_only_for(user, match.nodes)):
            return "its result is read before it is complete"
        if self.effects.reshapes_after(match.end, _values(match)):
            return "one of its tensors is later reshaped or detached in place"
        saved = [given.node for given in match.saved]
        if match.summed is not None and match.result.requires_grad:
            saved.append(match.summed)
        if self.effects.writes_after(match.end, saved):
            return "a tensor that its backward would need may be overwritten later"
        return None

    def _of_escapes(self, match: Match) -> str | None:
        summed = match.summed if match.result.requires_grad else None
        if self.options.with_inductor:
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

    def _of_width(self, match: Match) -> str | None:
        """A kernel is built for each last size. This comes last, since it may add a guard."""
        width, known = match.result.shape[-1], self.options.widths
        is_a_plain_sum = isinstance(match, ModulationMatch) and match.operands.branch and not match.operands.gate
        if match.norm or is_a_plain_sum or constant(width) is not None:
            return None
        if known is None:
            return _VARIES if isinstance(match, GeluMatch) else None
        if traced_value(width) not in known:
            return _VARIES
        fix(width)
        return None

    def find(self, match: Match) -> str | None:
        return (
            match.flaw
            or _of_types(match)
            or _of_eps(match.eps)
            or _of_roundings(match)
            or _of_shapes(match)
            or self._of_effects(match)
            or self._of_escapes(match)
            or _of_layout(match)
            or self._of_width(match)
        )
