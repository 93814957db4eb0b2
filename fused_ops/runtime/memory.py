"""The one gate for raw memory. Every tensor whose address reaches a kernel, or that we copy, passes it on every call.

A tensor's shape promises nothing about its memory. Sharding frameworks free a storage and keep the shape, autograd
makes zero tensors with no memory, a negated view holds the other sign, and a wrapper subclass holds other tensors.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.backends.base import Backend
from fused_ops.errors import ArgumentError
from fused_ops.runtime.addresses import address_of, span


def check(name: str, tensor: Tensor, written: bool = False) -> None:
    """Refuses a tensor that neither a kernel nor a copy could safely use."""
    try:
        address, available = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError:
        address, available = None, 0
    is_contiguous = tensor.is_contiguous()
    if address and is_contiguous and tensor.storage_offset() == 0 and tensor.nbytes <= available:
        return  # as most tensors do
    length = tensor.numel() if is_contiguous else span(tensor.shape, tensor.stride())
    if length == 0 or tensor.is_meta:
        return
    itemsize = tensor.element_size()
    offset = tensor.storage_offset() * itemsize
    if address is not None and offset + length * itemsize > available and not torch_internals.is_zero_tensor(tensor):
        raise ArgumentError(f"{name} has shape {list(tensor.shape)}, but its storage has been freed or shrunk")
    if address is None or address == offset:  # the storage starts at null
        if not torch_internals.is_zero_tensor(tensor):
            raise ArgumentError(f"{name} is a {type(tensor).__name__} with no memory of its own; expected a plain one")
        if written:
            raise ArgumentError(f"{name} is written, but it is one of autograd's zero tensors, which cannot change")


def is_lazy(tensor: Tensor) -> bool:
    """Returns whether its memory does not hold its values. A copy's does."""
    return tensor.is_neg() or torch_internals.is_zero_tensor(tensor)


def plain_copy(tensor: Tensor, strides: Sequence[int] | None = None) -> Tensor:
    """Copies to fresh memory.

    torch_npu's `empty_like` would keep a private format, and its format cast relabel the source.
    """
    if strides is None:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    else:
        copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach())


def needs_copy(tensor: Tensor, executor: Backend | None = None) -> bool:
    """`executor` knows its device's formats. A tensor of one element has the same memory in all of them."""
    if is_lazy(tensor):
        return True
    return executor is not None and bool(executor.in_private_formats([tensor]))


def readable(name: str, tensor: Tensor, executor: Backend | None = None) -> Tensor:
    """Returns the tensor, or a copy, such that memory holds its values where its strides say."""
    check(name, tensor)
    return plain_copy(tensor) if needs_copy(tensor, executor) else tensor


class Extent(NamedTuple):
    """Holds what `check` works out from a tensor's metadata."""

    itemsize: int
    span_bytes: int

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> "Extent":
        return cls(dtype.itemsize, span(shape, strides) * dtype.itemsize)


def all_fit(tensors: Sequence[Tensor], extents: Sequence[Extent]) -> bool:
    """Returns whether each tensor lies inside a storage that has memory, as most do, and so passes `check`."""
    try:
        for tensor, (itemsize, span_bytes) in zip(tensors, extents):  # noqa: B905 (a strict one takes longer)
            offset = tensor.storage_offset() * itemsize
            if span_bytes and (tensor.data_ptr() == offset or offset + span_bytes > len(tensor.untyped_storage())):
                return False
    except RuntimeError:
        return False
    return True


def scalar_on(device: torch.device, name: str, tensor: Tensor | None) -> Tensor | None:
    """Returns a one-element tensor as float32 on the device. Only a move to the CPU waits."""
    if tensor is None:
        return None
    if tensor.numel() != 1:
        raise ArgumentError(f"{name} has shape {list(tensor.shape)}; expected one element")
    return readable(name, tensor).detach().to(device, torch.float32, non_blocking=device.type != "cpu")


def parts(tensor: Any) -> list[Tensor]:
    """Returns the tensors that hold its values: itself, or what it wraps.

    There are none while it is traced or transformed. The op that it then goes to checks it, when that runs.
    """
    if torch.compiler.is_dynamo_compiling() or torch_internals.is_wrapped_by_a_transform(tensor):
        return []
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return [] if tensor.is_meta else [tensor]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    inner = [getattr(tensor, name) for name in names]
    return [part for one in inner if isinstance(one, Tensor) for part in parts(one)]


def check_copyable(name: str, tensor: Tensor, written: bool = False) -> None:
    """Call this before torch's operators read or write the tensor.

    They understand wrappers, but trust a freed storage.
    """
    for part in parts(tensor):
        check(name, part, written)


def places_of(tensors: Sequence[Tensor], has_real_addresses: bool) -> bytes:
    """Returns all that `check` reads of a list beside its metadata: its addresses, offsets and storages' sizes.

    A list in the same places passes or fails alike. A zero tensor's storage starts at null, so the first two show it.
    """
    return struct.pack(
        f"{3 * len(tensors)}n",
        *map(Tensor.data_ptr if has_real_addresses else address_of, tensors),
        *map(Tensor.storage_offset, tensors),
        *map(len, map(Tensor.untyped_storage, tensors)),
    )


def screen(places: bytes, itemsizes: np.ndarray, span_bytes: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Does for a long list what `all_fit` does. Returns its addresses, and the indices that still need `check`."""
    columns = np.frombuffer(places, np.intp).reshape(3, -1)
    addresses, offsets, storage_bytes = columns[0], columns[1] * itemsizes, columns[2]
    return addresses, ((addresses == offsets) | (offsets + span_bytes > storage_bytes)).nonzero()[0].tolist()
