"""The ways to read a node as `norm_rope`: a norm of heads, the join of two streams, and a rotation of some tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fused_ops.rewrite.matches import HeadsMatch, ModulationMatch, Stream, operand
from fused_ops.rewrite.nodes import (
    RESHAPES,
    are_surely_equal,
    arguments,
    cast_input,
    copy_input,
    dimension,
    example,
    is_tensor,
    name_of,
    same_shape,
    same_size,
    view_input,
)
from fused_ops.rewrite.norms import find_norm
from fused_ops.rewrite.parts import Part, are_both_parts, part_at, sliced
from fused_ops.rewrite.rotations import Turned

# By rank: [B, S, H] or [S, N, D], and [B, S, N, D] or [B, N, S, D].
_TOKEN_DIMS = {3: (1, 0), 4: (1, 2)}


def of_norm(norm: ModulationMatch) -> HeadsMatch:
    stream = Stream(norm.operands.x, norm.operands.weight, norm.operands.bias)
    return HeadsMatch(
        root=norm.root,
        anchor=norm.anchor,
        inner=norm.inner,
        norm=norm.norm,
        eps=norm.eps,
        flaw=norm.flaw,
        streams=(stream,),
        token_dims=_TOKEN_DIMS[norm.result.dim()],
    )


def _plain(node: Node) -> HeadsMatch:
    """Returns what a rotation with no norm starts from."""
    token_dims = _TOKEN_DIMS[example(node).dim()]
    return HeadsMatch(root=node, anchor=node, inner=(), streams=(Stream(operand(node)),), token_dims=token_dims)


def _swaps_tokens_and_heads(node: Node) -> bool:
    order: Any = node.args[1] if len(node.args) == 2 and isinstance(node.args[1], (tuple, list)) else node.args[1:]
    dims = [dimension(dim, 4) for dim in order]
    return (name_of(node), dims) in [("transpose", [1, 2]), ("transpose", [2, 1]), ("permute", [0, 2, 1, 3])]


def _normalised(node: Node) -> HeadsMatch | None:
    """Reads the norm of each head, or a norm across heads that is then cut into heads."""
    if norm := find_norm(node):
        return of_norm(norm)
    if source := cast_input(node) or copy_input(node):
        match = _normalised(source)
        return match and match.through(node)
    source = view_input(node)
    if source is None or not is_tensor(source) or example(node).dim() != 4:
        return None
    if _swaps_tokens_and_heads(node) and (match := _normalised(source)):
        token_dims = tuple(3 - dim for dim in match.token_dims)
    elif name_of(node) in RESHAPES and are_surely_equal(example(source).shape[:-1], example(node).shape[:2]):
        match, token_dims = _normalised(source), (1,)
        if match is None or match.streams[0].weight is None:  # its size is what tells `norm_rope` the extent
            return None
    else:
        return None
    (stream,) = match.streams
    return replace(match.through(node), streams=(stream._replace(x=stream.x.viewed(node)),), token_dims=token_dims)


def _turned(base: HeadsMatch, turned: Turned) -> HeadsMatch | None:
    """Returns None unless the tables have a row for each token."""
    shape = example(turned.start).shape[:-1]
    rows = [piece.rows(len(shape)) for piece in (*turned.rotation.cos, *turned.rotation.sin)]
    token_dims = tuple(dim for dim in base.token_dims if same_size(rows[0][dim], shape[dim]))
    if not token_dims or not all(same_shape(one, rows[0]) for one in rows):
        return None
    return replace(
        base.through(turned.root, *turned.inner),
        anchor=next(node for node in turned.inner if name_of(node) == "mul"),
        assignment=turned.assignment,
        token_dims=token_dims,
        rotations=(turned.rotation,),
    )


def _traced(eps: float | Node) -> object:
    value = example(eps) if isinstance(eps, Node) else eps
    return value.node.hint if isinstance(value, torch.SymFloat) else value


def _kind_of(match: HeadsMatch) -> tuple[object, ...]:
    """Returns what two streams must share."""
    x, weight, bias = match.streams[0]
    # The norm has fitted the weight to one head or to all, so the traced sizes tell which.
    is_across = weight is not None and not same_shape(weight.shape, x.shape[-1:])
    return match.norm, _traced(match.eps), x.dtype, weight is None, bias is None, is_across


def _tables_can_be_joined(first: HeadsMatch, last: HeadsMatch, dim: int) -> bool:
    forms, others = [], []
    for rotation in (*first.rotations, *last.rotations):
        forms.append((rotation.interleaved, rotation.rotary_dim, rotation.table_width))
        others.append([size for place, size in enumerate(rotation.cos[0].rows(3)) if place != dim])
    return len(forms) < 2 or (forms[0] == forms[1] and same_shape(*others))


def _joined(node: Node, first: HeadsMatch, last: HeadsMatch, dim: int) -> HeadsMatch | None:
    if any(len(one.streams) > 1 or one.turned_tokens != "all" or dim not in one.token_dims for one in (first, last)):
        return None
    if _kind_of(first) != _kind_of(last) or not _tables_can_be_joined(first, last, dim):
        return None
    joined = replace(
        first.through(node, *last.inner),
        flaw=first.flaw or last.flaw,
        streams=(*first.streams, *last.streams),
        token_dims=(dim,),
        rotations=(*first.rotations, *last.rotations),
        other_eps=last.eps,
    )
    if len(joined.rotations) == 1:
        return replace(joined, turned_tokens="first" if first.rotations else "last")
    return joined


def _two_joined(node: Node) -> tuple[Node, Node, int] | None:
    given = arguments(node, "cat", "tensors", "dim")
    if given is None or not isinstance(given["tensors"], (tuple, list)) or len(given["tensors"]) != 2:
        return None
    first, last = given["tensors"]
    dim = dimension(given.get("dim", 0), 4)
    return (first, last, dim) if dim is not None and example(first).dim() == example(last).dim() == 4 else None


class HeadsReader:
    def __init__(self, rotations: Mapping[Node, list[Turned]]) -> None:
        self._rotations = rotations

    def _unturned(self, node: Node) -> HeadsMatch | None:
        if source := cast_input(node):
            match = self._unturned(source)
            return match and match.through(node)
        if (operands := _two_joined(node)) is None:
            return _normalised(node)
        first, last = _normalised(operands[0]), _normalised(operands[1])
        return first and last and _joined(node, first, last, operands[2])

    def _whole_rotations(self, node: Node) -> Iterator[HeadsMatch]:
        """The rotations with a norm come first."""
        found = self._rotations.get(node, [])
        for find_base in (self._unturned, _plain):
            for turned in found:
                base = find_base(turned.start)
                if base is not None and (match := _turned(base, turned)):
                    yield match

    def _rotations_of_a_part(self, node: Node, may_be_plain: bool) -> Iterator[tuple[HeadsMatch, Part]]:
        """Yields each as a match of the whole tensor, whose root is still to be set."""
        for turned in self._rotations.get(node, []):
            part = part_at(turned.start)
            if part is None:
                continue
            for base in (self._unturned(part.whole), _plain(part.whole) if may_be_plain else None):
                match = base and _turned(base, turned)
                if match is not None and part.dim in match.token_dims:
                    tokens: Any = "first" if part.is_first else "last"
                    inner = (*match.inner, *part.nodes)
                    yield replace(match, inner=inner, token_dims=(part.dim,), turned_tokens=tokens), part

    def _joins(self, node: Node, first: Node, last: Node, dim: int) -> Iterator[HeadsMatch]:
        for turning, still in ((first, last), (last, first)):
            rest = part_at(still)
            for match, part in self._rotations_of_a_part(turning, may_be_plain=True):
                if rest and are_both_parts(part, rest) and part.dim == dim and part.is_first == (turning is first):
                    yield match.through(node, *rest.nodes)
        streams = [next(self._whole_rotations(one), None) or _normalised(one) for one in (first, last)]
        if streams[0] and streams[1] and (joined := _joined(node, streams[0], streams[1], dim)):
            yield joined

    def _assignments(self, node: Node) -> Iterator[HeadsMatch]:
        whole: Any
        value: Any
        whole, index, value = node.args
        yield from (match for match in self._whole_rotations(whole) if match.assignment is node)
        if is_tensor(whole) and is_tensor(value) and (place := sliced(whole, index)):
            # Only a norm's own result may be written to: any other tensor would have to change too.
            for match, part in self._rotations_of_a_part(value, may_be_plain=False):
                if part.has_the_cut_of(place) and part.is_first == place.is_first:
                    yield replace(match.through(whole, node), assignment=node)

    def readings(self, node: Node) -> Iterator[HeadsMatch]:
        """Yields those that end at the node. The one that fuses most comes first."""
        if name_of(node) == "setitem":
            yield from self._assignments(node)
            return
        yield from (match for match in self._whole_rotations(node) if match.assignment is None)
        if operands := _two_joined(node):
            yield from self._joins(node, *operands)
        elif (source := cast_input(node)) and source not in self._rotations:
            for match in self.readings(source):
                if match.x.dtype == example(node).dtype:  # the kernel rounds to it anyway
                    yield match.through(node)
