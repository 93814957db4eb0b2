"""The edits to a graph."""

import torch
from torch.fx import Graph, Node

from fused_ops.rewrite.calls import CallWriter
from fused_ops.rewrite.casts import wanted_dtype
from fused_ops.rewrite.effects import Effects
from fused_ops.rewrite.escapes import Escapes
from fused_ops.rewrite.layouts import keep_strides
from fused_ops.rewrite.matches import Match
from fused_ops.rewrite.nodes import example, is_shape_query, lies_in_order, name_of


def _exposed_inputs(match: Match, escapes: Escapes) -> set[Node]:
    """Returns the inputs that backward needs and that later code may overwrite without autograd's noticing.

    Those are results of this graph that share memory with an output, since Inductor gives each view a version counter
    of its own. The code as written may have saved a copy, such as `1 + scale`, and then such a write is legal.
    """
    exposed = set()
    for node in [given.node for given in match.saved]:
        is_saved_as_written = any(
            name_of(call) == "layer_norm" and call.args[:1] == (node,) and example(call).dtype == example(node).dtype
            for call in match.inner
        )
        if escapes.is_returned(node) and not escapes.is_input(node) and not is_saved_as_written:
            exposed.add(node)
    return exposed


def _replace(graph: Graph, match: Match, dtype: torch.dtype, to_copy: set[Node], as_op: bool) -> set[Node]:
    """Returns the results that are laid out otherwise than the values that they replace."""
    # The results have x's dtype, so for any other the operator works in float32.
    stored = dtype if match.summed is None else example(match.summed).dtype
    widens_x = match.x.dtype not in (torch.float32, stored)
    out, order, summed = CallWriter(graph, as_op, to_copy, widens_x).write(match)
    if (torch.float32 if widens_x else match.x.dtype) != dtype:
        out = graph.call_method("to", (out, dtype))

    rearranged, own = set(), match.nodes
    for old, new in ((match.root, out), (match.summed, summed)):
        if old is not None and new is not None:
            old.replace_all_uses_with(new, delete_user_cb=lambda user: user not in own)
            if not lies_in_order(example(old), order):
                new.meta["example_value"] = example(old)
                rearranged.add(new)
    return rearranged


def replace_matches(graph: Graph, matches: list[Match], as_op: bool) -> None:
    """`matches` are in the graph's order."""
    effects, before = Effects(graph), set(graph.nodes)
    escapes = Escapes(graph, effects)
    dtypes = {match.end: wanted_dtype(match) for match in matches}
    copies = {match.end: _exposed_inputs(match, escapes) if as_op else set() for match in matches}
    rearranged = set()
    # From the end, so that a call that reads an earlier expression is in the graph when that one is replaced.
    for match in reversed(matches):
        with graph.inserting_before(match.end.next):
            rearranged |= _replace(graph, match, dtypes[match.end], copies[match.end], as_op)
    # Not `eliminate_dead_code`, which takes `x[...] = y` for dead.
    replaced = {node for match in matches for node in match.nodes}
    for node in reversed(graph.nodes):
        if (node in replaced or (matches and is_shape_query(node))) and not node.users:
            graph.erase_node(node)
    keep_strides(graph, rearranged, set(graph.nodes) - before, effects)
