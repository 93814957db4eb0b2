"""Tidies the sizes in a graph, before any expression is sought."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fused_ops.rewrite.effects import Effects
from fused_ops.rewrite.nodes import (
    constant,
    example,
    is_shape_query,
    is_tensor,
)

_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


class _Sizes:
    """Computes sizes from the graph's inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph, effects = graph, Effects(graph)
        self._nodes: dict[Any, Node] = {}  # by their expressions
        self._dimensions: dict[Any, tuple[Node, int]] = {}
        for node in graph.find_nodes(op="placeholder"):
            if isinstance(example(node), torch.SymInt):
                self._nodes.setdefault(example(node).node.expr, node)
            elif is_tensor(node) and not example(node).is_nested and not effects.reshapes_after(node, [node]):
                for dim, size in enumerate(example(node).shape):
                    if isinstance(size, torch.SymInt):
                        self._dimensions.setdefault(size.node.expr, (node, dim))

    def _knows(self, expression: Any) -> bool:
        if expression.is_Integer or expression in self._nodes or expression in self._dimensions:
            return True
        return type(expression).__name__ in _ARITHMETIC and all(map(self._knows, expression.args))

    def _apply(self, function: Any, left: int | Node, right: int | Node) -> Node:
        node = self._graph.call_function(function, (left, right))
        node.meta["example_value"] = function(
            *[example(one) if isinstance(one, Node) else one for one in (left, right)]
        )
        return node

    def _write(self, expression: Any) -> int | Node:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._nodes and expression in self._dimensions:
            tensor, dim = self._dimensions[expression]
            self._nodes[expression] = self._graph.call_method("size", (tensor, dim))
            self._nodes[expression].meta["example_value"] = example(tensor).shape[dim]
        elif expression not in self._nodes:
            apply = functools.partial(self._apply, _ARITHMETIC[type(expression).__name__])
            self._nodes[expression] = functools.reduce(apply, map(self._write, expression.args))  # type: ignore[assignment]
        return self._nodes[expression]

    def of(self, size: int | torch.SymInt) -> int | Node | None:
        """Returns a constant, or a node that it has written. It is None for a size that the inputs do not give."""
        if isinstance(size, int) or constant(size) is not None:
            return constant(size)
        return self._write(size.node.expr) if self._knows(size.node.expr) else None


def _substitute(node: Node, value: int | Node) -> None:
    for user in list(node.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda one: value if one is node else one)


def read_sizes_from_inputs(graph: Graph) -> None:
    """Makes the graph compute each size from its inputs. A read of `normed.shape` is then no use of `normed`."""
    sizes, queries = _Sizes(graph), [node for node in graph.nodes if is_shape_query(node)]
    outputs = {given for node in graph.find_nodes(op="output") for given in node.all_input_nodes}
    for node in queries:
        value = example(node)
        with graph.inserting_before(node):
            if isinstance(value, torch.SymInt):
                found = sizes.of(value)
                if isinstance(found, Node) or (found is not None and node not in outputs):  # an output must be a node
                    _substitute(node, found)
            elif any(map(is_tensor, node.all_input_nodes)) and None not in (parts := list(map(sizes.of, value))):
                whole = graph.call_function(torch.Size, (parts,))
                whole.meta["example_value"] = value
                _substitute(node, whole)
    for node in reversed(graph.nodes):
        if is_shape_query(node) and not node.users:
            graph.erase_node(node)
