"""Runs an attention or a matrix product inside a checkpoint: it offers the result in forward, and reuses it later.

A call that is passed over must still fill the slots of what it saved. Most of that is its arguments, which the
recomputation has made again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.patching.budget import NOT_NEEDED, UNSAFE, Entry, Holder
from fused_ops.patching.checkpointing import Checkpoint, RandomState, Recomputation, running, running_as

_identity = torch_internals.storage_identity


class _Form(NamedTuple):
    """Describes a result that no gradient needs, so that any values will do for it."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool

    def new(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device).requires_grad_(self.requires_grad)


class _View(NamedTuple):
    """Describes a saved tensor that lies in the memory of one of the call's arguments, or is a cast of it."""

    argument: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int  # from the argument's own
    dtype: torch.dtype

    def of(self, arguments: Sequence[Tensor]) -> Tensor:
        source = arguments[self.argument].detach().to(self.dtype)
        return source.as_strided(self.shape, self.strides, source.storage_offset() + self.offset)


class _Kept(NamedTuple):
    leaves: list[Any]  # of the result. Each is a tensor with no graph, a `_Form`, or whatever else it held
    requires_grad: list[bool]
    structure: Any
    saved: list[Tensor | _View]
    random: RandomState | None  # after the call

    @property
    def tensors(self) -> list[Tensor]:
        return [one for one in (*self.leaves, *self.saved) if isinstance(one, Tensor)]


class _Call(NamedTuple):
    site: "Site"
    holders: list[Holder]


def _as_a_view(saved: Tensor, arguments: Sequence[Tensor], is_a_product: bool) -> Tensor | _View:
    storage = _identity(saved)
    for number, argument in enumerate(arguments):
        if _identity(argument) == storage and argument.dtype == saved.dtype:
            offset = saved.storage_offset() - argument.storage_offset()
            return _View(number, saved.shape, saved.stride(), int(offset), saved.dtype)
    if is_a_product and len(arguments) > 1:  # autocast saves the transpose of the weight's cast
        weight = arguments[1].t() if arguments[1].dim() == 2 and arguments[1].is_contiguous() else None
        is_alike = weight is not None and (weight.shape, weight.stride()) == (saved.shape, saved.stride())
        if (
            is_alike
            and not saved.is_contiguous()
            and arguments[1].dtype != saved.dtype
            and arguments[0].is_contiguous()
        ):
            return _View(1, saved.shape, saved.stride(), 0, saved.dtype)
    return saved.detach()


def _bytes_of(tensors: Sequence[Tensor]) -> int:
    return sum({_identity(one): one.untyped_storage().nbytes() for one in tensors}.values())


class Site:
    """Stands for one call of an attention or of a plain linear layer."""

    def __init__(self, function: Callable[..., Any], kind: str, are_needed: Sequence[bool], may_draw: bool) -> None:
        self.function, self._kind, self._are_needed, self._may_draw = function, kind, are_needed, may_draw

    def run(self, *args: Any, **kwargs: Any) -> Any:
        now = running.now
        if now is None or not torch.is_grad_enabled():
            return self.function(*args, **kwargs)
        if isinstance(now, Checkpoint):
            now.calls.append(call := _Call(self, []))
            return self._first(now, call.holders, args, kwargs)
        if not now.expects(self):  # a custom function that got its site after the forward
            return self.function(*args, **kwargs)
        return self._again(now, now.next_call(self).holders, args, kwargs)

    def _work(self, arguments: Sequence[Tensor], result: Tensor) -> int:
        if self._kind == "product":
            return result.numel() * arguments[0].shape[-1]
        keys = arguments[min(1, len(arguments) - 1)]
        return 2 * result.numel() * max(keys.shape[:-1], default=1)

    def _first(self, checkpoint: Checkpoint, holders: list[Holder], args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = [one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)]
        versions = list(map(torch_internals.version_of, arguments)) if self._kind == "attention" else None
        saved: list[Tensor] = []
        checkpoint.saved = saved
        try:
            with running_as(None):  # no dear call inside this one counts
                result = self.function(*args, **kwargs)
        finally:
            checkpoint.saved = None
        leaves, structure = torch_internals.flattened(result)
        results = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not results or not arguments:
            return result
        entry = Entry(self._kind, self._work(arguments, results[0]), 0)
        checkpoint.entries.append(entry)
        if versions is not None and versions != list(map(torch_internals.version_of, arguments)):
            entry.fate = UNSAFE  # passing over the call would leave out its write
            return result
        is_needed = self._are_needed[0]
        if is_needed and not checkpoint.budget.nbytes:
            return result
        if not all(type(one) in (Tensor, torch.nn.Parameter) for one in (*arguments, *results, *saved)):
            entry.fate = UNSAFE  # a subclass may hide its memory, or communicate
            return result
        parts = [_as_a_view(one, arguments, self._kind == "product") for one in saved]
        if is_needed:
            own = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        else:
            own = [_Form(one.shape, one.dtype, one.requires_grad) for one in results]
        random = RandomState.now(results[0].device) if self._may_draw else None
        kept = _Kept(own, [getattr(leaf, "requires_grad", False) for leaf in leaves], structure, parts, random)
        holders.append(_offered(checkpoint, entry, kept))
        return result

    def _again(self, recomputation: Recomputation, holders: list[Holder], args: Any, kwargs: dict[str, Any]) -> Any:
        kept = holders[0].intact_value() if holders else None
        if kept is None:
            with running_as(None):
                return self.function(*args, **kwargs)
        arguments = [one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)]
        for part in kept.saved:
            recomputation.save(part.of(arguments) if isinstance(part, _View) else part)
        if kept.random is not None:
            kept.random.restore()
        leaves = [
            _fresh(leaf, flag, arguments[0].device) for leaf, flag in zip(kept.leaves, kept.requires_grad, strict=True)
        ]
        return torch_internals.unflattened(leaves, kept.structure)


def _fresh(leaf: Any, requires_grad: bool, device: torch.device) -> Any:
    if isinstance(leaf, _Form):
        return leaf.new(device)
    return leaf.detach().requires_grad_(requires_grad) if isinstance(leaf, Tensor) else leaf


def _offered(checkpoint: Checkpoint, entry: Entry, kept: _Kept) -> Holder:
    tensors = kept.tensors
    entry.nbytes, holder = _bytes_of(tensors), Holder(entry, kept, tensors)
    if tensors:
        checkpoint.offer(holder)
    else:
        entry.fate = NOT_NEEDED
    return holder


class LayersSite(Site):
    """Stands for a call of our own linear layers. That takes the known results, and saves the rest itself."""

    def _first(self, checkpoint: Checkpoint, holders: list[Holder], args: Any, kwargs: dict[str, Any]) -> Any:
        results = self.function(*args)
        for result, is_needed in zip(results, self._are_needed, strict=True):
            checkpoint.entries.append(entry := Entry("product", result.numel() * args[0].shape[-1], 0))
            if is_needed and not checkpoint.budget.nbytes:
                holders.append(Holder(entry, None))
                continue
            leaf = result.detach() if is_needed else _Form(result.shape, result.dtype, requires_grad=False)
            holders.append(_offered(checkpoint, entry, _Kept([leaf], [False], None, [], None)))
        return results

    def _again(self, recomputation: Recomputation, holders: list[Holder], args: Any, kwargs: dict[str, Any]) -> Any:
        known = [kept and _fresh(kept.leaves[0], False, args[0].device) for kept in map(Holder.intact_value, holders)]
        return self.function(*args, known=known)
