"""How a family says which diffusers forwards it replaces."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    class_path: str  # under diffusers.models
    digests: tuple[str, ...]  # of the versions of its forward that `forward` was checked against
    forward: Callable[..., Any]
    norms: tuple[str, ...] = ()  # attributes that hold the norms it fuses
    obstacle: Callable[[Any], str | None] = lambda module: None  # why a given instance must be left alone
    eager_only: bool = False


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("diffusers.models.")


def _tokens(node: Any) -> list[str]:
    """The tree without docstrings, annotations and empty fields, which vary between releases and between Pythons."""
    if isinstance(node, list):
        return ["[", *(token for item in node for token in _tokens(item)), "]"]
    if not isinstance(node, ast.AST):
        return [repr(node)]
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return []
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in ("annotation", "returns")]
    kept = [token for name, value in fields if value not in (None, []) for token in (name, *_tokens(value))]
    return [type(node).__name__, *kept]


@functools.lru_cache(maxsize=256)
def digest(function: Callable[..., Any]) -> str | None:
    """Identifies what a forward computes. None if its source is missing, or someone outside diffusers wrapped it."""
    layer: Any = function
    while layer is not None:
        if not getattr(layer, "__globals__", {}).get("__name__", "").startswith("diffusers."):
            return None
        layer = getattr(layer, "__wrapped__", None)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return None
    return hashlib.sha256(" ".join(_tokens(tree)).encode()).hexdigest()[:12]
