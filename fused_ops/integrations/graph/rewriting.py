"""Rewrites a captured graph onto the row operators, before autograd sees it."""

from dataclasses import replace

from torch.fx import GraphModule

from fused_ops import torch_internals
from fused_ops.integrations.graph.editing import drop_idle_casts, replace_matches
from fused_ops.integrations.graph.regions import regions_of
from fused_ops.integrations.graph.report import Expression, source_of
from fused_ops.integrations.graph.selection import Selection, select

_TRANSFORMS = (*torch_internals.TRANSFORM_STARTS, "grad")


def _has_transform(regions: list[GraphModule]) -> bool:
    """The operators have no rule for vmap, no forward derivative and no second one."""
    targets = [node.target for region in regions for node in region.graph.nodes if node.op == "call_function"]
    starts_one = any(getattr(target, "__name__", "") in _TRANSFORMS for target in targets)
    return starts_one or torch_internals.forward_mode_is_active()


def rewrite(module: GraphModule, with_inductor: bool) -> list[Expression]:
    """Edits the module in place, and returns what was fused and what was not."""
    regions = regions_of(module)
    has_transform = _has_transform(regions)
    expressions = []
    for region in regions:
        drop_idle_casts(region.graph)
        selection = select(region.graph, with_inductor)
        if has_transform:
            flaw = "its graph uses vmap, or takes derivatives of its own"
            selection = Selection(misses=[replace(match, flaw=flaw) for match in selection.matches])
        for match in (*selection.matches, *selection.misses):
            expressions.append(Expression(match.operator.name, source_of(match.anchor), match.flaw))
        replace_matches(region.graph, selection.matches, as_op=with_inductor)
        region.graph.lint()
        region.recompile()
    return expressions
