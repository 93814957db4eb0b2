"""Recognises a norm, with its weight and bias, and through any casts and slices of its result."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fused_ops.ops.modulation.formula import AFFINE, Operands
from fused_ops.rewrite.matches import ModulationMatch, operand
from fused_ops.rewrite.nodes import (
    arguments,
    cast_input,
    depends_on_data,
    example,
    is_tensor,
    tensor_pairs,
    view_input,
)
from fused_ops.rewrite.written_norms import find_written_norm

_LAYER_NORM_PARAMETERS = ("input", "normalized_shape", "weight", "bias", "eps", "cudnn_enable")
_LAYER_NORM_EPS = 1e-5  # torch's default


def _one_call(node: Node) -> ModulationMatch | None:
    norm, given = "layer", arguments(node, "layer_norm", *_LAYER_NORM_PARAMETERS)
    if given is None:
        norm, given = "rms", arguments(node, "rms_norm", "input", "normalized_shape", "weight", "eps")
    if given is None:
        return None
    flaw, eps = None, given.get("eps")
    if eps is None and norm == "layer":
        eps = _LAYER_NORM_EPS
    elif eps is None:
        eps = torch.finfo(torch.float32).eps
        if example(given["input"]).dtype != torch.float32:
            flaw = "its eps is None, whose value for this dtype depends on the release of torch"
    shape = given["normalized_shape"]
    if len(example(shape) if isinstance(shape, Node) else shape) != 1:
        flaw = "it normalises more than one dimension"
    affine = {name: operand(given[name]) for name in AFFINE if given.get(name) is not None}
    operands = Operands(x=operand(given["input"]), **affine)
    return ModulationMatch(
        root=node, anchor=node, inner=(node,), operands=operands, norm=norm, eps=eps, is_one_call=True, flaw=flaw
    )


def _streams_and_vectors(node: Node, name: str) -> list[tuple[Node, Node]]:
    pairs = tensor_pairs(node, name)
    return [(stream, vector) for stream, vector in pairs if example(stream).dim() > example(vector).dim() == 1]


def _weighted(node: Node) -> ModulationMatch | None:
    for stream, weight in _streams_and_vectors(node, "mul"):
        norm = find_norm(stream, affine=())
        if norm is not None and norm.operands.weight is None and norm.operands.bias is None:
            return norm.extended(node, weight=operand(weight))
    return None


def _biased(node: Node) -> ModulationMatch | None:
    for stream, bias in _streams_and_vectors(node, "add"):
        norm = find_norm(stream, affine=("weight",))
        if norm is not None and norm.norm == "layer" and norm.operands.bias is None:
            return norm.extended(node, bias=operand(bias))
    return None


def norm_ending_at(node: Node, affine: tuple[str, ...] = AFFINE) -> ModulationMatch | None:
    """`affine` names those that may be written out after the norm, which ends the search down a long chain."""
    norm = _one_call(node) or find_written_norm(node)
    if norm is None and "weight" in affine:
        norm = _weighted(node)
    if norm is None and "bias" in affine:
        norm = _biased(node)
    return norm


def _keeps_rows(view: Node, source: Node) -> bool:
    """Returns whether each row of the view is a whole row of the source, so that it may as well be taken before the
    norm.
    """
    if not is_tensor(source):
        return True  # one piece of a split, which is judged as a whole
    whole = example(source)
    pieces = [example(view)] if is_tensor(view) else example(view)
    for piece in pieces:
        if piece.dim() == 0:
            return False
        conditions = (piece.shape[-1] == whole.shape[-1], piece.stride(-1) == 1, whole.stride(-1) == 1)
        if not all(map(statically_known_true, conditions)):
            return False
    return True


def find_norm(node: Node, affine: tuple[str, ...] = AFFINE) -> ModulationMatch | None:
    if source := cast_input(node):
        norm = find_norm(source, affine)
        return norm and norm.extended(node)
    if source := view_input(node):
        norm = find_norm(source, affine)
        if norm is None or depends_on_data(source) or depends_on_data(node) or not _keeps_rows(node, source):
            return None
        return norm.extended(node, x=norm.operands.x.viewed(node))
    return norm_ending_at(node, affine)
