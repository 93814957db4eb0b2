"""An expression in the graph, described as a call of a row operator."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from fused_ops.integrations.graph.nodes import example, widened_input
from fused_ops.ops.modulation import operators
from fused_ops.ops.modulation.records import Operands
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


@dataclass(frozen=True)
class Match:
    root: Node  # whose value the operator gives
    anchor: Node  # the multiplication or the norm at its heart, whose source line is the one reported
    inner: tuple[Node, ...]  # the arithmetic that the operator takes over, the root included
    operands: Operands[Operand]
    norm: str | None = None  # "layer" or "rms"
    eps: float | Node = 0.0  # with dynamic shapes, a module's eps is an input of the graph
    is_one_call: bool = False  # a norm that torch already runs as one operator
    summed: Node | None = None  # the residual sum that a gated norm gives too
    flaw: str | None = None  # why it is only nearly that operator

    @property
    def result(self) -> Tensor:
        return example(self.root)

    @property
    def operator(self) -> RowOperator:
        has_branch = self.operands.branch is not None
        if self.norm == "layer":
            return operators.GATED_LAYER_NORM if has_branch else operators.ADA_LAYER_NORM
        if self.norm == "rms":
            return operators.GATED_RMS_NORM if has_branch else operators.ADA_RMS_NORM
        return operators.GATED_RESIDUAL if has_branch else operators.MODULATE

    @property
    def nodes(self) -> set[Node]:
        """All that lies between the operands and the result."""
        return {*self.inner, *(node for given in self.operands.given().values() for node in given.bypassed)}

    @property
    def saved(self) -> list[str]:
        """The operands that the operator's backward may need. A gated norm needs `summed` too."""
        unread = ("shift",) if self.operands.branch is None else ("shift", "x")
        return [name for name in self.operands.given() if name not in unread] if self.result.requires_grad else []

    def extended(self, root: Node, *others: Node, **operands: Operand) -> "Match":
        """With more of the expression around it."""
        changed: Operands[Operand] = Operands(**(self.operands.given() | operands))
        return replace(self, root=root, inner=(*self.inner, *others, root), operands=changed, is_one_call=False)
