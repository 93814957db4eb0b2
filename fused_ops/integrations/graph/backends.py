"""The backends "fused_ops" and "fused_ops_eager". torch finds them through the entry points in pyproject.toml."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from fused_ops import torch_internals
from fused_ops.errors import warn_once
from fused_ops.integrations.graph.regions import call_regions_directly
from fused_ops.integrations.graph.report import publish
from fused_ops.integrations.graph.rewriting import rewrite
from fused_ops.runtime.version import put_version_in_cache_key


def with_inductor(
    module: GraphModule, inputs: list[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Rewrites the graph that Dynamo captured for `inputs`, and returns what Inductor compiles from that.

    `mode` and `options` are those of `torch.compile`. One that Inductor does not know raises its RuntimeError.
    """
    inductor = torch_internals.inductor(mode, options)
    expressions = rewrite(module, with_inductor=True)
    put_version_in_cache_key()
    compiled = inductor(module, inputs)
    publish(expressions)  # only now, since Inductor may make Dynamo capture the same code again
    return compiled


def eager(
    module: GraphModule, inputs: list[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Rewrites the graph that Dynamo captured, and returns a function that runs it call by call.

    It needs no `inputs`, and warns that it ignores `mode` and `options`.
    """
    if mode or options:
        warn_once('the backend "fused_ops_eager" ignores mode and options, which are for Inductor.')
    publish(rewrite(module, with_inductor=False))
    call_regions_directly(module)
    return module.forward
