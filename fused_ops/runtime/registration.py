"""Registration with torch.library, and the test for when an eager call may go round the dispatcher."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from fused_ops import torch_internals
from fused_ops.errors import ArgumentError
from fused_ops.runtime.version import put_version_in_cache_key

Op = torch_internals.Op

_LIBRARY = torch.library.Library("fused_ops", "DEF")
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
# The last serves every other device, with the torch backend.
_DISPATCH_KEYS = ("CPU", "CUDA", "PrivateUse1", "CompositeExplicitAutograd")


def _refusing_cuda_graphs(fake: Callable[..., object]) -> Callable[..., object]:
    """Inductor traces an op with the settings of its mode in force, and before anything runs."""

    def checked(*arguments: object) -> object:
        is_on_a_gpu = any(getattr(leaf, "is_cuda", False) for leaf in torch_internals.leaves(arguments))
        if is_on_a_gpu and torch_internals.inductor_uses_cuda_graphs():
            raise ArgumentError(
                f"on torch {torch.__version__}, a step or a list operator cannot be compiled with CUDA graphs, as in "
                'the mode "reduce-overhead". Use another mode, or a torch that has torch.Tag.cudagraph_unsafe'
            )
        return fake(*arguments)

    return checked


def _keying_the_cache(fake: Callable[..., object]) -> Callable[..., object]:
    """An op is traced before a cache is searched, and after the user has set any tag of their own."""

    def keyed(*arguments: object) -> object:
        put_version_in_cache_key()
        return fake(*arguments)

    return keyed


def register(
    schema: str, implementation: Callable[..., object], fake: Callable[..., object], uploads: bool = False
) -> Op:
    """Defines an op, and returns its overload. `uploads` says that it keeps uploads on the device between calls."""
    tags = [torch.Tag.pt2_compliant_tag]
    # Inductor's CUDA graphs allow no cached tensor in their memory pool.
    if uploads and hasattr(torch.Tag, "cudagraph_unsafe"):
        tags.append(torch.Tag.cudagraph_unsafe)
    elif uploads:
        fake = _refusing_cuda_graphs(fake)
    name = _LIBRARY.define(schema, tags=tags)
    qualified = f"fused_ops::{name}"
    torch.library.register_kernel(qualified, _DISPATCH_KEYS, implementation, lib=_LIBRARY)
    torch.library.register_fake(qualified, _keying_the_cache(fake), lib=_LIBRARY)
    return getattr(torch.ops.fused_ops, name).default


def register_composite(schema: str, implementation: Callable[..., object]) -> Op:
    """Defines an op that is made of others, and so needs no derivative or fake form of its own."""
    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, implementation, "CompositeImplicitAutograd")
    return getattr(torch.ops.fused_ops, name).default


def register_autograd(op: Op, backward: Callable[..., object], setup: Callable[..., None] | None = None) -> None:
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        if setup is not None:
            setup(ctx, inputs, output)
            _recompute_views_of_inputs()

    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)


def constant(number: float) -> float:
    """Returns the number, for an op's `float` argument. torch.compile then guards on it, and writes it into the graph.

    A symbolic float would be fixed only after Inductor's cache has been searched, and so a graph for one value could
    serve another.
    """
    return math.ldexp(number, 0)


def is_unobserved(tensors: Iterable[object]) -> bool:
    """Returns whether no tracer, mode, transform or subclass needs to see the op, so that its code can be called
    directly.
    """
    return (
        not torch.compiler.is_compiling()
        and _PLAIN_TYPES.issuperset(map(type, tensors))
        and not torch_internals.any_mode_is_active()
    )


def refuse_forward_mode(tensors: Iterable[object]) -> None:
    """A custom op would drop the tangents without a word."""
    if torch_internals.forward_mode_is_active() and any(
        isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise ArgumentError("forward-mode differentiation is not supported")


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def refuse_derivatives(name: str, tensors: Sequence[Tensor]) -> None:
    refuse_forward_mode(tensors)
    if needs_gradient(tensors):
        raise ArgumentError(f"an input requires grad, but {name} is not differentiable; use torch.no_grad()")


# A node is saved after all if one of its users belongs to a later checkpoint.
_LAST_CHECKPOINT = 2**62


def _is_view(node: Node) -> bool:
    if isinstance(node.target, torch_internals.Op):
        return torch_internals.makes_a_view(node.target)
    return node.target is operator.getitem


def _is_view_of_an_input(node: Node) -> bool:
    source = node.args[0] if _is_view(node) else None
    return isinstance(source, Node) and (source.op == "placeholder" or _is_view_of_an_input(source))


def _recompute_views_of_inputs() -> None:
    """Marks the views in the graph that is being traced, if any, to keep autograd's version check on what is saved.

    If a compiled forward saves a view of one of its inputs, Inductor hands autograd a tensor that shares the input's
    memory but not its version counter. A later write to the input then changes the gradients without an error. For
    torch's own ops the view is taken again in backward, so that the input itself is saved. A custom op has to ask.

    It does not stop at the op's own operands, since Inductor may drop a copy that stands between them and a view.
    """
    graph = torch_internals.graph_being_traced()
    if graph is None:
        return
    for node in reversed(graph.nodes):
        if node.meta.get("fused_ops_visited"):
            break
        node.meta["fused_ops_visited"] = True
        if _is_view_of_an_input(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta["ac_graph_id"] = _LAST_CHECKPOINT
