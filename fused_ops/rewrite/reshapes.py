"""Gives a rotation an end that has the shape of its start."""

from torch.fx import Graph, Node

from fused_ops.ops.norm_rope.formula import TABLE_DTYPES
from fused_ops.rewrite.effects import Effects
from fused_ops.rewrite.nodes import cast_input, constant, example, is_tensor, name_of, view_input


def join_partners_first(graph: Graph) -> None:
    """Splits a reshape that joins a head's pairs and also the heads, so that a rotation ends in whole heads."""
    effects = Effects(graph)
    for node in list(graph.nodes):
        source = view_input(node) if name_of(node) in ("view", "reshape", "flatten") else None
        if source is None or not is_tensor(source) or example(source).dim() not in (4, 5):
            continue
        pairs, is_flatten = example(source), name_of(node) == "flatten"
        if 2 not in map(constant, pairs.shape[-2:]) or example(node).dim() > pairs.dim() - 2:
            continue
        if is_flatten and (len(node.args) != 2 or node.kwargs or (constant(node.args[1]) or -1) < 0):
            continue
        with graph.inserting_before(node):
            heads = graph.call_method("flatten", (source, -2))
        with pairs.fake_mode:
            heads.meta = source.meta | {"example_value": pairs.flatten(-2)}
        node.update_arg(0, heads)
        _cast_before(graph, node, heads, effects)


def _cast_before(graph: Graph, reshape: Node, heads: Node, effects: Effects) -> None:
    """Moves a cast that follows the reshape in front of it, where it ends the rotation."""
    if len(reshape.users) != 1:
        return
    (cast,) = reshape.users
    if cast_input(cast, TABLE_DTYPES) is not reshape or effects.among({reshape, cast}):
        return
    with graph.inserting_before(reshape):
        early = graph.call_method("to", (heads, example(cast).dtype))
    with example(heads).fake_mode:
        early.meta = cast.meta | {"example_value": example(heads).to(example(cast).dtype)}
    reshape.update_arg(0, early)
    reshape.meta["example_value"] = example(cast)
    cast.replace_all_uses_with(reshape)
    graph.erase_node(cast)
