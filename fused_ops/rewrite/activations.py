"""The ways to read a node as an activation."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Node

from fused_ops.backends import CPU
from fused_ops.rewrite.matches import ActivationMatch, GeluMatch, Match, Operand, operand
from fused_ops.rewrite.nodes import (
    arguments,
    cast_input,
    dimension,
    example,
    lies_in_order,
    same_shape,
    tensor_pairs,
    traced_value,
)
from fused_ops.rewrite.parts import are_both_parts, part_at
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


def joined_gelus(node: Node) -> Iterator[GeluMatch]:
    """Reads `cat([prefix, gelu(x)], -1)`. The kernel writes its result in place there, which gains on any device."""
    given = arguments(node, "cat", "tensors", "dim") or {}
    pair, rank = given.get("tensors"), example(node).dim()
    if not isinstance(pair, (tuple, list)) or len(pair) != 2 or dimension(given.get("dim", 0), rank) != rank - 1:
        return
    prefix, activated = pair
    found, result = _activated(activated), example(node)
    if found is None or found.activation != "gelu_tanh" or found.inner != (activated,):
        return
    are_alike = all((example(one).dtype, example(one).dim()) == (result.dtype, rank) for one in (prefix, found.gate))
    if are_alike and lies_in_order(result, range(rank)) and traced_value(example(found.gate).shape[-1]):
        inner = (activated, node)
        yield GeluMatch(root=node, anchor=activated, inner=inner, operand=Operand(found.gate), prefix=Operand(prefix))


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
