"""The ways to read a node as an activation."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Node

from fused_ops.backends import CPU
from fused_ops.integrations.graph.matches import ActivationMatch, GeluMatch, Match, Operand, operand
from fused_ops.integrations.graph.nodes import arguments, cast_input, example, lies_in_order, same_shape, tensor_pairs
from fused_ops.integrations.graph.parts import are_both_parts, part_at
from fused_ops.runtime.scope import context_for

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


class _Activated(NamedTuple):
    gate: Node
    activation: str
    inner: tuple[Node, ...]


def _activated(node: Node) -> _Activated | None:
    if source := cast_input(node):
        found = _activated(source)
        return found and found._replace(inner=(*found.inner, node))
    if (given := arguments(node, "silu", "input", "inplace")) and not given.get("inplace"):
        return _Activated(given["input"], "silu", (node,))
    if given := arguments(node, "gelu", "input", "approximate"):
        return _Activated(given["input"], _GELUS[given.get("approximate", "none")], (node,))
    for gate, share in tensor_pairs(node, "mul"):
        if arguments(share, "sigmoid", "input") == {"input": gate}:
            return _Activated(gate, "silu", (share, node))
    return None


def _lone_gelus(node: Node) -> Iterator[GeluMatch]:
    """The kernel moves the same bytes as torch's, so it gains only where arithmetic is the limit: a CPU's tanh.

    A result that is not contiguous would lose that gain to copies.
    """
    found, result = _activated(node), example(node)
    if found is None or found.activation != "gelu_tanh" or cast_input(node) or not result.dim():
        return
    if result.is_cpu and context_for(result.device).backend is CPU and lies_in_order(result, range(result.dim())):
        yield GeluMatch(root=node, anchor=node, inner=(node,), operand=operand(found.gate))


def activation_readings(node: Node) -> Iterator[Match]:
    if source := cast_input(node):
        for match in activation_readings(source):
            if match.x.dtype == example(node).dtype:  # the kernel rounds to it anyway
                yield match.through(node)
    yield from _lone_gelus(node)
    for activated, other in tensor_pairs(node, "mul"):
        found = _activated(activated)
        if found is None or not same_shape(example(found.gate).shape, example(other).shape) or not example(node).dim():
            continue
        gate, up = operand(found.gate), operand(other)
        shared = {"root": node, "anchor": node, "inner": (*found.inner, node), "activation": found.activation}
        gate_part, up_part = part_at(gate.node), part_at(up.node)
        if gate_part and up_part and are_both_parts(gate_part, up_part) and gate_part.dim == example(node).dim() - 1:
            packed = Operand(gate_part.whole).bypassing(*gate_part.nodes, *up_part.nodes, *gate.bypassed, *up.bypassed)
            yield ActivationMatch(gate=packed, up=None, gate_first=gate_part.is_first, **shared)  # type: ignore[arg-type]
        yield ActivationMatch(gate=gate, up=up, **shared)  # type: ignore[arg-type]
