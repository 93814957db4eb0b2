"""Tells one version of a diffusers function from another, by its source."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from types import CodeType
from typing import Any

TORCHS_OWN = "torch"  # stands for the digest of a function of torch, whose meaning does not change between releases


def class_path(kind: type) -> str:
    """Returns a diffusers class's name under `diffusers.models`."""
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("diffusers.models.")


def _tokens(node: Any) -> list[str]:
    """Returns the tree without docstrings, annotations and empty fields, which vary between releases and between
    Pythons.
    """
    if isinstance(node, list):
        return ["[", *(token for item in node for token in _tokens(item)), "]"]
    if not isinstance(node, ast.AST):
        return [repr(node)]
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return []
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in ("annotation", "returns")]
    kept = [token for name, value in fields if value not in (None, []) for token in (name, *_tokens(value))]
    return [type(node).__name__, *kept]


def digest_of_definition(definition: ast.stmt) -> str:
    """Identifies what a function computes."""
    tree = ast.Module(body=[definition], type_ignores=[])
    return hashlib.sha256(" ".join(_tokens(tree)).encode()).hexdigest()[:12]


def comes_from(package: str, function: Any) -> bool:
    """Returns whether `function`, and all that it wraps, was written in that package."""
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(f"{package}."):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def runs(method: Any, code: CodeType) -> bool:
    """Returns whether a module's method is still that code, and has been replaced neither on its class nor on the
    module.

    torch.compile guards on this. It does not guard on a name's absence from a module's `__dict__`, and would reuse
    one module's graph for another that differs there.
    """
    return getattr(method, "__code__", None) is code


@functools.lru_cache(maxsize=256)
def digest(function: Callable[..., Any] | None) -> str | None:
    """Returns None if the function's source is missing, or someone outside diffusers wrapped it."""
    if function is not None and comes_from("torch", function):
        return TORCHS_OWN
    if function is None or not comes_from("diffusers", function):
        return None
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return None
    return digest_of_definition(tree.body[0])


# A switch -> the method that it replaced
ORIGINALS: dict[Callable[..., Any], Callable[..., Any]] = {}


def original_of(method: Any) -> Any:
    return ORIGINALS.get(method, method)
