"""What the code outside a graph can reach. It may hook those values, differentiate by them and overwrite them."""

from torch import Tensor
from torch.fx import Graph, Node

from fused_ops import torch_internals
from fused_ops.rewrite.effects import Effects, storages
from fused_ops.rewrite.nodes import example


def _is_differentiable(node: Node) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in torch_internals.leaves(example(node)))


class Escapes:
    def __init__(self, graph: Graph, effects: Effects) -> None:
        self._effects = effects
        self._outputs = {value for node in graph.find_nodes(op="output") for value in node.all_input_nodes}
        self._output_storages = storages(self._outputs)
        self._input_storages = storages([*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")])

    def is_returned(self, node: Node) -> bool:
        """Returns whether the value shares its memory with an output."""
        return not storages([node]).isdisjoint(self._output_storages)

    def is_returned_as_view(self, node: Node) -> bool:
        return not storages([node]).isdisjoint(storages(self._outputs - {node}))

    def is_input(self, node: Node) -> bool:
        """Returns whether the value shares its memory with an input."""
        return not storages([node]).isdisjoint(self._input_storages)

    def gradient_sources(self, start: Node, without: set[Node]) -> set[Node]:
        """Returns the outputs from which a gradient can flow back to `start`, on a path that avoids `without`.

        A write counts as an output, since the graph has no edge from it to those that read the tensor later.
        """
        reached, waiting = {start}, [start]
        while waiting:
            for user in waiting.pop().users:
                if user not in reached and user not in without:
                    if self._effects.writes(user):
                        reached.add(user)
                    if _is_differentiable(user):
                        reached.add(user)
                        waiting.append(user)
        return {node for node in reached if node in self._outputs or self._effects.writes(node)}
