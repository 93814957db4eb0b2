"""Reads one node of Dynamo's graph, in which the same call has many spellings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from fused_ops import torch_internals
from fused_ops.checks import FLOATS
from fused_ops.rewrite.launches import add_adapters, linears

# A function from anywhere else may do anything, whatever its name.
_KNOWN_MODULES = (
    "torch",
    "torch.functional",
    "torch.nn.functional",
    torch_internals.FUNCTIONAL_MODULE,
    "_operator",
    "builtins",
    "math",
)
_SYNONYMS = {
    **{"multiply": "mul", "subtract": "sub", "truediv": "div", "true_divide": "div", "divide": "div"},
    **{"negative": "neg", "concat": "cat", "concatenate": "cat", "swapaxes": "transpose", "swapdims": "transpose"},
    **{f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge")},  # as torch 2.11 traces a comparison
}
_OUR_LINEARS = (linears, add_adapters)  # which are written into a graph before the other operators are sought
_CASTS = ("to", "type", "type_as", "double", "float", "half", "bfloat16")
RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_SPLITS = ("split", "split_with_sizes", "chunk", "unbind")
_VIEWS = ("getitem", "narrow", "select", "transpose", "permute", "expand", *_SPLITS, *RESHAPES)


def example(node: Node) -> Any:
    """Returns what Dynamo computed for the node. For a tensor it is a fake one, with the real one's shape and dtype."""
    return node.meta.get("example_value")


def is_tensor(value: object) -> bool:
    return isinstance(value, Node) and isinstance(example(value), Tensor)


def depends_on_data(node: Node) -> bool:
    """Returns whether a number, or a tensor's size, is known only when the graph runs. Comparing one raises."""
    return bool(free_unbacked_symbols(example(node)))


def traced_value(number: int | torch.SymInt) -> int | None:
    """Returns what a size or a stride was in the traced call, with no guard on it. It is None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


def same_size(first: int, second: int) -> bool:
    """Returns whether two sizes that the graph broadcasts together are equal in every call.

    Unlike `==`, it adds no guard.

    If neither was 1 in the traced call, then the broadcast itself has guarded that they are equal.
    """
    if statically_known_true(first == second):
        return True
    return traced_value(first) == traced_value(second) and traced_value(first) not in (None, 1)


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(map(same_size, first, second))


def constant(value: object) -> int | None:
    """Returns an integer that is the same in every call, and None for anything else."""
    number = example(value) if isinstance(value, Node) else value
    if isinstance(number, torch.SymInt):
        traced = traced_value(number)
        return traced if traced is not None and statically_known_true(number == traced) else None
    return number if type(number) is int else None


def fix(size: int | torch.SymInt) -> int:
    """Returns the size's traced value, and adds the guard that makes it a constant."""
    return int(size)


def are_surely_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compares sizes that nothing in the graph has made equal."""
    if len(first) != len(second):
        return False
    return all(statically_known_true(one == other) for one, other in zip(first, second, strict=True))


def lies_in_order(tensor: Tensor, order: Sequence[int]) -> bool:
    """Returns whether it is dense, with its dimensions in that order in memory.

    Tracing has fixed that, so it adds no guard.
    """
    expected_stride = 1
    for dim in reversed(order):
        size, stride = tensor.shape[dim], traced_value(tensor.stride()[dim])
        traced_size = traced_value(size)
        if traced_size is None or not (statically_known_true(size == 1) or stride == expected_stride):
            return False
        expected_stride *= max(traced_size, 1)
    return True


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Returns its dimensions from the outermost in memory to the innermost, or None if it is not dense."""
    order = tuple(sorted(range(tensor.dim()), key=lambda dim: -(traced_value(tensor.stride()[dim]) or 0)))
    return order if lies_in_order(tensor, order) else None


def name_of(value: object) -> str | None:
    """Returns one name for an operator, a method and a torch function, or None for anything else."""
    if not isinstance(value, Node):
        return None
    if value.target in _OUR_LINEARS:
        name = value.target.__name__
    elif value.op == "call_method":
        name = str(value.target)
    elif value.op == "call_function" and getattr(value.target, "__module__", None) in _KNOWN_MODULES:
        name = getattr(value.target, "__name__", "")
    else:
        return None
    return _SYNONYMS.get(name, name)


def arguments(node: Node, name: str, *parameters: str) -> dict[str, Any] | None:
    """Returns the arguments if the node calls `name`, and passes none that is not listed, such as `alpha`."""
    if name_of(node) != name or len(node.args) > len(parameters) or not set(node.kwargs) <= set(parameters):
        return None
    return dict(zip(parameters, node.args, strict=False)) | dict(node.kwargs)


def either_order(node: Node, name: str) -> list[tuple[Any, Any]]:
    """Returns both orders of the operands, if the node is that commutative operation."""
    given = arguments(node, name, "input", "other")
    if given is None or len(given) != 2:
        return []
    return [(given["input"], given["other"]), (given["other"], given["input"])]


def tensor_pairs(node: Node, name: str) -> list[tuple[Node, Node]]:
    return [(left, right) for left, right in either_order(node, name) if is_tensor(left) and is_tensor(right)]


def cast_input(node: Node, dtypes: Sequence[torch.dtype] = FLOATS) -> Node | None:
    """Returns what the node casts, if it does no more than go from one of those dtypes to another."""
    if name_of(node) not in _CASTS or not node.args or not set(node.kwargs) <= {"dtype", "device"}:
        return None
    source: Any = node.args[0]
    has_flags = any(isinstance(argument, bool) for argument in node.args)  # `non_blocking` or `copy`
    if has_flags or not (is_tensor(node) and is_tensor(source)):
        return None
    before, after = example(source), example(node)
    return source if before.dtype in dtypes and after.dtype in dtypes and before.device == after.device else None


def widened_input(node: Node) -> Node | None:
    """Returns what the node casts to float32, which loses nothing."""
    return cast_input(node) if is_tensor(node) and example(node).dtype == torch.float32 else None


def _is_basic_index(index: object) -> bool:
    """A list or a tensor is not basic, since it may repeat or reorder the elements of a row."""
    parts = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(part, (list, tuple, range)) or is_tensor(part) for part in parts)


def view_input(node: Node) -> Node | None:
    """Returns what the node picks elements from, if it does no more than that.

    A split counts, and so does taking a piece.
    """
    if name_of(node) not in _VIEWS or not node.args or not isinstance(node.args[0], Node):
        return None
    options = node.args[1:]
    if name_of(node) == "view" and (node.kwargs or isinstance(options[0], torch.dtype)):
        return None
    if name_of(node) == "getitem" and not _is_basic_index(options[0]):
        return None
    return node.args[0]


def copy_input(node: Node) -> Node | None:
    """Returns the tensor whose values the node repeats, perhaps in another layout."""
    is_copy = name_of(node) in ("contiguous", "clone") and len(node.args) == 1
    return node.args[0] if is_copy and isinstance(node.args[0], Node) else None


def dimension(given: object, rank: int) -> int | None:
    """Returns a constant `dim` argument, counted from the front."""
    dim = constant(given)
    return None if dim is None else dim % rank


def is_shape_query(node: Node) -> bool:
    """Returns whether the node reads a tensor's sizes, or computes with sizes."""
    return (
        node.op != "placeholder" and isinstance(example(node), (torch.Size, torch.SymInt)) and not depends_on_data(node)
    )


def full_index(index: object, rank: int) -> list[Any]:
    """Returns the parts of an index, with a whole slice for each dimension that it leaves out."""
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    named = sum(part is not None and part is not ... for part in parts)
    return [*parts[:at], *[slice(None)] * (rank - named), *parts[at + 1 :]]


def is_only_for(node: Node, going: set[Node]) -> bool:
    """Returns whether the node is one of those, or only reads sizes for them, and so goes with them."""
    return node in going or (is_shape_query(node) and all(is_only_for(user, going) for user in node.users))
