"""The backends "fused_ops" and "fused_ops_eager". torch finds them through the entry points in pyproject.toml."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from fused_ops import torch_internals
from fused_ops.errors import warn_once
from fused_ops.rewrite.options import RewriteOptions
from fused_ops.rewrite.regions import regions_of, runnable
from fused_ops.rewrite.report import AFTER_A_BREAK, Expression, publish
from fused_ops.rewrite.rewriting import rewrite
from fused_ops.runtime.version import put_version_in_cache_key

# What was found in each compiled function's first call, and None once that call is over
_FIRST_CALLS = weakref.WeakKeyDictionary[Any, list[Expression] | None]()


def _warn_if_nothing_was_fused(compiled: object, earlier_breaks: int) -> None:
    expressions, _FIRST_CALLS[compiled] = _FIRST_CALLS[compiled] or [], None
    if all(expression.reason is not None for expression in expressions):
        reasons = [str(expression) for expression in dict.fromkeys(expressions)][:3]
        if torch_internals.graph_breaks_so_far() > earlier_breaks:
            reasons.insert(0, AFTER_A_BREAK)
        why = "\n".join(reasons) or "The code has nothing that the operators compute."
        warnings.warn(f"fused_ops: the backend fused nothing in this call. {why}", stacklevel=3)


def _publish(expressions: list[Expression], module: GraphModule) -> None:
    publish(expressions)
    call = torch_internals.outermost_compiled_call()
    if call is None:
        return
    if call.compiled not in _FIRST_CALLS:
        _FIRST_CALLS[call.compiled] = []
        earlier_breaks = torch_internals.graph_breaks_so_far() - bool(torch_internals.break_after(module))
        call.at_exit.append(functools.partial(_warn_if_nothing_was_fused, call.compiled, earlier_breaks))
    if (found := _FIRST_CALLS[call.compiled]) is not None:
        found += expressions + _calls_of_our_operators(module)


def _calls_of_our_operators(module: GraphModule) -> list[Expression]:
    """Code that calls them itself needs no warning."""
    targets = [node.target for region in regions_of(module) for node in region.graph.nodes]
    return [Expression(str(target), "") for target in targets if getattr(target, "namespace", None) == "fused_ops"]


def _options(inputs: list[Any], with_inductor: bool) -> RewriteOptions:
    """A guard on a size that the user has marked as dynamic would be an error."""
    return RewriteOptions(with_inductor, may_fix_widths=not any(map(torch_internals.has_a_marked_last_size, inputs)))


def with_inductor(
    module: GraphModule, inputs: list[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Rewrites the graph that Dynamo captured for `inputs`, and returns what Inductor compiles from that.

    `mode` and `options` are those of `torch.compile`. One that Inductor does not know raises its RuntimeError.
    """
    inductor = torch_internals.inductor(mode, options)
    expressions = rewrite(module, _options(inputs, with_inductor=True))
    put_version_in_cache_key()
    compiled = inductor(module, inputs)
    _publish(expressions, module)  # only now, since Inductor may make Dynamo capture the same code again
    return compiled


def eager(
    module: GraphModule, inputs: list[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Rewrites the graph that Dynamo captured, and returns a function that runs it call by call.

    It warns that it ignores `mode` and `options`.
    """
    if mode or options:
        warn_once('the backend "fused_ops_eager" ignores mode and options, which are for Inductor.')
    _publish(rewrite(module, _options(inputs, with_inductor=False)), module)
    return runnable(module)
