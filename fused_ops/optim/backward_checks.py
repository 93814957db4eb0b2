"""Refuses, or warns of, the ways in which stepping in backward could differ from `step()`, or save no memory."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fused_ops import torch_internals
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.optim.surroundings import instances_of

SECOND_GRADIENT = (
    "step_in_backward(): a parameter of shape {} got a second gradient, but its first has been taken for the step. Put "
    "only the last backward() inside the block, and use use_reentrant=False for activation checkpointing."
)
_GIVE_NUMBERS = ("item", "tolist", "numpy", "__float__", "__int__", "__bool__")
_COPY_A_DTYPE = ("to", "type_as")


def refuse_unreduced_gradients(params: Sequence[Tensor], gradients_are_final: bool) -> None:
    """DDP leaves no mark on a parameter, so with several ranks any plain one may be under it."""
    shards.refuse_fsdp1(params, "step_in_backward()", "A gradient arrives before it has been reduced across the ranks")
    if shards.world_size() <= 1 or gradients_are_final:
        return
    if any(param.requires_grad and not shards.is_distributed(param) for param in params):
        raise ArgumentError(
            "step_in_backward() was given plain parameters in a job of several ranks. Under DDP, a gradient arrives "
            "before it has been reduced across the ranks, so the replicas would drift apart. Use FSDP2. If nothing "
            "reduces these gradients, pass gradients_are_final=True."
        )


class _Unreadable:
    """Mixed into a tensor's class, it refuses any call that reads the values."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch_internals.without_subclass_overrides():
            result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        copies_metadata = name.startswith("new_") or (name in _COPY_A_DTYPE and not isinstance(args[0], cls))
        if copies_metadata or func == Tensor.grad.__get__:  # type: ignore[union-attr]
            return result
        if name in _GIVE_NUMBERS or any(isinstance(leaf, Tensor) for leaf in torch_internals.leaves(result)):
            raise RuntimeError(
                "step_in_backward(): backward read a weight that has already been stepped. A checkpointed region may "
                "not read a detached weight, and one that shares a weight needs use_reentrant=False."
            )
        return result


@functools.cache
def _unreadable(kind: type) -> type:
    return type(kind.__name__, (_Unreadable, kind), {})


class SteppedWeights:
    """Autograd notices a change to a tensor that it saved, but not to one that a checkpointed region reads afresh."""

    def __init__(self) -> None:
        self._classes: list[tuple[Tensor, type[Tensor]]] = []

    def refuse_reads(self, params: Sequence[Tensor]) -> None:
        for param in params:
            if not shards.is_distributed(param):  # FSDP2 itself reads those, and gives the model copies
                self._classes.append((param, type(param)))
                param.__class__ = _unreadable(type(param))

    def allow_reads(self) -> None:
        while self._classes:
            param, kind = self._classes.pop()
            param.__class__ = kind


def _nodes_before(losses: Any) -> Iterator[Any]:
    waiting: list[Any] = [loss.grad_fn for loss in torch_internals.leaves(losses) if isinstance(loss, Tensor)]
    seen: set[Any] = {None}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            yield node


def _refuse_a_scaled_loss(nodes: Sequence[Any]) -> None:
    """A scaler marks nothing, so the scalers are sought among all objects.

    A factor is read only if some scaler is in use, since reading one in a checkpointed region runs that region again.
    """
    products = [node for node in nodes if node.name() == "MulBackward0"]
    scalers = instances_of(torch.amp.GradScaler) if products else []
    scales = [scale for scale in map(torch_internals.loss_scale_of, scalers) if scale is not None]
    if any(torch_internals.constant_factor(node) is scale for scale in scales for node in products):
        raise ArgumentError(
            "step_in_backward() was given a loss that a GradScaler has scaled, as under float16 mixed precision. The "
            "scaler would never see the gradients, or unscale them. Use bfloat16, or step()"
        )


class CheckTheGraph(TorchFunctionMode):
    """Looks at the graph that `backward()` is called on, before that runs."""

    sees_only_backward = True  # so a patched block need not show it every call

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__()
        self._sizes = {id(param): param.numel() for param in params if param.requires_grad}
        self._check_eagerly = torch.compiler.disable(self._check)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            self._check_eagerly(args[0])
        return func(*args, **(kwargs or {}))

    def _check(self, losses: Any) -> None:
        nodes = list(_nodes_before(losses))
        _refuse_a_scaled_loss(nodes)
        if any(map(self._gives_most, nodes)):
            warnings.warn(
                "fused_ops: step_in_backward() saves little memory here, since one compiled graph gives most of the "
                "gradients at once. Use regional compilation: compile each block, as compile_repeated_blocks() does.",
                stacklevel=5,
            )

    def _gives_most(self, node: Any) -> bool:
        """A compiled graph's backward is one node, which gives all its gradients at once."""
        if node.name() != "CompiledFunctionBackward":
            return False
        leaves = {id(getattr(before, "variable", None)) for before, _ in node.next_functions}
        return 2 * sum(self._sizes.get(leaf, 0) for leaf in leaves) > sum(self._sizes.values())


class AbsentGradient(Tensor):
    """Stands in for a gradient that has been freed, or has yet to come. Any use but `zero_grad()` is an error.

    Code that clips or measures gradients would pass over a `.grad` of None, and seem to work.
    """

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.zero_.default:
            return args[0]
        if torch_internals.running_autograd_node() is not None:
            raise RuntimeError(SECOND_GRADIENT.format(list(args[0].shape)))
        raise ArgumentError(
            "a gradient was clipped or read inside step_in_backward(), or in a step pre-hook. Each gradient is used "
            "and freed as it arrives, so they never exist together. To clip, pass max_tensor_norm"
        )


def mark_as_absent(params: Iterable[Tensor]) -> None:
    for param in params:
        dtype = getattr(param, "grad_dtype", None) or param.dtype
        param.grad = torch_internals.without_memory(AbsentGradient, param.shape, dtype, param.device)


def unmark_absent(params: Iterable[Tensor]) -> None:
    for param in params:
        if isinstance(param.grad, AbsentGradient):
            param.grad = None


@contextlib.contextmanager
def hiding_gradients(params: Iterable[Tensor]) -> Iterator[None]:
    """Marks the gradients as absent for a while, even the parts that earlier backward passes have left."""
    parts = {param: param.grad for param in params if param.requires_grad}
    mark_as_absent(parts)
    try:
        yield
    finally:
        for param, part in parts.items():
            param.grad = part
