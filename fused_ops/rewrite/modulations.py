"""The ways to read a node as a norm, a modulation or a gated residual."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from fused_ops.ops.modulation.formula import Operands
from fused_ops.rewrite.matches import ModulationMatch, Operand, operand
from fused_ops.rewrite.nodes import (
    arguments,
    cast_input,
    either_order,
    example,
    is_tensor,
    name_of,
    same_shape,
    tensor_pairs,
    view_input,
    widened_input,
)
from fused_ops.rewrite.norms import find_norm, norm_ending_at


class _Product(NamedTuple):
    """Describes `stream * factor + addend`."""

    stream: Node
    factor: Node
    addend: Node | None
    anchor: Node  # the multiplication
    inner: tuple[Node, ...]


def _plain_products(node: Node) -> list[_Product]:
    if source := cast_input(node):
        return [product._replace(inner=(*product.inner, node)) for product in _plain_products(source)]
    return [
        _Product(stream=stream, factor=factor, addend=None, anchor=node, inner=(node,))
        for stream, factor in tensor_pairs(node, "mul")
    ]


def _products(node: Node) -> list[_Product]:
    if name_of(node) == "mul":
        return _plain_products(node)
    given = arguments(node, "addcmul", "input", "tensor1", "tensor2", "value")
    if given is not None and given.get("value", 1) == 1:
        orders = [(given["tensor1"], given["tensor2"]), (given["tensor2"], given["tensor1"])]
        return [
            _Product(stream=stream, factor=factor, addend=given["input"], anchor=node, inner=(node,))
            for stream, factor in orders
        ]
    return [
        product._replace(addend=addend, inner=(*product.inner, node))
        for term, addend in tensor_pairs(node, "add")
        for product in _plain_products(term)
    ]


def _fills(part: Node, whole: Node) -> bool:
    """Returns whether an operand has its result's shape, rather than being broadcast."""
    return same_shape(example(part).shape, example(whole).shape)


def _scale_in(factor: Node) -> Operand | None:
    """Returns the scale, if the factor is 1 + scale, or a view of that."""
    for one, scale in either_order(factor, "add"):
        if isinstance(one, (int, float)) and one == 1 and is_tensor(scale):
            return operand(scale).bypassing(factor)
    if source := widened_input(factor):
        found = _scale_in(source)
        return found and found.bypassing(factor)
    if source := view_input(factor):
        found = _scale_in(source)
        return found and found.viewed(factor).bypassing(factor)
    return None


class _Modulation(NamedTuple):
    stream: Node
    terms: dict[str, Operand]  # scale, shift or both
    anchor: Node
    inner: tuple[Node, ...]


def _scalings(node: Node) -> Iterator[_Modulation]:
    for product in _products(node):
        if product.addend is product.stream:  # x + x * scale
            terms = {"scale": operand(product.factor)}
        elif scale := _scale_in(product.factor):
            terms = {"scale": scale} if product.addend is None else {"scale": scale, "shift": operand(product.addend)}
        else:
            continue
        yield _Modulation(stream=product.stream, terms=terms, anchor=product.anchor, inner=product.inner)


def _modulations(node: Node) -> Iterator[_Modulation]:
    yield from _scalings(node)
    for term, shift in tensor_pairs(node, "add"):
        for scaling in _scalings(term):
            if "shift" not in scaling.terms and name_of(term) != "mul":  # x + x * scale + shift
                yield scaling._replace(terms=scaling.terms | {"shift": operand(shift)}, inner=(*scaling.inner, node))


def _modulated_norms(node: Node) -> Iterator[ModulationMatch]:
    for modulation in _modulations(node):
        if norm := find_norm(modulation.stream):
            yield replace(norm.extended(node, *modulation.inner, **modulation.terms), anchor=modulation.anchor)
    for product in _products(node):
        is_shifted = product.addend is not None and not _fills(product.addend, node)
        is_weight = example(product.factor).dim() == 1
        if is_shifted and not is_weight and _scale_in(product.factor) is None and (norm := find_norm(product.stream)):
            flaw = "the norm's factor is not written as 1 + scale"
            yield replace(norm.extended(node, *product.inner), anchor=product.anchor, flaw=flaw)
    for stream, shift in tensor_pairs(node, "add"):
        if not _fills(shift, node) and norm_ending_at(node) is None and (norm := find_norm(stream)):
            yield norm.extended(node, shift=operand(shift))


def _lone_modulations(node: Node) -> Iterator[ModulationMatch]:
    for modulation in _modulations(node):
        scale = modulation.terms["scale"]
        # Without a shift or a broadcast it is some other arithmetic, such as a GELU's.
        if "shift" in modulation.terms or not same_shape(scale.shape, example(node).shape):
            operands = Operands(x=operand(modulation.stream), **modulation.terms)
            yield ModulationMatch(root=node, anchor=modulation.anchor, inner=modulation.inner, operands=operands)


def _gated_residuals(node: Node) -> Iterator[ModulationMatch]:
    for product in _products(node):
        residual = product.addend
        # A sum of two products is a rotary embedding or a blend.
        if residual is None or name_of(residual) == "mul":
            continue
        if _fills(residual, node) and _fills(product.stream, node):
            operands = Operands(x=operand(residual), branch=operand(product.stream), gate=operand(product.factor))
            yield ModulationMatch(root=node, anchor=product.anchor, inner=product.inner, operands=operands)


def _plain_residuals(node: Node) -> Iterator[ModulationMatch]:
    """A residual without a gate is fused only together with the norm that follows."""
    pairs = [(operand(left), operand(right)) for left, right in tensor_pairs(node, "add")]
    # The operator's result has its residual's dtype.
    for residual, branch in sorted(pairs, key=lambda pair: pair[0].dtype != example(node).dtype):
        if same_shape(residual.shape, branch.shape):
            yield ModulationMatch(root=node, anchor=node, inner=(node,), operands=Operands(x=residual, branch=branch))


def _updates_in_place(node: Node) -> Iterator[ModulationMatch]:
    if name_of(node) in ("iadd", "add_") and len(node.args) == 2 and node.args[0] is not node.args[1]:
        residual, update = node.args
        if isinstance(residual, Node) and isinstance(update, Node) and is_tensor(residual):
            for product in _plain_products(update)[:1]:
                operands = Operands(x=Operand(residual), branch=Operand(product.stream), gate=Operand(product.factor))
                flaw = "it updates the residual in place"
                yield ModulationMatch(root=node, anchor=product.anchor, inner=(node,), operands=operands, flaw=flaw)


def modulation_readings(node: Node) -> Iterator[ModulationMatch]:
    """The reading that fuses most comes first."""
    if source := cast_input(node):
        for match in modulation_readings(source):
            if match.operands.x.dtype == example(node).dtype:  # the kernel rounds to it anyway
                yield match.extended(node)
        return
    yield from _modulated_norms(node)
    yield from _lone_modulations(node)
    yield from _gated_residuals(node)
    if norm := norm_ending_at(node):
        yield norm
    yield from _plain_residuals(node)
    yield from _updates_in_place(node)
