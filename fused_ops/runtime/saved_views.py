"""Keeps autograd's version check on what an op saves under torch.compile.

If a compiled forward saves a view of one of its inputs, Inductor hands autograd a tensor that shares the input's memory
but not its version counter. A later write to the input then changes the gradients without an error. For torch's own ops
the view is taken again in backward, so that the input itself is saved. A custom op has to ask for that.
"""

import operator

from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from fused_ops import torch_internals

# A node is saved after all if one of its users belongs to a later checkpoint.
_LAST_CHECKPOINT = 2**62


def _is_view(node: Node) -> bool:
    if isinstance(node.target, torch_internals.Op):
        return torch_internals.makes_a_view(node.target)
    return node.target is operator.getitem


def _is_view_of_an_input(node: Node) -> bool:
    source = node.args[0] if _is_view(node) else None
    return isinstance(source, Node) and (source.op == "placeholder" or _is_view_of_an_input(source))


def recompute_views_of_inputs() -> None:
    """Marks the views in the graph that is being traced, if any. Call it from an op's `setup_context`.

    It does not stop at the op's own operands, since Inductor may drop a copy that stands between them and a view.
    """
    graph = torch_internals.graph_being_traced()
    if graph is None:
        return
    for node in reversed(graph.nodes):
        if node.meta.get("fused_ops_visited"):
            break
        node.meta["fused_ops_visited"] = True
        if _is_view_of_an_input(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta["ac_graph_id"] = _LAST_CHECKPOINT
