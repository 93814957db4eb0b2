"""A copy that Inductor cannot remove, as it would remove `clone`."""

from torch import Tensor

from fused_ops.runtime.registration import register, register_autograd


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


PRIVATE_COPY = register("_private_copy(Tensor tensor) -> Tensor", _copy, _copy)
register_autograd(PRIVATE_COPY, lambda _ctx, gradient: gradient)
