"""Recognises the two parts of a tensor that has been cut once, such as its text and image tokens."""

from typing import Any, NamedTuple

from torch.fx import Node

from fused_ops.rewrite.nodes import (
    are_surely_equal,
    arguments,
    constant,
    dimension,
    example,
    full_index,
    is_tensor,
    name_of,
)


class Part(NamedTuple):
    whole: Node
    dim: int
    is_first: bool
    cut: Any  # the split that made it, or the bound of its slice
    nodes: tuple[Node, ...] = ()

    def has_the_cut_of(self, other: "Part") -> bool:
        if self.whole is not other.whole or self.dim != other.dim:
            return False
        if isinstance(self.cut, Node) or isinstance(other.cut, Node):
            return self.cut is other.cut
        return are_surely_equal([self.cut], [other.cut])


def sliced(whole: Node, index: object) -> Part | None:
    """Reads `[:bound]` or `[bound:]`. Together those are the whole, for any bound."""
    parts = full_index(index, example(whole).dim())
    if not all(isinstance(part, slice) for part in parts):
        return None
    narrowed = [(dim, part) for dim, part in enumerate(parts) if part != slice(None)]
    if len(narrowed) != 1:
        return None
    ((dim, part),) = narrowed
    is_first = part.stop is not None
    bound = part.stop if is_first else part.start
    if part.step is not None or bound is None or is_tensor(bound):
        return None
    if is_first and part.start is not None and constant(part.start) != 0:
        return None
    return Part(whole, dim, is_first, example(bound) if isinstance(bound, Node) else bound)


def _piece(split: Node, place: object) -> Part | None:
    given = arguments(split, "chunk", "input", "chunks", "dim") or arguments(split, "split", "input", "sizes", "dim")
    if given is None or len(example(split)) != 2 or place not in (0, 1):
        return None
    dim = dimension(given.get("dim", 0), example(given["input"]).dim())
    return None if dim is None else Part(given["input"], dim, place == 0, cut=split, nodes=(split,))


def part_at(node: Node) -> Part | None:
    if name_of(node) != "getitem" or not isinstance(node.args[0], Node):
        return None
    source, index = node.args[0], node.args[1]
    part = sliced(source, index) if is_tensor(source) else _piece(source, index)
    return part and part._replace(nodes=(*part.nodes, node))


def are_both_parts(one: Part, other: Part) -> bool:
    return one.has_the_cut_of(other) and one.is_first != other.is_first
