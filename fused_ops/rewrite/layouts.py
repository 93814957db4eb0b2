"""Keeps the strides that later code may rely on, where an operator's result is laid out otherwise than eager's.

The difference is allowed to spread through calls whose values do not depend on it. A value is copied into eager's
layout only where it meets anything else, such as a write, a random draw or an output of the graph. If that
value is the result of an operator that can write the layout itself, there is no copy.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fused_ops.ops.modulation import operators
from fused_ops.rewrite.effects import Effects
from fused_ops.rewrite.launches import launcher
from fused_ops.rewrite.nodes import (
    cast_input,
    example,
    is_tensor,
    lies_in_order,
    memory_order,
    name_of,
    view_input,
)
from fused_ops.rows.operands import transposed_order

# Their results are the same, strides included, for an input of any layout.
_BLIND = ("linear", "linears", "add_adapters", "layer_norm", "size")
# Their results are new tensors of the same values, whose strides may follow the input's.
_FRESH = (
    *("add", "sub", "mul", "div", "neg", "addcmul", "pow", "square", "mean", "var", "sqrt", "rsqrt", "rms_norm"),
    *("tanh", "sigmoid", "gelu", "cat", "stack", "repeat_interleave", "matmul", "scaled_dot_product_attention"),
)
_TRANSPOSED: dict[object, Any] = {
    launcher(operators.MODULATE): launcher(operators.MODULATE_TRANSPOSED),
    launcher(operators.GATED_RESIDUAL): launcher(operators.GATED_RESIDUAL_TRANSPOSED),
}


def in_memory_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _is_blind(node: Node) -> bool:
    return name_of(node) in _BLIND and "out" not in node.kwargs


def _draws_random_numbers(node: Node) -> bool:
    if name_of(node) != "scaled_dot_product_attention":
        return False
    dropout: object = node.kwargs.get("dropout_p", node.args[4] if len(node.args) > 4 else 0)
    return dropout != 0


def _can_be_put_in_order(node: Node, effects: Effects) -> bool:
    if not (name_of(node) in _FRESH or cast_input(node)) or "out" in node.kwargs or _draws_random_numbers(node):
        return False
    return is_tensor(node) and memory_order(example(node)) is not None and not effects.reshapes_after(node, [node])


def _may_be_an_alias(user: Node, node: Node) -> bool:
    return view_input(user) is node or name_of(user) == "contiguous"


def _put_in_order(graph: Graph, node: Node) -> None:
    tensor = example(node)
    if node.target in _TRANSPOSED and lies_in_order(tensor, transposed_order(tensor.dim())):
        node.target = _TRANSPOSED[node.target]
        return
    with graph.inserting_after(node):
        ordered = graph.call_function(in_memory_order, (node, memory_order(tensor)))
    for user in [user for user in node.users if user is not ordered]:
        user.replace_input_with(node, ordered)


def keep_strides(graph: Graph, rearranged: set[Node], inserted: set[Node], effects: Effects) -> None:
    """`rearranged` are the results whose strides are not their examples'. The `inserted` nodes take any strides."""
    if not rearranged:
        return
    tolerant: set[Node] = set()

    def tolerates(user: Node, node: Node) -> bool:
        if user in inserted or _is_blind(user):
            return True
        return user in tolerant if _may_be_an_alias(user, node) else _can_be_put_in_order(user, effects)

    for node in reversed(graph.nodes):
        if all(tolerates(user, node) for user in node.users):
            tolerant.add(node)

    affected = set(rearranged)
    for node in list(graph.nodes):
        if node in affected and node in tolerant:
            affected.update(user for user in node.users if user not in inserted and not _is_blind(user))
            if name_of(node) == "view":  # which the new strides may not allow
                node.target = "reshape"
        elif node in affected:
            _put_in_order(graph, node)
