"""What the code after a value can tell about it. The kernels' results are contiguous, and in x's dtype."""

import torch
from torch.fx import Graph, Node

from fused_ops.integrations.graph.matches import Match
from fused_ops.integrations.graph.nodes import cast_input, example, name_of

# Their results are the same, strides included, for an input of any layout.
_BLIND = ("linear", "layer_norm", "size")
# Their results' values are the same, but their strides follow the input's. None of them draws random numbers.
_PASSING = ("add", "sub", "mul", "div", "addcmul", "pow", "square", "mean", "var", "sqrt", "rsqrt", "rms_norm")


def values_of_free_layout(graph: Graph) -> set[Node]:
    """The values whose strides nothing can depend on: they reach no view, no write and no output of the graph."""
    free: set[Node] = set()

    def is_indifferent(user: Node) -> bool:
        if "out" in user.kwargs:
            return False
        passes_on = name_of(user) in _PASSING or cast_input(user) is not None
        return name_of(user) in _BLIND or (passes_on and user in free)

    for node in reversed(graph.nodes):
        if all(is_indifferent(user) for user in node.users):
            free.add(node)
    return free


def wanted_dtype(match: Match) -> torch.dtype:
    """The expression's dtype, unless autocast is about to round it to x's for every user."""
    stream = match.operands.x.dtype

    def rounds_it(user: Node) -> bool:
        return name_of(user) == "linear" and user.args[:1] == (match.root,) and example(user).dtype == stream

    users = match.root.users
    return stream if users and all(rounds_it(user) for user in users) else match.result.dtype
