"""An expression in the graph, described as a call of a row operator."""

import abc
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from typing_extensions import Self

from fused_ops.ops.activations.gated_activation import GATED_ACTIVATION
from fused_ops.ops.activations.gelu_tanh import GELU_TANH
from fused_ops.ops.modulation import operators
from fused_ops.ops.modulation.formula import Operands
from fused_ops.ops.norm_rope.functions import NORM_ROPE
from fused_ops.rewrite.nodes import example, widened_input
from fused_ops.rows.operator import RowOperator


@dataclass(frozen=True)
class Operand:
    node: Node  # what the kernel reads
    views: tuple[Node, ...] = ()  # to be applied to it first, in this order
    bypassed: tuple[Node, ...] = ()  # between it and the expression: casts, and `1 + scale` with its views

    @property
    def shape(self) -> torch.Size:
        return example(self.views[-1] if self.views else self.node).shape

    @property
    def dtype(self) -> torch.dtype:
        return example(self.node).dtype

    def viewed(self, view: Node) -> "Operand":
        return replace(self, views=(*self.views, view))

    def bypassing(self, *nodes: Node) -> "Operand":
        return replace(self, bypassed=(*self.bypassed, *nodes))


def operand(node: Node) -> Operand:
    """The kernels widen as they read, so they take what came before a cast to float32."""
    source = widened_input(node)
    return Operand(node) if source is None else operand(source).bypassing(node)


@dataclass(frozen=True, kw_only=True)
class Match(abc.ABC):
    root: Node  # whose value the operator gives
    anchor: Node  # the multiplication or the norm at its heart, whose source line is the one reported
    inner: tuple[Node, ...]  # the arithmetic that the operator takes over, the root included
    norm: str | None = None  # "layer" or "rms"
    eps: float | Node = 0.0  # with dynamic shapes, a module's eps is an input of the graph
    summed: Node | None = None  # the residual sum that a gated norm gives too
    assignment: Node | None = None  # the write that completes the root, if it is filled in place
    flaw: str | None = None  # why it is only nearly that operator

    @property
    @abc.abstractmethod
    def operator(self) -> RowOperator: ...

    @property
    @abc.abstractmethod
    def inputs(self) -> list[Operand]:
        """Returns all that the operator reads. The first is x."""

    @property
    def x(self) -> Operand:
        return self.inputs[0]

    @property
    def saved(self) -> list[Operand]:
        """Returns the inputs that the operator's backward may need."""
        return self.inputs if self.result.requires_grad else []

    @property
    def result(self) -> Tensor:
        return example(self.root)

    @property
    def end(self) -> Node:
        return self.assignment or self.root

    @property
    def nodes(self) -> set[Node]:
        """Returns all that lies between the inputs and the result."""
        return {*self.inner, *(node for given in self.inputs for node in given.bypassed)}

    def through(self, root: Node, *others: Node) -> Self:
        """Returns the match with more of the expression around it."""
        return replace(self, root=root, inner=(*self.inner, *others, root), assignment=None)


@dataclass(frozen=True, kw_only=True)
class ModulationMatch(Match):
    operands: Operands[Operand]
    is_one_call: bool = False  # a norm that torch already runs as one operator

    @property
    def operator(self) -> RowOperator:
        has_branch = self.operands.branch is not None
        if self.norm == "layer":
            return operators.GATED_LAYER_NORM if has_branch else operators.ADA_LAYER_NORM
        if self.norm == "rms":
            return operators.GATED_RMS_NORM if has_branch else operators.ADA_RMS_NORM
        return operators.GATED_RESIDUAL if has_branch else operators.MODULATE

    @property
    def inputs(self) -> list[Operand]:
        return list(self.operands.given().values())

    @property
    def saved(self) -> list[Operand]:
        """A gated norm needs `summed` too."""
        unread = ("shift",) if self.operands.branch is None else ("shift", "x")
        needed = [given for name, given in self.operands.given().items() if name not in unread]
        return needed if self.result.requires_grad else []

    def extended(self, root: Node, *others: Node, **operands: Operand) -> "ModulationMatch":
        changed: Operands[Operand] = Operands(**(self.operands.given() | operands))
        return replace(self.through(root, *others), operands=changed, is_one_call=False)


@dataclass(frozen=True, kw_only=True)
class ActivationMatch(Match):
    gate: Operand
    up: Operand | None  # None if `gate` holds both halves
    activation: str
    gate_first: bool = True

    @property
    def operator(self) -> RowOperator:
        return GATED_ACTIVATION

    @property
    def inputs(self) -> list[Operand]:
        return [self.gate] if self.up is None else [self.gate, self.up]


@dataclass(frozen=True, kw_only=True)
class GeluMatch(Match):
    """Describes a tanh GELU with no gate."""

    operand: Operand
    prefix: Operand | None = None  # what its result is joined to

    @property
    def operator(self) -> RowOperator:
        return GELU_TANH

    @property
    def inputs(self) -> list[Operand]:
        return [self.operand] if self.prefix is None else [self.operand, self.prefix]

    @property
    def saved(self) -> list[Operand]:
        return super().saved[:1]


class Entries(NamedTuple):
    """Picks some entries of each row of a table. A complex one counts as real and imaginary parts in turns."""

    table: Node
    rank: int  # to which the table is broadcast. All that follows the rows is one dimension of lanes
    lanes: range
    is_negated: bool

    def rows(self, count: int) -> tuple[int, ...]:
        """Returns the table's sizes along the first `count` dimensions of x."""
        shape = tuple(example(self.table).shape)
        return ((1,) * (self.rank - len(shape)) + shape)[:count]


class Rotation(NamedTuple):
    """`cos` and `sin` each have one piece, or one for the first partners and one for the second."""

    cos: tuple[Entries, ...]
    sin: tuple[Entries, ...]
    interleaved: bool
    rotary_dim: int

    @property
    def table_width(self) -> int:
        return sum(len(piece.lanes) for piece in self.cos)


class Stream(NamedTuple):
    x: Operand  # with its dimensions in the root's order
    weight: Operand | None = None
    bias: Operand | None = None


@dataclass(frozen=True, kw_only=True)
class HeadsMatch(Match):
    streams: tuple[Stream, ...]
    token_dims: tuple[int, ...]  # the dimensions of the root that can be taken for its tokens
    rotations: tuple[Rotation, ...] = ()  # of tokens that follow each other
    turned_tokens: Literal["all", "first", "last"] = "all"
    other_eps: float | Node = 0.0  # the second stream's, which was equal to `eps` in the traced call

    @property
    def operator(self) -> RowOperator:
        return NORM_ROPE

    @property
    def pieces(self) -> list[Entries]:
        return [piece for rotation in self.rotations for piece in (*rotation.cos, *rotation.sin)]

    @property
    def inputs(self) -> list[Operand]:
        own = [given for stream in self.streams for given in stream if given is not None]
        return own + [Operand(table) for table in dict.fromkeys(piece.table for piece in self.pieces)]

    @property
    def saved(self) -> list[Operand]:
        needs_x = self.norm or any(example(piece.table).requires_grad for piece in self.pieces)
        return super().saved if needs_x else super().saved[len(self.streams) :]
