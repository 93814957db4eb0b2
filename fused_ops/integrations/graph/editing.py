"""The edits to a graph."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fused_ops.integrations.graph.consumers import wanted_dtype
from fused_ops.integrations.graph.effects import Effects
from fused_ops.integrations.graph.escapes import Escapes
from fused_ops.integrations.graph.matches import Match, Operand
from fused_ops.integrations.graph.nodes import cast_input, example, name_of
from fused_ops.integrations.graph.private_copy import PRIVATE_COPY
from fused_ops.ops.modulation import functions


def drop_idle_casts(graph: Graph) -> None:
    """A cast to a tensor's own dtype returns that tensor. Models are full of them, and they would hide its users."""
    for node in list(graph.nodes):
        source = cast_input(node)
        if source is not None and example(source) is example(node):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _argument(graph: Graph, given: Operand, rank: int) -> Node:
    node = given.node
    for view in given.views:
        # The view was of a fresh result. This tensor's strides may not allow it.
        target = "reshape" if name_of(view) == "view" else view.target
        node = graph.create_node(view.op, target, (node, *view.args[1:]), dict(view.kwargs))
    if 1 < len(given.shape) < rank:  # PyTorch aligns it at the right, and the operators would take it as per sample
        node = graph.call_function(operator.getitem, (node, (None,) * (rank - len(given.shape))))
    return node


def _call(graph: Graph, match: Match, arguments: list[Any], as_op: bool) -> dict[str, Node]:
    """The results by name. Inductor caches a graph of registered ops, but the functions cost the host less."""
    name, results = match.operator.name, match.operator.results
    if as_op:
        call = graph.call_function(getattr(torch.ops.fused_ops, name).default, tuple(arguments))
    else:
        call = graph.call_function(getattr(functions, name), tuple(arguments))
    streams = [result for result in results if result in ("out", "summed")]
    if len(results if as_op else streams) == 1:
        return {streams[0]: call}
    return {result: graph.call_function(operator.getitem, (call, index)) for index, result in enumerate(streams)}


def _exposed_operands(match: Match, escapes: Escapes) -> list[str]:
    """Returns the operands that backward needs and that later code may overwrite without autograd's noticing.

    Those are results of this graph that share memory with an output, since Inductor gives each view a version counter
    of its own. The code as written may have saved a copy, such as `1 + scale`, and then such a write is legal.
    """
    exposed = []
    for name in match.saved:
        node = getattr(match.operands, name).node
        is_saved_as_written = any(
            name_of(call) == "layer_norm" and call.args[:1] == (node,) and example(call).dtype == example(node).dtype
            for call in match.inner
        )
        if escapes.is_returned(node) and not escapes.is_input(node) and not is_saved_as_written:
            exposed.append(name)
    return exposed


def _insert(graph: Graph, match: Match, dtype: torch.dtype, to_copy: list[str], as_op: bool) -> None:
    given = {name: _argument(graph, item, match.result.dim()) for name, item in match.operands.given().items()}
    for name in to_copy:
        given[name] = graph.call_function(PRIVATE_COPY, (given[name],))
    # The results have x's dtype, so for any other the operator works in float32.
    stored = match.operands.x.dtype
    if stored != torch.float32 and stored != (dtype if match.summed is None else example(match.summed).dtype):
        given["x"], stored = graph.call_method("float", (given["x"],)), torch.float32
    arguments: list[Any] = [given.get(name) for name in match.operator.arguments]
    if match.norm is not None:
        # An op's float is fixed only after Inductor's cache has been searched, unless it is fixed here.
        arguments.append(float(example(match.eps)) if as_op and isinstance(match.eps, Node) else match.eps)
    results = _call(graph, match, arguments, as_op)

    result = results["out"] if "out" in results else results["summed"]
    if stored != dtype:
        result = graph.call_method("to", (result, dtype))
    match.root.replace_all_uses_with(result)
    if match.summed is not None:
        own = match.nodes
        match.summed.replace_all_uses_with(results["summed"], delete_user_cb=lambda user: user not in own)


def replace_matches(graph: Graph, matches: list[Match], as_op: bool) -> None:
    """`matches` are in the graph's order."""
    dtypes = {match.root: wanted_dtype(match) for match in matches}
    escapes = Escapes(graph, Effects(graph))
    copies = {match.root: _exposed_operands(match, escapes) if as_op else [] for match in matches}
    # From the end, so that a call that reads an earlier expression is in the graph when that one is replaced.
    for match in reversed(matches):
        with graph.inserting_before(match.root):
            _insert(graph, match, dtypes[match.root], copies[match.root], as_op)
    # Not `eliminate_dead_code`, which takes `x[...] = y` for dead.
    replaced = {node for match in matches for node in match.nodes}
    for node in reversed(graph.nodes):
        if node in replaced and not node.users:
            graph.erase_node(node)
