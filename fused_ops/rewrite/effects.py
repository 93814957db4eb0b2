"""What the nodes of a graph may do besides giving a value. Dynamo's graph still has writes and mode switches."""

import inspect
from collections.abc import Iterable

from torch import Tensor
from torch.fx import Graph, Node

from fused_ops import torch_internals
from fused_ops.rewrite.nodes import example, name_of

CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")
_WRITING_OPERATORS = (
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
)
# These may write to any argument, though their names do not say so.
_QUIET_WRITERS = ("embedding_bag", "setattr")
# These update the running statistics that come after their input.
_STATISTICS_WRITERS = ("batch_norm", "native_batch_norm", "instance_norm")
# These change a tensor's metadata, and Dynamo's example then shows only the last state.
_RESHAPERS = (
    *("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "detach_", "requires_grad_"),
)


def _option(node: Node, name: str) -> object:
    """Returns an argument that may be given by keyword or, to a function written in Python, by position."""
    parameters = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else ()
    return node.kwargs.get(name, dict(zip(parameters, node.args, strict=False)).get(name))


def _switches_autocast(node: Node) -> bool:
    return getattr(node.target, "__name__", "") in torch_internals.AUTOCAST_SWITCHES


def _written(node: Node) -> list[Node] | None:
    """Returns the inputs that the node may write to, or None if it surely has no effect at all."""
    if node.op in ("placeholder", "get_attr", "output"):
        return None
    if _switches_autocast(node):  # the examples' dtypes show theirs
        return None
    if isinstance(node.target, (torch_internals.Op, torch_internals.Overloads)):
        return None if torch_internals.is_pure(node.target) else node.all_input_nodes
    if getattr(node.target, "__module__", None) == "einops.einops":  # which older releases of torch do not trace
        return None
    if isinstance(node.target, torch_internals.HigherOrderOp) and node.target.name() in CHECKPOINTS:
        body = getattr(node.graph.owning_module, node.all_input_nodes[0].target)  # type: ignore[arg-type]
        return node.all_input_nodes if any(map(_written, body.graph.nodes)) else None
    name = name_of(node)
    if name is None or name.startswith("_") or name in _QUIET_WRITERS or "out" in node.kwargs:
        return node.all_input_nodes
    if name in _STATISTICS_WRITERS:
        return [given for given in node.all_input_nodes if given not in node.args[:1]]
    if name == "embedding" and _option(node, "max_norm") is not None:  # which rescales rows of the table
        return node.all_input_nodes
    is_operator = getattr(node.target, "__module__", None) == "_operator"  # whose `and_` and `or_` write nothing
    if name in _WRITING_OPERATORS or (name.endswith("_") and not is_operator) or _option(node, "inplace"):
        return node.all_input_nodes[:1] if node.args else node.all_input_nodes
    return None if example(node) is not None else []


def storages(nodes: Iterable[Node]) -> set[int]:
    tensors = [leaf for node in nodes for leaf in torch_internals.leaves(example(node)) if isinstance(leaf, Tensor)]
    return {identity for identity in map(torch_internals.storage_identity, tensors) if identity is not None}


class Effects:
    def __init__(self, graph: Graph) -> None:
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self._writes = {node: storages(inputs) for node in graph.nodes if (inputs := _written(node)) is not None}
        self._autocast_switches = list(filter(_switches_autocast, graph.nodes))

    def writes(self, node: Node) -> bool:
        """Returns whether the node may write to a tensor."""
        return bool(self._writes.get(node))

    def among(self, nodes: set[Node]) -> list[Node]:
        """Returns the other nodes with an effect that come between the first of these and the last."""
        positions = [self.position[node] for node in nodes]
        first, last = min(positions), max(positions)
        return [node for node in self._writes if first < self.position[node] < last and node not in nodes]

    def switches_autocast_between(self, one: Node, other: Node) -> bool:
        first, last = sorted((self.position[one], self.position[other]))
        return any(first < self.position[node] < last for node in self._autocast_switches)

    def _writers_after(self, start: Node, values: Iterable[Node]) -> list[Node]:
        memory = storages(values)
        later = [node for node in self._writes if self.position[node] > self.position[start]]
        return [node for node in later if self._writes[node] & memory]

    def writes_after(self, start: Node, values: Iterable[Node]) -> bool:
        return bool(self._writers_after(start, values))

    def reshapes_after(self, start: Node, values: Iterable[Node]) -> bool:
        return any(name_of(node) in _RESHAPERS for node in self._writers_after(start, values))
