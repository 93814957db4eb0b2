"""Reads one node of Dynamo's graph, in which the same call has many spellings."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from fused_ops.checks import FLOATS

# A function from anywhere else may do anything, whatever its name.
_KNOWN_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator", "builtins", "math")
_SYNONYMS = {"multiply": "mul", "subtract": "sub", "truediv": "div", "true_divide": "div", "divide": "div"}
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_VIEWS = (
    *("getitem", "narrow", "select", "split", "chunk", "unbind", "transpose", "permute"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
)


def example(node: Node) -> Any:
    """What Dynamo computed for the node. For a tensor it is a fake one, with the real one's shape and dtype."""
    return node.meta.get("example_value")


def is_tensor(value: object) -> bool:
    return isinstance(value, Node) and isinstance(example(value), Tensor)


def depends_on_data(node: Node) -> bool:
    """Whether a number, or a tensor's size, is known only when the graph runs. Comparing one raises."""
    return bool(free_unbacked_symbols(example(node)))


def traced_value(number: int | torch.SymInt) -> int | None:
    """Returns what a size or a stride was in the traced call, with no guard on it. It is None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


def same_size(first: int, second: int) -> bool:
    """Whether two sizes that the graph broadcasts together are equal in every call. Unlike `==`, it adds no guard.

    If neither was 1 in the traced call, then the broadcast itself has guarded that they are equal.
    """
    if statically_known_true(first == second):
        return True
    return traced_value(first) == traced_value(second) and traced_value(first) not in (None, 1)


def same_shape(first: torch.Size, second: torch.Size) -> bool:
    return len(first) == len(second) and all(map(same_size, first, second))


def is_contiguous(tensor: Tensor) -> bool:
    """Whether a fresh result is contiguous. It adds no guard, since tracing has fixed the order in memory."""
    expected_stride = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        traced_size = traced_value(size)
        if traced_size is None or not (statically_known_true(size == 1) or traced_value(stride) == expected_stride):
            return False
        expected_stride *= max(traced_size, 1)
    return True


def name_of(value: object) -> str | None:
    """One name for an operator, a method and a torch function. None for anything else."""
    if not isinstance(value, Node):
        return None
    if value.op == "call_method":
        name = str(value.target)
    elif value.op == "call_function" and getattr(value.target, "__module__", None) in _KNOWN_MODULES:
        name = getattr(value.target, "__name__", "")
    else:
        return None
    return _SYNONYMS.get(name, name)


def arguments(node: Node, name: str, *parameters: str) -> dict[str, Any] | None:
    """The arguments, if the node calls `name`. None also if it passes any that is not listed, such as `alpha`."""
    if name_of(node) != name or len(node.args) > len(parameters) or not set(node.kwargs) <= set(parameters):
        return None
    return dict(zip(parameters, node.args, strict=False)) | dict(node.kwargs)


def either_order(node: Node, name: str) -> list[tuple[Any, Any]]:
    """Both orders of the operands, if the node is that commutative operation."""
    given = arguments(node, name, "input", "other")
    if given is None or len(given) != 2:
        return []
    return [(given["input"], given["other"]), (given["other"], given["input"])]


def tensor_pairs(node: Node, name: str) -> list[tuple[Node, Node]]:
    return [(left, right) for left, right in either_order(node, name) if is_tensor(left) and is_tensor(right)]


def cast_input(node: Node) -> Node | None:
    """What the node casts, if it does no more than go from one of the kernels' dtypes to another."""
    if name_of(node) not in _CASTS or not node.args or not set(node.kwargs) <= {"dtype", "device"}:
        return None
    source: Any = node.args[0]
    has_flags = any(isinstance(argument, bool) for argument in node.args)  # `non_blocking` or `copy`
    if has_flags or not (is_tensor(node) and is_tensor(source)):
        return None
    before, after = example(source), example(node)
    return source if before.dtype in FLOATS and after.dtype in FLOATS and before.device == after.device else None


def widened_input(node: Node) -> Node | None:
    """What the node casts to float32, which loses nothing."""
    return cast_input(node) if is_tensor(node) and example(node).dtype == torch.float32 else None


def _is_basic_index(index: object) -> bool:
    """False for a list or a tensor, which may repeat or reorder the elements of a row."""
    parts = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(part, (list, tuple, range)) or is_tensor(part) for part in parts)


def view_input(node: Node) -> Node | None:
    """What the node picks elements from, if it does no more than that. A split counts, and so does taking a piece."""
    if name_of(node) not in _VIEWS or not node.args or not isinstance(node.args[0], Node):
        return None
    options = node.args[1:]
    if name_of(node) == "view" and (node.kwargs or isinstance(options[0], torch.dtype)):
        return None
    if name_of(node) == "getitem" and not _is_basic_index(options[0]):
        return None
    return node.args[0]
