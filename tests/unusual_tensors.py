"""Tensors whose memory is not what their shape suggests."""

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor


def freed(value):
    value = value.clone()
    value.untyped_storage().resize_(0)
    return value


def shrunk(value):
    """Returns a view that ends one element past its storage."""
    buffer = value.new_zeros(value.numel() + 2)
    view = buffer[2:].view(value.shape).copy_(value)
    buffer.untyped_storage().resize_(buffer.nbytes - value.element_size())
    return view


def negated(value):
    """Returns the same values, over memory of the other sign."""
    return torch._neg_view(-value)


def zero_tensor(like):
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


def wrapped(value):
    """Returns what a functional collective returns."""
    wrapper = AsyncCollectiveTensor(value)
    wrapper.completed = True
    return wrapper


class Opaque(torch.Tensor):
    """This wrapper subclass hands itself on, so that it reaches an operator's implementation."""

    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function.namespace == "fused_ops", function
        with torch.utils._mode_utils.no_dispatch():
            return function(*args, **kwargs or {})
