"""Follows the last dimension of a tensor through the code that rearranges it and multiplies it by tables.

A lane is one place in that dimension, and the dimensions before it are the rows, which must stay as they are. Each
value on the way is an array of `TERM`, of shape [2, *its own lanes]: every element is a sum of two terms, of which the
second may be absent. A complex value has one more dimension, as `view_as_real` would give it.

So a rotation is known by what it computes, however it is spelt.
"""

import heapq
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from fused_ops.ops.norm_rope.formula import TABLE_DTYPES
from fused_ops.rewrite.nodes import (
    RESHAPES,
    are_surely_equal,
    arguments,
    cast_input,
    constant,
    copy_input,
    dimension,
    example,
    full_index,
    is_tensor,
    name_of,
    same_shape,
    traced_value,
    view_input,
)

# A term is sign * (lane `source` of the start) * (lane `entry` of a table). A sign of 0 means that it is absent.
TERM = np.dtype([("source", np.int32), ("sign", np.int8), ("table", np.int8), ("entry", np.int32)])
NO_TABLE = 0  # the tables are numbered from 1
BLANKS = ("empty_like", "zeros_like", "empty", "zeros", "new_empty", "new_zeros")
_MOST_TABLES = 16


class Table(NamedTuple):
    node: Node
    rank: int  # of the product, to which it is broadcast


class _NotFollowed(Exception):
    """The node does something other than rearrange lanes or multiply them by a table."""


def _require(condition: object) -> None:
    if not condition:
        raise _NotFollowed


def _negated(terms: np.ndarray) -> np.ndarray:
    negated = terms.copy()
    negated["sign"] *= -1
    return negated


def _sum(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    _require(left.shape == right.shape and not left["sign"][1].any() and not right["sign"][1].any())
    return np.stack([left[0], right[0]])


def _scaled(terms: np.ndarray, table: int, entries: np.ndarray) -> np.ndarray:
    _require(not terms["table"].any())
    product = np.broadcast_to(terms, np.broadcast_shapes(terms.shape, entries.shape)).copy()
    product["table"], product["entry"] = table, entries
    return product


class LaneTracer:
    """With `assumes_sizes`, it takes dynamic sizes for their traced values, and lists them in `assumed`."""

    def __init__(self, start: Node, assumes_sizes: bool) -> None:
        self.start, self._assumes_sizes = start, assumes_sizes
        self.assumed: list[int | torch.SymInt] = []
        self.differences: list[int | torch.SymInt] = []  # between sizes of the rows, which it takes for zero
        self.width = width = self._constant(example(start).shape[-1])
        self.tables: list[Table] = []
        self._rows = example(start).dim() - 1
        terms = np.zeros((2, width), TERM)
        terms["source"][0], terms["sign"][0] = np.arange(width), 1
        self.values: dict[Node, Any] = {start: terms}  # a split has a list of arrays
        self._assignments: dict[Node, list[Node]] = {}  # to each tensor that began blank

    def follow(self, position: Mapping[Node, int]) -> Iterator[Node]:
        """Yields each node that it can follow, in the graph's order."""
        seen = set(self.start.users)
        waiting = sorted((position[user], user) for user in seen)
        while waiting:
            _, node = heapq.heappop(waiting)
            try:
                changed = self._assign(node) if name_of(node) == "setitem" else self._define(node)
            except _NotFollowed:
                continue
            yield node
            for user in changed.users.keys() - seen:
                seen.add(user)
                heapq.heappush(waiting, (position[user], user))

    def nodes_behind(self, node: Node) -> set[Node]:
        """Returns the nodes that lead from the start to this one."""
        found, waiting = set(), [node]
        while waiting:
            current = waiting.pop()
            if current is not self.start and current not in found:
                found.add(current)
                waiting += [given for given in current.all_input_nodes if given in self.values]
                waiting += self._assignments.get(current, [])
        return found

    def _constant(self, value: object) -> int:
        number, size = constant(value), example(value) if isinstance(value, Node) else value
        if number is None and self._assumes_sizes and isinstance(size, torch.SymInt):
            number = traced_value(size)
            self.assumed.append(size)
        if number is None:
            raise _NotFollowed
        return number

    def _lanes(self, tensor: Tensor) -> tuple[int, ...]:
        _require(tensor.dim() >= self._rows)
        return tuple(map(self._constant, tensor.shape[self._rows :]))

    def _axis(self, dim: object, rank: int) -> int:
        found = dimension(dim, rank)
        if found is None or found < self._rows:
            raise _NotFollowed
        return found - self._rows + 1

    def _read(self, node: Any, is_complex: bool = False) -> np.ndarray:
        _require(is_tensor(node) and node in self.values and example(node).is_complex() == is_complex)
        if node in self._assignments:
            writers = [user for user in node.users if name_of(user) == "setitem" and user.args[0] is node]
            _require(len(writers) == len(self._assignments[node]) and self.values[node]["sign"][0].all())
        return self.values[node]

    def _index(self, index: object, rank: int) -> tuple[Any, ...]:
        parts = full_index(index, rank)
        _require(all(isinstance(part, slice) and part == slice(None) for part in parts[: self._rows]))
        lanes: list[Any] = []
        for part in parts[self._rows :]:
            if isinstance(part, slice):
                bounds = (part.start, part.stop, part.step)
                lanes.append(slice(*(None if bound is None else self._constant(bound) for bound in bounds)))
            else:
                lanes.append(None if part is None else self._constant(part))
        return slice(None), *lanes

    def _assign(self, node: Node) -> Node:
        target: Any
        target, index, value = node.args  # type: ignore[assignment]
        terms = self._read(value)
        _require(name_of(target) in BLANKS and not example(target).is_complex())
        _require(same_shape(example(target).shape[: self._rows], example(value).shape[: self._rows]))  # type: ignore[arg-type]
        filled = self.values.get(target, np.zeros((2, *self._lanes(example(target))), TERM))
        place = self._index(index, example(target).dim())
        _require(filled[place].shape == terms.shape)
        filled[place] = terms
        self.values[target] = filled
        self._assignments.setdefault(target, []).append(node)
        return target

    def _define(self, node: Node) -> Node:
        name = name_of(node)
        if name in ("mul", "add", "sub", "neg", "addcmul"):
            self.values[node] = self._arithmetic(node)
        elif name in ("cat", "stack"):
            self.values[node] = self._joined(node)
        elif name in ("chunk", "split", "unbind"):
            self.values[node] = self._pieces(node)
        else:
            self.values[node] = self._rearranged(node)
        return node

    def _rearranged(self, node: Node) -> np.ndarray:
        name = name_of(node)
        if source := cast_input(node, TABLE_DTYPES) or copy_input(node):
            return self._read(source)
        if name in ("view_as_complex", "view_as_real") and node.args:
            terms = self._read(node.args[0], is_complex=name == "view_as_real")
            _require(terms.ndim > 1)
            return terms
        if (given := arguments(node, "flip", "input", "dims")) and "dims" in given:
            dims = given["dims"] if isinstance(given["dims"], (tuple, list)) else [given["dims"]]
            return np.flip(self._read(given["input"]), tuple(self._axis(dim, example(node).dim()) for dim in dims))
        source = view_input(node)
        if source is None:
            raise _NotFollowed
        if name == "getitem" and isinstance(self.values.get(source), list):
            return self.values[source][self._constant(node.args[1])]
        terms = self._read(source)
        if name == "getitem":
            return terms[self._index(node.args[1], example(source).dim())]
        _require(name in RESHAPES)
        self._require_the_same_rows(example(node), example(source))
        lanes = self._lanes(example(node))
        _require(2 * math.prod(lanes) == terms.size)  # with no rows, any reshape is legal
        return terms.reshape(2, *lanes)

    def _require_the_same_rows(self, tensor: Tensor, source: Tensor) -> None:
        _require(tensor.dim() >= self._rows)
        for size, before in zip(tensor.shape[: self._rows], source.shape[: self._rows], strict=True):
            if not are_surely_equal([size], [before]):
                _require(self._assumes_sizes and traced_value(size) == traced_value(before) is not None)
                self.differences.append(size - before)

    def _pieces(self, node: Node) -> list[np.ndarray]:
        name = str(name_of(node))
        given = arguments(node, name, *(("input", "dim") if name == "unbind" else ("input", "sizes", "dim")))
        given = given or arguments(node, "chunk", "input", "chunks", "dim") or {}
        terms = self._read(given.get("input"))
        axis = self._axis(given.get("dim", 0), example(given["input"]).dim())
        if name == "unbind":
            return list(np.moveaxis(terms, axis, 0))
        sizes = [self._lanes(piece)[axis - 1] for piece in example(node)]
        return np.split(terms, np.cumsum(sizes)[:-1], axis)

    def _joined(self, node: Node) -> np.ndarray:
        given = arguments(node, str(name_of(node)), "tensors", "dim") or {}
        _require(isinstance(given.get("tensors"), (tuple, list)))
        join = np.stack if name_of(node) == "stack" else np.concatenate
        axis = self._axis(given.get("dim", 0), example(node).dim())
        return join([self._read(tensor) for tensor in given["tensors"]], axis)

    def _arithmetic(self, node: Node) -> np.ndarray:
        if given := arguments(node, "neg", "input"):
            return _negated(self._read(given["input"]))
        if given := arguments(node, "addcmul", "input", "tensor1", "tensor2"):
            return _sum(self._read(given["input"]), self._product(node, given["tensor1"], given["tensor2"]))
        name = str(name_of(node))
        given = arguments(node, name, "input", "other") or {}
        _require(len(given) == 2)
        if name == "mul":
            return self._product(node, given["input"], given["other"])
        right = self._read(given["other"])
        return _sum(self._read(given["input"]), right if name == "add" else _negated(right))

    def _product(self, node: Node, left: Any, right: Any) -> np.ndarray:
        _require(is_tensor(left) and is_tensor(right) and (left in self.values) != (right in self.values))
        value, factor = (left, right) if left in self.values else (right, left)
        result, tensor = example(node), example(factor)
        terms = self._read(value, tensor.is_complex())
        _require(example(value).dim() == result.dim() and not tensor.is_conj())
        _require(same_shape(example(value).shape[: self._rows], result.shape[: self._rows]))
        table = Table(factor, result.dim())
        if table not in self.tables:
            _require(len(self.tables) < _MOST_TABLES)
            self.tables.append(table)
        number = self.tables.index(table) + 1
        lanes = tuple(map(self._constant, ((1,) * (result.dim() - tensor.dim()) + tuple(tensor.shape))[self._rows :]))
        entries = np.arange(math.prod(lanes)).reshape(lanes)
        if not tensor.is_complex():
            return _scaled(terms, number, entries)
        real, imaginary, cos, sin = terms[..., 0], terms[..., 1], 2 * entries, 2 * entries + 1
        new_real = _sum(_scaled(real, number, cos), _negated(_scaled(imaginary, number, sin)))
        new_imaginary = _sum(_scaled(real, number, sin), _scaled(imaginary, number, cos))
        return np.stack([new_real, new_imaginary], -1)
