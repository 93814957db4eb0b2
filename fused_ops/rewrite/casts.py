"""Removes the casts that change no result."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from fused_ops import torch_internals
from fused_ops.ops.norm_rope.formula import TABLE_DTYPES
from fused_ops.rewrite.effects import Effects
from fused_ops.rewrite.matches import Match
from fused_ops.rewrite.nodes import (
    arguments,
    cast_input,
    copy_input,
    example,
    is_shape_query,
    memory_order,
    name_of,
    view_input,
    widened_input,
)

_ATTENTION_INPUTS = ("query", "key", "value")


def _idle_dropout_input(node: Node) -> Node | None:
    given = arguments(node, "dropout", "input", "p", "training", "inplace")
    return given["input"] if given and (given.get("training") is False or given.get("p") == 0) else None


def spell_copies_as_casts(graph: Graph) -> None:
    """Reads `empty_like(x, dtype=dtype).copy_(x)` as the cast that it is."""
    for node in list(graph.nodes):
        given = arguments(node, "copy_", "input", "other")
        blank: Any = given and given["input"]
        if (
            not given
            or not arguments(blank, "empty_like", "input", "dtype", "device")
            or blank.args[0] is not given["other"]
        ):
            continue
        before, after = example(given["other"]), example(blank)
        if before.dtype != after.dtype and before.device == after.device and blank.next is node:
            blank.replace_all_uses_with(node)
            node.target, node.args, node.kwargs = "to", (given["other"], after.dtype), {}
            graph.erase_node(blank)


def drop_idle_casts(graph: Graph) -> None:
    """A cast to a tensor's own dtype returns that tensor. Models are full of them, and they would hide its users."""
    for node in list(graph.nodes):
        source = cast_input(node) or _idle_dropout_input(node)
        if source is not None and example(source) is example(node):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif source is not None and name_of(node) == "type_as":  # which would count as a use of the other tensor
            node.target, node.args, node.kwargs = "to", (source, example(node).dtype), {}


def _rounds(user: Node, value: Node) -> bool:
    """Returns whether the call casts the value to its result's dtype before it does anything else."""
    if name_of(user) == "scaled_dot_product_attention":
        others = [*user.args[3:], *[one for name, one in user.kwargs.items() if name not in _ATTENTION_INPUTS]]
        return value not in others
    is_first_alone = user.args[:1] == (value,) and value not in (*user.args[1:], *user.kwargs.values())
    return is_first_alone and (name_of(user) in ("linear", "linears") or cast_input(user, TABLE_DTYPES) is value)


def _passes_on(user: Node, value: Node) -> bool:
    """Returns whether the call only moves the value's elements."""
    is_a_join = any(arguments(user, name, "tensors", "dim") for name in ("cat", "stack"))
    return is_a_join or value in (view_input(user), copy_input(user))


def _is_always_rounded(value: Node, dtype: torch.dtype, apart_from: Collection[Node] = ()) -> bool:
    """Returns whether every use of the value rounds it to that dtype, by a cast or under autocast."""
    users = [user for user in value.users if user not in apart_from and not is_shape_query(user)]
    for user in users:
        if _passes_on(user, value):
            if user.users and not _is_always_rounded(user, dtype):
                return False
        elif not (_rounds(user, value) and torch_internals.leaves(example(user))[0].dtype == dtype):
            return False
    return bool(users)


def wanted_dtype(match: Match) -> torch.dtype:
    """Returns the expression's dtype, unless every use is about to round it to x's, or to float32."""
    for dtype in (match.x.dtype, torch.float32):
        if dtype.itemsize < match.result.dtype.itemsize and _is_always_rounded(match.root, dtype, match.nodes):
            return dtype
    return match.result.dtype


def _passers(value: Node) -> list[Node]:
    """Returns the calls that the value's elements pass through."""
    direct = [user for user in value.users if _passes_on(user, value)]
    return [*direct, *[later for user in direct for later in _passers(user)]]


def _compute_example_again(node: Node) -> None:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), example)
    function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    node.meta["example_value"] = function(*args, **kwargs)


def drop_undone_casts(graph: Graph) -> None:
    """Drops each cast to float32 that autocast undoes, as it does before a linear layer."""
    effects = Effects(graph)
    # A cast under `no_grad` stops a gradient that its later uses would otherwise give.
    switches_grad_mode = any(
        getattr(node.target, "__name__", "") == torch_internals.GRAD_SWITCH for node in graph.nodes
    )
    for node in list(graph.nodes):
        source = widened_input(node)
        if source is None or not _is_always_rounded(node, example(source).dtype):
            continue
        if example(source).requires_grad and not example(node).requires_grad and switches_grad_mode:
            continue
        passers = sorted(set(_passers(node)), key=effects.position.__getitem__)
        # After a second cast, code may rely on having a copy.
        is_cast_again = any(cast_input(user, TABLE_DTYPES) for value in (node, *passers) for user in value.users)
        if not is_cast_again and memory_order(example(source)) is not None and not effects.writes_after(node, [source]):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
            with example(source).fake_mode:
                for passer in passers:
                    _compute_example_again(passer)
