"""The backends "fused_ops" and "fused_ops_eager". torch finds them through the entry points in pyproject.toml."""

from collections.abc import Callable
from typing import Any

import torch._inductor
from torch.fx import GraphModule

from fused_ops.errors import warn_once
from fused_ops.integrations.graph.regions import restore_checkpoints
from fused_ops.integrations.graph.report import publish
from fused_ops.integrations.graph.rewriting import rewrite


def with_inductor(
    module: GraphModule, inputs: list[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    settings = torch._inductor.list_mode_options(mode or "default").copy()
    settings.update({name.replace("-", "_"): value for name, value in (options or {}).items()})
    expressions = rewrite(module, with_inductor=True)
    compiled = torch._inductor.compile(module, inputs, options=settings)
    publish(expressions)  # only now, since Inductor may make Dynamo capture the same code again
    return compiled


def eager(
    module: GraphModule, inputs: list[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    if mode or options:
        warn_once('the backend "fused_ops_eager" ignores mode and options, which are for Inductor.')
    publish(rewrite(module, with_inductor=False))
    restore_checkpoints(module)
    return module.forward
