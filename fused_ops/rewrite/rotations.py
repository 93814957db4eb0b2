"""Finds the rotary embeddings of a graph, and the entries of the tables that each reads."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fused_ops.checks import FLOATS
from fused_ops.rewrite.lanes import NO_TABLE, LaneTracer, Table
from fused_ops.rewrite.matches import Entries, Rotation
from fused_ops.rewrite.nodes import constant, depends_on_data, example, fix, is_tensor, name_of, traced_value


class Turned(NamedTuple):
    """The code from `start` to `root` is that rotation."""

    start: Node
    root: Node
    inner: tuple[Node, ...]
    rotation: Rotation
    assignment: Node | None  # the last of those that fill the root, if it began blank


def _entries(terms: np.ndarray, tables: Sequence[Table]) -> Entries | None:
    """Returns None unless the terms take evenly spaced entries of one table, with one sign."""
    first = terms[0]
    step = int(terms["entry"][1] - first["entry"]) if len(terms) > 1 else 1
    is_even = step > 0 and (np.diff(terms["entry"]) == step).all()
    is_alike = (terms["table"] == first["table"]).all() and (terms["sign"] == first["sign"]).all()
    if not (is_even and is_alike) or first["table"] == NO_TABLE or first["sign"] == 0:
        return None
    node, rank = tables[first["table"] - 1]
    lanes = range(int(first["entry"]), int(terms["entry"][-1]) + 1, step)
    return Entries(node, rank, lanes, is_negated=bool(first["sign"] < 0))


def _factors(
    own: np.ndarray, partner: np.ndarray, firsts: slice, seconds: slice, tables: Sequence[Table]
) -> list[tuple[Entries, ...]] | None:
    """Returns the pieces of cos and of sin. They are whole tables where they can be, since those cost no copy."""
    sines = partner.copy()
    sines["sign"][firsts] *= -1
    halves = []
    for terms in (own, sines):
        of_firsts, of_seconds = _entries(terms[firsts], tables), _entries(terms[seconds], tables)
        if of_firsts is None or of_seconds is None:
            return None
        halves.append((of_firsts, of_seconds))
    if all(of_firsts == of_seconds for of_firsts, of_seconds in halves):
        return [(of_firsts,) for of_firsts, _ in halves]
    wholes = [_entries(own, tables), _entries(sines, tables)]
    return [pieces if whole is None else (whole,) for whole, pieces in zip(wholes, halves, strict=True)]


def _rotation(terms: np.ndarray, tables: Sequence[Table]) -> Rotation | None:
    lanes, width = np.arange(terms.shape[1]), int(np.count_nonzero(terms["sign"][1]))
    turning, still = terms[:, :width], terms[0, width:]
    is_kept = (still["source"] == lanes[width:]) & (still["sign"] == 1) & (still["table"] == NO_TABLE)
    if width == 0 or width % 2 or not turning["sign"].all() or not is_kept.all():
        return None
    own_comes_first = turning["source"][0] == lanes[:width]
    own, partner = np.where(own_comes_first, turning, turning[::-1])
    if (own["source"] != lanes[:width]).any():
        return None
    pairings = {True: (slice(0, width, 2), slice(1, width, 2)), False: (slice(0, width // 2), slice(width // 2, width))}
    for interleaved, (firsts, seconds) in pairings.items():
        sources = partner["source"]
        if (sources[firsts] == lanes[seconds]).all() and (sources[seconds] == lanes[firsts]).all():
            factors = _factors(own, partner, firsts, seconds, tables)
            return None if factors is None else Rotation(factors[0], factors[1], interleaved, width)
    return None


def _rotations_of(tracer: LaneTracer, position: Mapping[Node, int]) -> Iterator[Turned]:
    start, width = tracer.start, tracer.width
    for node in tracer.follow(position):
        is_assignment = name_of(node) == "setitem"
        root = node.all_input_nodes[0] if is_assignment else node
        terms = tracer.values[root]
        has_the_shape = isinstance(terms, np.ndarray) and terms.shape == (2, width) and not example(root).is_complex()
        if has_the_shape and (rotation := _rotation(terms, tracer.tables)):
            inner = tuple(sorted(tracer.nodes_behind(root), key=position.__getitem__))
            yield Turned(start, root, inner, rotation, node if is_assignment else None)


def _possible_heads(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        is_like_heads = is_tensor(node) and example(node).dim() in (3, 4) and example(node).dtype in FLOATS
        if is_like_heads and not depends_on_data(node) and traced_value(example(node).shape[-1]):
            yield node


def fix_head_sizes(graph: Graph) -> None:
    """Guards on the dynamic sizes that hide a rotation. After a graph break, even the size of a head is dynamic."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    values = [example(node) for node in graph.find_nodes(op="placeholder")]
    sizes = [size for value in values for size in (value.shape if isinstance(value, Tensor) else [value])]
    inputs = {size.node.expr: size for size in sizes if isinstance(size, torch.SymInt)}
    for node in _possible_heads(graph):
        tracer = LaneTracer(node, assumes_sizes=True)
        if next(_rotations_of(tracer, position), None):
            for size in tracer.assumed:
                # A guard on half a size would not make that size known.
                for symbol in inputs.keys() & set(free_symbols(size)):
                    fix(inputs[symbol])
                fix(size)
            for difference in tracer.differences:
                fix(difference)


def find_rotations(graph: Graph, position: Mapping[Node, int]) -> dict[Node, list[Turned]]:
    """Returns them by their roots. Of several with one root, the longest comes first."""
    found = collections.defaultdict(list)
    for node in _possible_heads(graph):
        if constant(example(node).shape[-1]):
            for turned in _rotations_of(LaneTracer(node, assumes_sizes=False), position):
                found[turned.root].append(turned)
    return dict(found)
