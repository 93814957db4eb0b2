"""Takes the place of `kernels.math` on a CPU, where the activations are limited by their arithmetic."""

import triton
import triton.language as tl

from fused_ops.kernels.math import gaussian, normal_cdf, sigmoid

__all__ = ["gaussian", "normal_cdf", "one_plus_exp", "sigmoid"]

# Adding this rounds to a whole number n, and leaves the exponent of 2^(n - 1) in the last bits.
_TO_EXPONENT = tl.constexpr(1.5 * 2**23 + 126)


@triton.jit
def one_plus_exp(x):
    """Takes e^x as 2^(n - 1) * 2e^r, with a polynomial that is a minimax fit to a relative 1e-7.

    The 1 hides every tiny power, so this needs none of the steps by which `tl.exp` reaches the subnormal numbers.
    """
    x = tl.maximum(x, -30.0, propagate_nan=tl.PropagateNan.ALL)
    x = tl.minimum(x, 89.0, propagate_nan=tl.PropagateNan.ALL)  # whose power is already infinite
    shifted = x * 1.44269502 + _TO_EXPONENT
    n = shifted - _TO_EXPONENT
    r = x + n * -0.693359375 + n * 2.12194440e-4  # the first product is exact
    series = 2.0 + r * (1.9999994 + r * (0.999982953 + r * (0.333352774 + r * (0.0837963223 + r * 0.0165805444))))
    return 1.0 + series * (shifted.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)
