"""Recognises a float8 or int8 weight that is cast, and perhaps multiplied by its scales."""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from fused_ops.checks import FLOATS
from fused_ops.ops.dequantize.functions import CODED
from fused_ops.rewrite.nodes import (
    RESHAPES,
    arguments,
    cast_input,
    constant,
    copy_input,
    dimension,
    example,
    full_index,
    is_tensor,
    name_of,
    tensor_pairs,
    view_input,
)


class Scales(NamedTuple):
    node: Node
    grid: tuple[int, int]  # the shape that `dequantize` takes it in
    block: tuple[int, int] | None = None


class Weight(NamedTuple):
    """Holds a layer's weight as it is stored. A dense one has no scales and nothing inside."""

    node: Node
    scales: Scales | None = None
    inner: tuple[Node, ...] = ()  # between it and the product

    @property
    def is_coded(self) -> bool:
        return example(self.node).dtype in CODED


def _shape(node: Node) -> list[int] | None:
    sizes = [constant(size) for size in example(node).shape]
    return None if None in sizes else sizes  # type: ignore[return-value]


def _count_of_blocks(sizes: list[int], of_scales: list[int]) -> int | None:
    """Each block is a run of elements only if the scales vary along the first of these dimensions alone."""
    varying = max((place + 1 for place, size in enumerate(of_scales) if size != 1), default=0)
    return math.prod(sizes[:varying]) if of_scales[:varying] == sizes[:varying] else None


def _grid(scales: Node, product: Node, rows: int) -> Scales | None:
    """Reads scales that broadcast against a reshaped weight."""
    sizes, own = _shape(product), _shape(scales)
    if sizes is None or own is None:
        return None
    own = [1] * (len(sizes) - len(own)) + own
    for cut in range(len(sizes) + 1):
        if math.prod(sizes[:cut]) == rows:
            down, across = _count_of_blocks(sizes[:cut], own[:cut]), _count_of_blocks(sizes[cut:], own[cut:])
            return None if down is None or across is None else Scales(scales, (down, across))
    return None


def _repeated(scales: Node, shape: list[int]) -> tuple[Scales, list[Node]] | None:
    """Reads scales that `repeat_interleave` spreads over the weight, and that a slice may cut to its shape."""
    inner, block = [], [1, 1]
    while name_of(scales) == "getitem" and is_tensor(scales.args[0]) and example(scales.all_input_nodes[0]).dim() == 2:
        parts = full_index(scales.args[1], 2)
        if not all(isinstance(part, slice) and not part.start and part.step is None for part in parts):
            return None
        inner.append(scales)
        scales = scales.all_input_nodes[0]
    while given := arguments(scales, "repeat_interleave", "input", "repeats", "dim"):
        dim, repeats = dimension(given.get("dim"), 2), constant(given["repeats"])
        if dim is None or not repeats:
            return None
        block[dim] *= repeats
        inner.append(scales)
        scales = given["input"]
    grid = (-(-shape[0] // block[0]), -(-shape[1] // block[1]))
    return (Scales(scales, grid, (block[0], block[1])), inner) if inner and _shape(scales) == list(grid) else None


def _scaled(weight: Weight, product: Node, factor: Node) -> Weight | None:
    shape = _shape(weight.node)
    if weight.scales is not None or shape is None or math.prod(shape) != math.prod(_shape(product) or [-1]):
        return None
    is_whole = _shape(factor) == _shape(product) == shape
    scales, inner = (is_whole and _repeated(factor, shape)) or (_grid(factor, product, shape[0]), [])
    if scales is None:
        return None
    tensor = example(scales.node)
    if tensor.requires_grad or tensor.dtype not in FLOATS or tensor.device != example(weight.node).device:
        return None
    return Weight(weight.node, scales, (*weight.inner, *inner, product))


def _coded(node: Node) -> Weight | None:
    """Follows the calls that keep a coded weight's elements in their order."""
    tensor = example(node)
    if tensor.dtype in CODED and tensor.dim() == 2:
        return None if tensor.requires_grad else Weight(node)
    source = cast_input(node, (*FLOATS, *CODED)) or copy_input(node)
    if source is None and name_of(node) in RESHAPES:
        source = view_input(node)
    if source is not None and is_tensor(source):
        weight = _coded(source)
        return weight and weight._replace(inner=(*weight.inner, node))
    for values, factor in tensor_pairs(node, "mul"):
        if example(values).dtype in (*FLOATS, torch.int8) and (weight := _coded(values)):
            return _scaled(weight, node, factor)
    return None


def weight_at(node: Node, dtype: torch.dtype) -> Weight:
    """Reads the weight of a product that runs in that dtype."""
    weight = _coded(node)
    if weight is None or _shape(weight.node) != _shape(node):
        return Weight(node)
    # Decoding goes straight to the product's dtype. A float32 product would see that a 16-bit rounding is gone.
    is_narrowed = any(
        example(one).dtype.itemsize < dtype.itemsize for one in weight.inner if example(one).dtype in FLOATS
    )
    return Weight(node) if is_narrowed and weight.scales is not None else weight
