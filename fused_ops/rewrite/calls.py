"""Writes the call of a match's operator into the graph."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fused_ops.ops.norm_rope.formula import WIDEST_HEAD
from fused_ops.rewrite.launches import launcher, with_table_gradients
from fused_ops.rewrite.matches import (
    ActivationMatch,
    Entries,
    GeluMatch,
    HeadsMatch,
    Match,
    ModulationMatch,
    Operand,
    Rotation,
)
from fused_ops.rewrite.nodes import constant, example, name_of, traced_value
from fused_ops.rewrite.private_copy import PRIVATE_COPY
from fused_ops.rows.operator import RowOperator

_USUAL_HEAD = 128


class Results(NamedTuple):
    out: Node
    order: tuple[int, ...]  # of its dimensions in memory
    summed: Node | None = None


def _specialised(eps: float | Node) -> float:
    """Returns its value, on which the compiled code is then guarded."""
    return float(example(eps)) if isinstance(eps, Node) else float(eps)


class CallWriter:
    """With `as_op`, it calls registered ops, whose graphs Inductor caches. The launchers cost the host less."""

    def __init__(self, graph: Graph, as_op: bool, to_copy: set[Node], widens_x: bool) -> None:
        self._graph, self._as_op, self._to_copy, self._widens_x = graph, as_op, to_copy, widens_x

    def write(self, match: Match) -> Results:
        if isinstance(match, HeadsMatch):
            return self._heads(match)
        if isinstance(match, ActivationMatch):
            return self._activation(match)
        if isinstance(match, GeluMatch):
            return self._gelu(match)
        assert isinstance(match, ModulationMatch)
        return self._modulation(match)

    def _function(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        return self._graph.call_function(target, args, kwargs)

    def _method(self, name: str, *args: Any) -> Node:
        return self._graph.call_method(name, args)

    def _call(self, row_operator: RowOperator, *arguments: Any, count: int = 1) -> list[Node]:
        """Returns the operator's first `count` results."""
        op = getattr(torch.ops.fused_ops, row_operator.name).default
        call = self._function(op if self._as_op else launcher(row_operator), *arguments)
        if len(row_operator.results) == 1:
            return [call]
        return [self._function(operator.getitem, call, place) for place in range(count)]

    def _read(self, given: Operand) -> Node:
        node = given.node
        for view in given.views:
            # The view was of a fresh result. This tensor's strides may not allow it.
            target = "reshape" if name_of(view) == "view" else view.target
            node = self._graph.create_node(view.op, target, (node, *view.args[1:]), dict(view.kwargs))
        return self._function(PRIVATE_COPY, node) if given.node in self._to_copy else node

    def _read_x(self, given: Operand) -> Node:
        return self._method("float", self._read(given)) if self._widens_x else self._read(given)

    def _eps(self, match: Match) -> float | Node:
        # An op's float is fixed only after Inductor's cache has been searched, unless it is fixed here.
        return match.eps if isinstance(match.eps, Node) and not self._as_op else _specialised(match.eps)

    def _modulation(self, match: ModulationMatch) -> Results:
        rank, given = match.result.dim(), {}
        for name, item in match.operands.given().items():
            given[name] = self._read_x(item) if name == "x" else self._read(item)
            if 1 < len(item.shape) < rank:  # PyTorch aligns it at the right, and the operators take it as per sample
                given[name] = self._function(operator.getitem, given[name], (None,) * (rank - len(item.shape)))
        arguments: list[Any] = [given.get(name) for name in match.operator.arguments]
        if match.norm is not None:
            arguments.append(self._eps(match))
        out, *summed = self._call(match.operator, *arguments, count=1 if match.summed is None else 2)
        return Results(out, tuple(range(rank)), *summed)

    def _activation(self, match: ActivationMatch) -> Results:
        x, up = self._read_x(match.gate), match.up and self._read(match.up)
        (out,) = self._call(match.operator, x, up, match.activation, match.gate_first)
        return Results(out, tuple(range(match.result.dim())))

    def _gelu(self, match: GeluMatch) -> Results:
        (out,) = self._call(match.operator, self._read_x(match.x), match.prefix and self._read_x(match.prefix))
        return Results(out, tuple(range(match.result.dim())))

    def _entries(self, entries: Entries, rows: int) -> Node:
        tensor, node, rank = example(entries.table), self._read(Operand(entries.table)), entries.rank
        lane_count = math.prod(constant(size) or 0 for size in entries.rows(rank)[rows:])
        if tensor.dim() < rank:
            node = self._function(operator.getitem, node, (None,) * (rank - tensor.dim()))
        if tensor.is_complex():
            node, rank, lane_count = self._function(torch.view_as_real, node), rank + 1, 2 * lane_count
        if rank != rows + 1:
            node = self._method("flatten", node, rows) if rank > rows else self._method("unsqueeze", node, rows)
        if len(entries.lanes) < lane_count:
            lanes = slice(entries.lanes.start, entries.lanes.stop, entries.lanes.step)
            node = self._function(operator.getitem, node, (..., lanes))
        return self._method("neg", node) if entries.is_negated else node

    def _table(self, rotation: Rotation, name: str, rows: int) -> Node:
        pieces = [self._entries(entries, rows) for entries in getattr(rotation, name)]
        if len(pieces) == 1:
            return pieces[0]
        if rotation.interleaved:
            return self._method("flatten", self._function(torch.stack, pieces, -1), rows)
        return self._function(torch.cat, pieces, -1)

    def _heads(self, match: HeadsMatch) -> Results:
        rank, token_dim, heads_in_a_row = match.result.dim(), _token_dim(match), _heads_in_a_row(match)

        def as_heads(node: Node) -> Node:
            if rank == 4:
                return node if token_dim == 1 else self._method("transpose", node, 1, 2)
            if token_dim == 0:
                return self._method("unsqueeze", node, 0)
            return self._method("unflatten", node, 2, (heads_in_a_row, -1))

        x = [as_heads(self._read_x(stream.x)) for stream in match.streams]
        weight = [stream.weight and self._read(stream.weight) for stream in match.streams]
        bias = [stream.bias and self._read(stream.bias) for stream in match.streams]
        tables: list[Node | None] = [None, None]
        options: dict[str, Any] = {"norm": match.norm, "interleaved": True, "rotary_dim": None, "start": 0}
        if match.rotations:
            for place, name in enumerate(("cos", "sin")):
                own = [as_heads(self._table(rotation, name, rank - 1)) for rotation in match.rotations]
                tables[place] = own[0] if len(own) == 1 else self._function(torch.cat, own, 1)
            rotation = match.rotations[0]
            options |= {"interleaved": rotation.interleaved, "rotary_dim": rotation.rotary_dim // heads_in_a_row}
        if match.turned_tokens == "last":
            sizes = [self._method("size", stream, 1) for stream in x]
            tokens = sizes[0] if len(sizes) == 1 else self._function(operator.add, *sizes)
            options["start"] = self._function(operator.sub, tokens, self._method("size", tables[0], 1))

        eps = self._eps(match)
        if len(x) == 2:  # the guards keep the two equal
            eps, _ = _specialised(match.eps), _specialised(match.other_eps)
        padded = [item for items in (x, weight, bias) for item in [*items, None][:2]]
        settings = (eps, *options.values())
        if any(example(piece.table).requires_grad for piece in match.pieces) and match.result.requires_grad:
            (out,) = self._call(match.operator, *padded, *[self._method("detach", one) for one in tables], *settings)
            out = self._function(with_table_gradients, out, settings, *padded, *tables)
        else:
            (out,) = self._call(match.operator, *padded, *tables, *settings)

        if rank == 4:
            return Results(as_heads(out), (0, token_dim, 3 - token_dim, 3))
        return Results(
            self._method("squeeze", out, 0) if token_dim == 0 else self._method("flatten", out, 2), (0, 1, 2)
        )


def _token_dim(match: HeadsMatch) -> int:
    """Where there is a choice, a token's heads are those that lie together in memory."""
    x = match.x
    strides = [traced_value(stride) or 0 for stride in example(x.views[-1] if x.views else x.node).stride()]
    return max(match.token_dims, key=strides.__getitem__) if len(strides) == 4 else match.token_dims[0]


def _heads_in_a_row(match: HeadsMatch) -> int:
    """A row that is too wide for one head is cut into several, and `obstacles` has seen that it can be."""
    width = traced_value(match.result.shape[-1]) or 0
    return 1 if width <= WIDEST_HEAD else width // math.gcd(width, _USUAL_HEAD)
