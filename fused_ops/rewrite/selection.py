"""Chooses the expressions of a graph that are to be replaced, so that no value is computed twice."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Graph, Node

from fused_ops.rewrite.activations import activation_readings, joined_gelus
from fused_ops.rewrite.casts import wanted_dtype
from fused_ops.rewrite.heads import HeadsReader, of_norm
from fused_ops.rewrite.matches import GeluMatch, HeadsMatch, Match, ModulationMatch
from fused_ops.rewrite.modulations import modulation_readings
from fused_ops.rewrite.nodes import depends_on_data, is_only_for, is_tensor, name_of
from fused_ops.rewrite.obstacles import Obstacles
from fused_ops.rewrite.options import RewriteOptions
from fused_ops.rewrite.rotations import find_rotations
from fused_ops.runtime.scope import context_for


@dataclass
class Selection:
    matches: list[Match] = field(default_factory=list)
    misses: list[Match] = field(default_factory=list)  # each with its `flaw`


def _readings(node: Node, heads: HeadsReader, options: RewriteOptions) -> Iterator[Match]:
    if name_of(node) == "setitem":
        yield from heads.readings(node)
    elif is_tensor(node) and not depends_on_data(node):
        yield from heads.readings(node)
        if not options.with_inductor:  # which joins as it computes
            yield from joined_gelus(node)
        yield from activation_readings(node)
        yield from modulation_readings(node)


def _choose(graph: Graph, heads: HeadsReader, obstacles: Obstacles, needed: set[Node]) -> Selection:
    """Works from the end, so that the whole of an expression is met before its parts."""
    selection = Selection()
    taken: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in taken:
            continue
        for match in _readings(node, heads, obstacles.options):
            flaw = obstacles.find(match)
            if flaw is None and needed.intersection(match.inner) - {match.root}:
                flaw = "a value inside it is used elsewhere"
            if flaw is None:
                selection.matches.append(match)
                taken.update(match.inner)
                break
            selection.misses.append(replace(match, flaw=flaw))
    return selection


def _still_needed(matches: list[Match]) -> set[Node]:
    """Returns the inner values that something else uses. Two modulations may share a norm, if both take it over."""
    users_going: dict[Node, set[Node]] = {}
    for match in matches:
        for node in set(match.inner) - {match.root}:
            users_going.setdefault(node, set()).update(match.inner)
    return {node for node, going in users_going.items() if not all(is_only_for(user, going) for user in node.users)}


def _merged(residual: ModulationMatch, norm: ModulationMatch, obstacles: Obstacles) -> ModulationMatch | None:
    """Joins a residual and the norm of its sum into one call, which comes where the norm ends."""
    summed, x, position = residual.root, norm.operands.x, obstacles.effects.position
    # The operator stores the sum in the residual's dtype, or in float32, and gives the norm in the same.
    if x.views or residual.result.dtype not in (wanted_dtype(norm), torch.float32):
        return None
    # Both results of a call require a gradient if either does.
    if residual.result.requires_grad != norm.result.requires_grad:
        return None
    others = {name: given for name, given in norm.operands.given().items() if name != "x"}
    if any(given.node is summed for given in others.values()):
        return None
    own = norm.nodes
    outsiders = [user for node in (summed, *norm.inner) for user in node.users if user not in own]
    if any(position[user] < position[norm.root] for user in outsiders):
        return None
    if any(user not in own for cast in x.bypassed for user in cast.users):
        return None
    merged = replace(
        norm,
        inner=(*residual.inner, *x.bypassed, *norm.inner),
        operands=residual.extended(norm.root, **others).operands,
        summed=summed,
        is_one_call=False,
    )
    return merged if obstacles.find(merged) is None else None


def _merge_residuals(chosen: list[Match], obstacles: Obstacles) -> list[Match]:
    matches = [match for match in chosen if isinstance(match, ModulationMatch)]
    residuals = {match.root: match for match in matches if match.operands.branch is not None}
    others: list[Match] = [match for match in chosen if not isinstance(match, ModulationMatch)]
    for match in matches:
        if match.operands.branch is not None:
            continue
        residual = residuals.get(match.operands.x.node) if match.norm else None
        merged = residual and _merged(residual, match, obstacles)
        if merged:
            del residuals[match.operands.x.node]
        others.append(merged or match)
    return [*others, *residuals.values()]


def _is_lone_norm(match: ModulationMatch) -> bool:
    operands = match.operands
    return match.norm is not None and operands.branch is None and operands.scale is None and operands.shift is None


def _is_ordinary(match: Match, with_inductor: bool) -> bool:
    """Returns whether it is a plain sum or norm, which is neither fused nor reported."""
    if isinstance(match, HeadsMatch):
        return with_inductor and not match.rotations
    if not isinstance(match, ModulationMatch):
        return False
    if match.norm is None and match.operands.branch is not None:
        return match.operands.gate is None
    # torch's RMS norm is many passes on most devices, and autocast runs its layer norm between two casts.
    is_one_pass = match.is_one_call and match.norm == "layer" and match.x.dtype == match.result.dtype
    return _is_lone_norm(match) and (with_inductor or is_one_pass)


def _as_heads_if_they_are(match: Match, obstacles: Obstacles) -> Match:
    """`norm_rope` reads heads where they lie, in a packed projection or transposed."""
    if not (isinstance(match, ModulationMatch) and _is_lone_norm(match) and match.result.dim() == 4):
        return match
    heads = of_norm(match)
    return match if obstacles.find(heads) else heads


def _why_inductor_is_better(match: Match) -> str | None:
    if match.norm is None and not isinstance(match, GeluMatch):
        return "it has no norm, so Inductor can fuse it with its neighbours"
    if not context_for(match.result.device).backend.has_kernels:
        return "there are no kernels for its device, so Inductor is faster"
    return None


def _worth_reporting(misses: list[Match], matches: list[Match]) -> list[Match]:
    """Returns the best reading of each expression, unless one as good was fused."""
    fused = {(node, match.norm) for match in matches for node in match.inner}
    fused |= {(node, None) for node, _ in fused}
    reported = []
    covered: set[Node] = set()
    for miss in misses:
        if (miss.anchor, miss.norm) not in fused and miss.root not in covered:
            reported.append(miss)
            covered.update(miss.inner)
    return reported


def select(graph: Graph, options: RewriteOptions) -> Selection:
    """Returns the expressions to replace, in the graph's order."""
    obstacles, with_inductor = Obstacles(graph, options), options.with_inductor
    heads = HeadsReader(find_rotations(graph, obstacles.effects.position))
    needed: set[Node] = set()
    chosen = _choose(graph, heads, obstacles, needed)
    while more := _still_needed(chosen.matches):
        needed |= more
        chosen = _choose(graph, heads, obstacles, needed)

    matches = []
    misses = [miss for miss in chosen.misses if not _is_ordinary(miss, with_inductor)]
    for match in _merge_residuals(chosen.matches, obstacles):
        if _is_ordinary(match, with_inductor):
            continue
        if with_inductor and (flaw := _why_inductor_is_better(match)):
            misses.append(replace(match, flaw=flaw))
        else:
            matches.append(_as_heads_if_they_are(match, obstacles))

    def position(match: Match) -> int:
        return obstacles.effects.position[match.end]

    return Selection(sorted(matches, key=position), sorted(_worth_reporting(misses, matches), key=position))
