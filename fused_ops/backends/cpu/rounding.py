"""Takes the place of `kernels.rounding`, as a backend's libdevice does of Triton's. It gives the same bits.

Two helpers there are written around Ascend's compiler, and have much cheaper forms here.
"""

import triton
import triton.language as tl

from fused_ops.kernels.rounding import (
    _carry_to_even,
    _cut,
    narrow,
    noise_for,
    other_noise,
    rounded,
    scramble,
    upper_noise,
    widen,
)

__all__ = [
    "_carry_to_even",
    "_cut",
    "as_stored",
    "narrow",
    "nearest",
    "noise_for",
    "other_noise",
    "rounded",
    "scramble",
    "upper_noise",
    "widen",
]


@triton.jit
def nearest(value, DTYPE: tl.constexpr):
    return value.to(DTYPE).to(tl.float32)


@triton.jit
def as_stored(value, DTYPE: tl.constexpr, BY_CASTING: tl.constexpr):
    return nearest(value, DTYPE)
