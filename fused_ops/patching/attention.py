"""Calls torch's attention so that cuDNN's backward reads its gradient rightly.

torch keeps one plan of that backward for each shape and layout of q, k and v. In some releases, 2.11 among them, the
plan also has the strides of the first gradient that it met. FLUX's single blocks give it a slice of a wider tensor, and
its double blocks a whole one. The second then gets wrong gradients, or reads out of bounds.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

_CUDNN_BACKWARD = "ScaledDotProductCudnnAttentionBackward0"


def _attend(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Calls the attention. If cuDNN runs it, backward gets its gradient with the strides of the result."""
    result = function(*args, **kwargs)
    if result.grad_fn is None or result.grad_fn.name() != _CUDNN_BACKWARD:
        return result
    strides = result.stride()

    def laid_out_as_the_result(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
        given, *others = gradients
        if given is None or given.stride() == strides:
            return None
        return given.new_empty_strided(given.shape, strides).copy_(given), *others

    result.grad_fn.register_prehook(laid_out_as_the_result)
    return result


@functools.cache  # A checkpoint knows a call by the identity of its function.
def with_one_gradient_layout(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return functools.wraps(function)(functools.partial(_attend, function))
