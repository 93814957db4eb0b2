"""Finds the attentions and the matrix products of a block, and routes each through a `Site`."""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fused_ops import torch_internals
from fused_ops.ops.modulation import operators
from fused_ops.patching.attention import with_one_gradient_layout
from fused_ops.patching.checkpointing import running
from fused_ops.patching.dear_calls import LayersSite, Site
from fused_ops.rewrite.launches import launcher, linears
from fused_ops.rewrite.nodes import cast_input, copy_input, example, is_shape_query, name_of, view_input
from fused_ops.rewrite.regions import regions_of

_ATTENTION = re.compile(r"attn|attention|flash|sdpa", re.IGNORECASE)
# Ranks that kept different results would not meet in the same collectives.
_ACROSS_RANKS = re.compile(r"ring|ulysses|parallel|templated|distributed|all_?to_?all", re.IGNORECASE)
_GATED_RESIDUALS = (launcher(operators.GATED_RESIDUAL), launcher(operators.GATED_RESIDUAL_TRANSPOSED))


def _is_named_as_attention(name: str) -> bool:
    return _ATTENTION.search(name) is not None and _ACROSS_RANKS.search(name) is None


def _requires_grad(value: object) -> bool:
    """A node that the rewriter wrote has no example, so it is judged by its inputs."""
    if not isinstance(value, Node):
        return False
    if example(value) is None:
        return any(map(_requires_grad, value.all_input_nodes))
    return any(getattr(leaf, "requires_grad", False) for leaf in torch_internals.leaves(example(value)))


def _saves_nothing_of(user: Node, value: Node) -> bool:
    """Returns whether no gradient of the call reads the value, and nothing but its result depends on it."""
    if "out" in user.kwargs:
        return False
    others = [one for one in user.all_input_nodes if one is not value]
    if user.target in _GATED_RESIDUALS:
        _, branch, gate = user.args
        return value is not gate and (value is not branch or not _requires_grad(gate))
    if name_of(user) == "mul":
        return user.args.count(value) == 1 and not any(map(_requires_grad, others))
    if name_of(user) == "dropout":
        return not user.kwargs.get("inplace") and True not in user.args[3:]
    moves_it = value in (cast_input(user), copy_input(user), view_input(user))
    return (
        moves_it
        or name_of(user) in ("add", "sub", "cat", "to", "float")
        or (user.target is operator.getitem and user.args[0] is value)
    )


def _is_needed(value: Node, ends_the_block: bool) -> bool:
    """Returns whether anything that backward needs is computed from the value."""
    for user in value.users:
        if (user.op == "output" and ends_the_block) or is_shape_query(user):
            continue
        if user.op == "output" or not _saves_nothing_of(user, value) or _is_needed(user, ends_the_block):
            return True
    return False


def _site_of(node: Node, ends_the_block: bool) -> Site | None:
    function: Any = node.target
    if function is linears:
        pieces = {user.args[1]: user for user in node.users}
        count = len(example(node))
        are_needed = [place in pieces and _is_needed(pieces[place], ends_the_block) for place in range(count)]
        return LayersSite(function, "product", are_needed, may_draw=False)
    if name_of(node) == "linear" and len(node.args) > 1:
        return Site(function, "product", [_is_needed(node, ends_the_block)], may_draw=False)
    if name_of(node) == "scaled_dot_product_attention":
        rate = node.kwargs.get("dropout_p", node.args[4] if len(node.args) > 4 else 0)
        return Site(with_one_gradient_layout(function), "attention", [True], may_draw=bool(rate != 0))
    is_an_op = isinstance(function, (torch_internals.Op, torch_internals.Overloads))
    if is_an_op and _is_named_as_attention(str(function)) and torch_internals.is_pure(function):
        return Site(function, "attention", [True], may_draw=True)
    return None


def _named(site: Site) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        return site.run(*args, **kwargs)

    run.__name__ = run.__qualname__ = site.function.__name__.replace(".", "_")
    return run


def route_through_sites(module: GraphModule, ends_the_block: bool) -> None:
    """Edits a rewritten graph. Outside a checkpoint of ours, it computes just what it did."""
    for region in regions_of(module):
        calls = [node for node in region.graph.nodes if node.op == "call_function"]
        sites = {node: _site_of(node, ends_the_block and region is module) for node in calls}
        for node, site in sites.items():
            if site is not None:
                node.target = _named(site)
        region.recompile()


def route_custom_function(kind: type[torch.autograd.Function]) -> None:
    """Gives an attention that is an `autograd.Function`, as flash-attn's is, a site too. It runs between graphs."""
    if _is_named_as_attention(kind.__name__) and "apply" not in vars(kind):
        site = Site(kind.apply, "attention", [True], may_draw=True)

        @torch.compiler.disable
        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            return site.run(*args, **kwargs) if cls is kind else super(kind, cls).apply(*args, **kwargs)

        kind.apply = classmethod(apply)  # type: ignore[assignment]


def is_in_our_checkpoint() -> bool:
    return running.now is not None
