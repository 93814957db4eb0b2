"""Replaces linear layers that have adapters or coded weights. Layers that share their input become one call."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fused_ops import torch_internals
from fused_ops.rewrite.adapters import (
    Factor,
    Layer,
    Product,
    Term,
    casts_passed_over,
    is_an_up_product,
    layer_at,
    product_at,
    why_it_was_left,
)
from fused_ops.rewrite.effects import Effects
from fused_ops.rewrite.escapes import Escapes
from fused_ops.rewrite.launches import add_adapters, linears
from fused_ops.rewrite.nodes import cast_input, example, is_shape_query, is_tensor, lies_in_order, name_of
from fused_ops.rewrite.report import Expression, source_of


def _reads(layer: Layer) -> list[Node]:
    """Returns the inputs of the fused call."""
    nodes: list[Any] = [layer.base]
    if isinstance(layer.base, Product) and layer.weight is not None:
        nodes = [layer.base.x, layer.base.bias, layer.weight.node, layer.weight.scales and layer.weight.scales.node]
    for term in layer.terms:
        nodes += [term.up.weight, term.up.x if term.down is None else term.down.weight]
        nodes += [factor.value for factor in term.factors]
    return [node for node in nodes if isinstance(node, Node)]


def _is_worth_it(layer: Layer) -> bool:
    return bool(layer.terms) or (layer.weight is not None and layer.weight.is_coded)


def _multiplies_the_low_input(factor: Factor, with_inductor: bool) -> bool:
    """Returns whether the factor cannot be passed to our op as a number."""
    return is_tensor(factor.value) or (with_inductor and isinstance(factor.value, Node))


class _Chooser:
    def __init__(self, graph: Graph, with_inductor: bool) -> None:
        self._graph, self._with_inductor, self._effects = graph, with_inductor, Effects(graph)
        self._escapes, self._position = Escapes(graph, self._effects), self._effects.position

    def _can_pass_over(self, cast: Node, layer: Layer) -> bool:
        """Returns whether the cast's source still has its values, and gets the same gradient, at the layer's end."""
        source = cast.all_input_nodes[0]
        stops_a_gradient = example(source).requires_grad and not example(cast).requires_grad
        if stops_a_gradient and example(layer.root).requires_grad:
            return False
        return not self._effects.writes_after(cast, [cast, source])

    def _would_change_autocast(self, layer: Layer, end: Node) -> bool:
        """Returns whether a plain product, written again at that end, would run under another autocast."""
        return any(
            self._effects.switches_autocast_between(term.down.node, end)
            for term in layer.terms
            if term.down is not None
            and any(_multiplies_the_low_input(factor, self._with_inductor) for factor in term.factors)
        )

    def _is_safe(self, layer: Layer) -> bool:
        result, tensors = example(layer.root), list(filter(is_tensor, _reads(layer)))
        if result.is_meta or not all(torch_internals.is_plain_fake(example(node)) for node in tensors):
            return False
        if not all(self._can_pass_over(cast, layer) for cast in casts_passed_over(layer)):
            return False
        if self._would_change_autocast(layer, layer.root):
            return False
        nodes = {*layer.inner, *(layer.weight.inner if layer.weight else ())}
        # The call reads its inputs where the expression ends, and keeps them for backward.
        kept = [node for node in tensors if node is not layer.base]
        is_overwritten = result.requires_grad and self._effects.writes_after(layer.root, kept)
        return lies_in_order(result, range(result.dim())) and not self._effects.among(nodes) and not is_overwritten

    def layers(self) -> list[Layer]:
        """Works from the end, so that a whole sum is met before its parts."""
        found, taken = [], set[Node]()
        for node in reversed(self._graph.nodes):
            layer = None if node in taken else layer_at(node)
            if layer is not None and self._is_safe(layer):
                found.append(layer)
                taken.update(layer.inner)
        return found[::-1]

    def _is_ready_before(self, node: Node, end: Node) -> bool:
        """Returns whether the node comes before that one, or is arithmetic on numbers that can be moved there."""
        if self._position[node] < self._position[end]:
            return True
        return not is_tensor(node) and all(self._is_ready_before(one, end) for one in node.all_input_nodes)

    def _can_join(self, first: Layer, layer: Layer) -> bool:
        """The later layer is then computed where the first one ends."""
        if not (isinstance(first.base, Product) and isinstance(layer.base, Product) and first.base.x is layer.base.x):
            return False
        results = [example(one.root) for one in (first, layer)]
        if len({(result.dtype, result.requires_grad) for result in results}) > 1:
            return False
        if self._would_change_autocast(layer, first.root):
            return False
        # Code outside could differentiate by one of them alone, and then by the other.
        if any(self._escapes.is_returned(one.root) for one in (first, layer)) and results[0].requires_grad:
            return False
        between = set(self._effects.among({first.root, layer.root})).difference(layer.inner)
        return not between and all(self._is_ready_before(node, first.root) for node in _reads(layer))

    def groups(self, layers: list[Layer]) -> list[list[Layer]]:
        groups: list[list[Layer]] = []
        for layer in layers:
            own = next((group for group in groups if self._can_join(group[0], layer)), None)
            if own is None:
                groups.append([layer])
            else:
                own.append(layer)
        return [group for group in groups if any(map(_is_worth_it, group))]


class _Writer:
    """Writes a group's call after the root of its first layer."""

    def __init__(self, graph: Graph, with_inductor: bool) -> None:
        self._graph, self._with_inductor = graph, with_inductor

    def _apply(self, function: Any, *args: Any) -> Node:
        node = self._graph.call_function(function, args)
        values = torch.fx.map_arg(args, example)
        node.meta["example_value"] = function(*values)  # type: ignore[misc]
        return node

    def _times(self, value: Any, factor: Factor) -> Any:
        function = operator.truediv if factor.divides else operator.mul
        if isinstance(value, Node) or isinstance(factor.value, Node):
            return self._apply(function, value, factor.value)
        return function(value, factor.value)

    def _adapter(self, term: Term, layer: Layer) -> tuple[Node | None, Node | None, Node, float | Node]:
        """Returns its down, low, up and scale. A factor that cannot be an op's number multiplies the low input."""
        scale: Any = 1.0
        late = []
        for factor in term.factors:
            if _multiplies_the_low_input(factor, self._with_inductor):
                late.append(factor)
            else:
                scale = self._times(scale, factor)
        if term.down is not None and not late:
            return term.down.weight, None, term.up.weight, scale
        low = term.up.x
        if term.down is not None:
            assert isinstance(layer.base, Product)
            dtype = example(layer.root).dtype
            x, down = (self._cast(node, dtype) for node in (layer.base.x, term.down.weight))
            low = self._graph.call_function(torch.nn.functional.linear, (x, down))
            low.meta["example_value"] = example(term.down.node)
        for factor in late:
            low = self._times(low, factor)
        return None, low, term.up.weight, scale

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        cast = self._graph.call_method("to", (node, dtype))
        cast.meta["example_value"] = example(node).to(dtype)
        return cast

    def _scales(self, layer: Layer) -> Node | None:
        scales = layer.weight and layer.weight.scales
        return scales and self._apply(torch.reshape, scales.node, scales.grid)

    def write(self, group: list[Layer]) -> list[Node]:
        adapters = [self._adapter(term, layer) for layer in group for term in layer.terms]
        downs, lows, ups, scales = ([adapter[place] for adapter in adapters] for place in range(4))
        if not isinstance(group[0].base, Product):
            return [self._graph.call_function(add_adapters, (group[0].base, lows, ups, scales))]
        parts: list[Any] = [(layer.base, layer.weight) for layer in group]
        operands = [
            [weight.node for _, weight in parts],
            list(map(self._scales, group)),
            [base.bias for base, _ in parts],
        ]
        blocks = [side for _, weight in parts for side in (weight.scales and weight.scales.block) or (0, 0)]
        owners = [number for number, layer in enumerate(group) for _ in layer.terms]
        arguments = (
            group[0].base.x,
            example(group[0].root).dtype,
            (*operands, downs, lows, ups),
            (blocks, owners, scales),
        )
        call = self._graph.call_function(linears, arguments)
        call.meta = group[0].root.meta | {"example_value": [example(layer.root) for layer in group]}
        return [self._graph.call_function(operator.getitem, (call, number)) for number in range(len(group))]


def _move_before(node: Node, end: Node, position: dict[Node, int]) -> None:
    if position.get(node, -1) > position[end] and not is_tensor(node):
        for given in node.all_input_nodes:
            _move_before(given, end, position)
        end.prepend(node)
        position[node] = position[end]


def _expressions(group: list[Layer]) -> list[Expression]:
    names = [("linear", layer) for layer in group if layer.terms]
    names += [("dequantize", layer) for layer in group if layer.weight is not None and layer.weight.is_coded]
    return [Expression(name, source_of(layer.root)) for name, layer in names]


def replace_linears(graph: Graph, with_inductor: bool) -> list[Expression]:
    """Returns what was fused, and the adapters that were left."""
    chooser, position = _Chooser(graph, with_inductor), {node: index for index, node in enumerate(graph.nodes)}
    groups, expressions = chooser.groups(chooser.layers()), []
    replaced = {node for group in groups for layer in group for node in layer.inner}
    for product in filter(None, map(product_at, graph.nodes)):
        if product.node not in replaced and is_an_up_product(product) and (reason := why_it_was_left(product)):
            expressions.append(Expression("linear", source_of(product.node), reason))
    # From the end, so that a call that reads an earlier layer is in the graph when that one is replaced.
    for group in reversed(groups):
        end = group[0].root
        for node in [node for layer in group for node in _reads(layer)]:
            _move_before(node, end, position)
        with graph.inserting_before(end.next), example(end).fake_mode:
            results = _Writer(graph, with_inductor).write(group)
        for layer, result in zip(group, results, strict=True):
            result.meta = dict(layer.root.meta)
            layer.root.replace_all_uses_with(result)
        expressions += _expressions(group)
    decoding = {node for group in groups for layer in group if layer.weight for node in layer.weight.inner}
    for node in reversed(graph.nodes):
        is_a_leftover = cast_input(node) or is_shape_query(node) or name_of(node) in ("t", "transpose", "getattr")
        if groups and not node.users and (node in replaced or node in decoding or is_a_leftover):
            graph.erase_node(node)
    return expressions
