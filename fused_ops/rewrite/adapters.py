"""Recognises a linear layer with the low-rank adapters that are added to it."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fused_ops.checks import FLOATS
from fused_ops.rewrite.coded_weights import Weight, weight_at
from fused_ops.rewrite.nodes import (
    are_surely_equal,
    arguments,
    cast_input,
    depends_on_data,
    either_order,
    example,
    is_tensor,
    name_of,
    traced_value,
)

_LONGEST_WAY = 6  # in calls, between an adapter's two products, or from the second to the sum


class Product(NamedTuple):
    """Describes `F.linear(x, weight, bias)`, which may be written as a `matmul` by a transposed weight."""

    node: Node
    x: Node
    weight: Node
    bias: Node | None
    inner: tuple[Node, ...]


class Factor(NamedTuple):
    value: float | Node  # a number, or a node for a number or for a tensor with no dimensions
    divides: bool = False


class Term(NamedTuple):
    """Describes one adapter's share of a sum."""

    up: Product
    factors: tuple[Factor, ...]
    inner: tuple[Node, ...]  # from its second product on
    down: Product | None = None  # its first product, if that takes the layer's own x and nothing comes between


class Layer(NamedTuple):
    root: Node
    base: Product | Node  # a node where the adapters are added to a result that is not ours to compute
    weight: Weight | None
    terms: tuple[Term, ...]
    sums: tuple[Node, ...]  # the additions, and the casts between them

    @property
    def inner(self) -> list[Node]:
        """Returns all that the fused call takes over, the root included."""
        nodes = [*self.sums, *[node for term in self.terms for node in term.inner]]
        nodes += [node for term in self.terms if term.down is not None for node in term.down.inner]
        return nodes + list(self.base.inner if isinstance(self.base, Product) else ())


def _transposed(node: Node) -> Node | None:
    """Returns the matrix of which the node is the transpose."""
    is_attribute = name_of(node) == "getattr" and node.args[1] in ("T", "mT")
    swaps = (
        name_of(node) == "transpose"
        and len(node.args) == 3
        and {dim % 2 for dim in node.args[1:] if isinstance(dim, int)} == {0, 1}
    )
    return node.all_input_nodes[0] if is_attribute or swaps or name_of(node) == "t" else None


def product_at(node: Any) -> Product | None:
    if not is_tensor(node) or example(node).dtype not in FLOATS or depends_on_data(node):
        return None
    if given := arguments(node, "linear", "input", "weight", "bias"):
        bias = given.get("bias")
        is_plain = example(given["weight"]).dim() == 2 and (
            bias is None or example(bias).shape == example(node).shape[-1:]
        )
        return Product(node, given["input"], given["weight"], bias, (node,)) if is_plain else None
    given = arguments(node, "matmul", "input", "other")
    if given is not None and example(given["other"]).dim() == 2 and (weight := _transposed(given["other"])):
        return Product(node, given["input"], weight, None, (node,))
    return None


def uncast(node: Node, dtype: torch.dtype) -> Node:
    """Returns the first tensor that gives a product in that dtype the same values as this one does."""
    source = cast_input(node)
    return uncast(source, dtype) if source is not None and example(node).dtype in (torch.float32, dtype) else node


def casts_passed_over(layer: Layer) -> list[Node]:
    """Returns the casts between the x that the fused call reads and the products that it replaces."""
    if not isinstance(layer.base, Product):
        return []
    casts = []
    for product in (layer.base, *[term.down for term in layer.terms if term.down is not None]):
        as_written = product_at(product.node)
        assert as_written is not None
        node = as_written.x
        while node is not layer.base.x:
            casts.append(node)
            node = node.all_input_nodes[0]
    return casts


def is_an_up_product(product: Product) -> bool:
    """Returns whether it widens the result of another product, perhaps after dropout or a scale."""
    width, rank = (traced_value(size) or 0 for size in example(product.weight).shape)
    node = product.x
    for _ in range(_LONGEST_WAY if rank < width else 0):
        if product_at(node):
            return True
        tensors = [one for one in node.all_input_nodes if is_tensor(one) and example(one).dim() == example(node).dim()]
        if not tensors or not (cast_input(node) or name_of(node) in ("mul", "div", "dropout")):
            return False
        node = next((one for one in tensors if example(one).requires_grad), tensors[0])
    return False


def _is_a_scalar(value: object) -> bool:
    if not isinstance(value, Node):
        return type(value) in (int, float)
    if is_tensor(value):
        return example(value).dim() == 0 and not example(value).is_complex()
    return isinstance(example(value), (torch.SymFloat, torch.SymInt, float, int))


def _without_a_factor(node: Node) -> tuple[Node, Factor] | None:
    for tensor, factor in either_order(node, "mul"):
        if is_tensor(tensor) and example(tensor).dim() and _is_a_scalar(factor):
            return tensor, Factor(factor)
    given = arguments(node, "div", "input", "other")
    if given is not None and is_tensor(given["input"]) and _is_a_scalar(given["other"]) and given["other"] != 0:
        return given["input"], Factor(given["other"], divides=True)
    return None


class _Reader:
    """Reads an expression whose products all run in one dtype. Nothing else may use a value inside it."""

    def __init__(self, root: Node) -> None:
        self._root, self._dtype = root, example(root).dtype
        self.sums: list[Node] = []

    def _is_inside(self, node: Any) -> bool:
        if not is_tensor(node) or (node is not self._root and len(node.users) > 1):
            return False
        is_as_wide = example(node).dtype in (self._dtype, torch.float32)
        return is_as_wide and are_surely_equal(example(node).shape, example(self._root).shape)

    def _addends(self, node: Node) -> list[tuple[Node, Node, tuple[Factor, ...]]]:
        """Returns the ways to read a sum as a rest, a last addend, and that one's factors."""
        given = arguments(node, "add", "input", "other", "alpha") or {}
        for name in ("iadd", "add_"):  # into a result that nothing else sees
            found = arguments(node, name, "input", "other", "alpha")
            given = found if found and self._is_inside(found["input"]) and self._is_fresh(found["input"]) else given
        if not (is_tensor(given.get("input")) and is_tensor(given.get("other"))):
            return []
        if "alpha" in given:
            return [(given["input"], given["other"], (Factor(given["alpha"]),))] if _is_a_scalar(given["alpha"]) else []
        return [(given["input"], given["other"], ()), (given["other"], given["input"], ())]

    def _is_fresh(self, node: Node) -> bool:
        return product_at(node) is not None or bool(self._addends(node))

    def _terms(self, node: Node, factors: tuple[Factor, ...]) -> list[Term] | None:
        """Reads a node that holds nothing but adapters."""
        if not self._is_inside(node):
            return None
        if product := product_at(node):
            is_plain = product.bias is None and example(node).dtype == self._dtype
            return [Term(product, factors, product.inner)] if is_plain and is_an_up_product(product) else None
        terms = None
        if source := cast_input(node):
            terms = self._terms(source, factors)
        elif scaled := _without_a_factor(node):
            terms = self._terms(scaled[0], (*factors, scaled[1]))
        for first, second, own in self._addends(node)[:1]:
            parts = self._terms(first, factors), self._terms(second, (*factors, *own))
            terms = parts[0] and parts[1] and parts[0] + parts[1]
        return terms and [terms[0]._replace(inner=(*terms[0].inner, node)), *terms[1:]]

    def split(self, node: Node) -> tuple[Node, list[Term]]:
        """Returns what the adapters are added to, and those."""
        if self._is_inside(node):
            if source := cast_input(node):
                base, terms = self.split(source)
                if terms or example(source).dtype == self._dtype:
                    self.sums.append(node)
                    return base, terms
            for rest, last, factors in self._addends(node):
                if terms := self._terms(last, factors) or []:
                    base, earlier = self.split(rest)
                    self.sums.append(node)
                    return base, earlier + terms
        return node, []


def _with_its_down(term: Term, x: Node, dtype: torch.dtype) -> Term:
    """Takes in the first product too, if that reads x."""
    node, factors = term.up.x, term.factors
    between: list[Node] = []
    while len(node.users) == 1:
        down = product_at(node)
        if down is not None:
            is_of_x = down.bias is None and example(node).dtype == dtype and uncast(down.x, dtype) is x
            return term._replace(down=down, factors=factors, inner=(*term.inner, *between)) if is_of_x else term
        between.append(node)
        if scaled := _without_a_factor(node):
            node, factors = scaled[0], (*factors, scaled[1])
        elif uncast(node, dtype) is not node:
            node = node.all_input_nodes[0]
        else:
            break
    return term


def layer_at(root: Node) -> Layer | None:
    """Reads a sum of adapters and whatever they are added to, or a product with no adapter."""
    if not is_tensor(root) or example(root).dtype not in FLOATS or depends_on_data(root):
        return None
    reader, dtype = _Reader(root), example(root).dtype
    base, terms = reader.split(root)
    product = product_at(base)
    fits = example(base).dtype == dtype and are_surely_equal(example(base).shape, example(root).shape)
    if not fits or not (terms or (product and base is root)):
        return None
    if product is None or (base is not root and len(base.users) > 1):
        return Layer(root, base, None, tuple(terms), tuple(reader.sums))
    x = uncast(product.x, dtype)
    terms = [_with_its_down(term, x, dtype) for term in terms]
    return Layer(root, product._replace(x=x), weight_at(product.weight, dtype), tuple(terms), tuple(reader.sums))


def why_it_was_left(up: Product) -> str | None:
    """Returns why an adapter's second product is in no layer, or None if its result is never added to anything."""
    node, reason = up.node, "its second product has a bias" if up.bias else None
    for _ in range(_LONGEST_WAY):
        if len(node.users) != 1:
            return None
        source, node = node, next(iter(node.users))
        if name_of(node) in ("add", "iadd", "add_"):
            others = [example(one).dtype for one in node.all_input_nodes if one is not source and is_tensor(one)]
            if others and others[0] != example(up.node).dtype:
                reason = reason or "its adapter computes in another dtype than its layer does"
            return reason or "a value inside it is used elsewhere or overwritten, or autocast or grad mode changes"
        if name_of(node) == "mul" and not _without_a_factor(node):
            reason = reason or "its adapter's result is multiplied by a tensor, as in DoRA"
        elif not (cast_input(node) or _without_a_factor(node) or name_of(node) == "dropout"):
            return None
    return None
