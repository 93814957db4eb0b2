"""Rewrites a captured graph onto the row operators, before autograd sees it."""

import copy
import traceback
from dataclasses import replace

from torch.fx import Graph, GraphModule

from fused_ops import torch_internals
from fused_ops.rewrite.casts import drop_idle_casts, drop_undone_casts, spell_copies_as_casts
from fused_ops.rewrite.editing import replace_matches
from fused_ops.rewrite.linears import replace_linears
from fused_ops.rewrite.options import RewriteOptions
from fused_ops.rewrite.regions import regions_of
from fused_ops.rewrite.report import Expression, source_of
from fused_ops.rewrite.reshapes import join_partners_first
from fused_ops.rewrite.rotations import fix_head_sizes
from fused_ops.rewrite.selection import Selection, select
from fused_ops.rewrite.sizes import read_sizes_from_inputs

_TRANSFORMS = (*torch_internals.TRANSFORM_STARTS, "grad")


def _has_transform(regions: list[GraphModule]) -> bool:
    """The operators have no rule for vmap, no forward derivative and no second one."""
    targets = [node.target for region in regions for node in region.graph.nodes if node.op == "call_function"]
    starts_one = any(getattr(target, "__name__", "") in _TRANSFORMS for target in targets)
    return starts_one or torch_internals.forward_mode_is_active()


def _rewrite_region(graph: Graph, options: RewriteOptions, has_transform: bool) -> list[Expression]:
    drop_idle_casts(graph)
    spell_copies_as_casts(graph)
    if not options.with_inductor:
        drop_undone_casts(graph)
    join_partners_first(graph)
    if options.may_fix_widths:
        fix_head_sizes(graph)
    read_sizes_from_inputs(graph)
    expressions = [] if has_transform else replace_linears(graph, options.with_inductor)
    selection = select(graph, options)
    if has_transform:
        flaw = "its graph uses vmap, or takes derivatives of its own"
        selection = Selection(misses=[replace(match, flaw=flaw) for match in selection.matches])
    found = (*selection.matches, *selection.misses)
    expressions += [Expression(match.operator.name, source_of(match.anchor), match.flaw) for match in found]
    replace_matches(graph, selection.matches, as_op=options.with_inductor)
    graph.lint()
    return expressions


def _copy_of(graph: Graph) -> Graph:
    twin = copy.deepcopy(graph)
    for old, new in zip(graph.find_nodes(op="placeholder"), twin.find_nodes(op="placeholder"), strict=True):
        torch_internals.copy_source(old, new)
    return twin


def rewrite(module: GraphModule, options: RewriteOptions) -> list[Expression]:
    """Edits the module in place, and returns what was fused and what was not.

    If the rewriter itself fails, that region stays as Dynamo captured it, and the fault is returned as a reason.
    """
    regions = regions_of(module)
    has_transform = _has_transform(regions)
    expressions = []
    for region in regions:
        captured = _copy_of(region.graph)
        try:
            expressions += _rewrite_region(region.graph, options, has_transform)
        except Exception as fault:
            region.graph = captured
            place = traceback.extract_tb(fault.__traceback__)[-1]
            expressions.append(
                Expression("a graph", f"{place.filename}:{place.lineno}", f"the rewriter raised {fault!r}")
            )
        region.recompile()
    return expressions
