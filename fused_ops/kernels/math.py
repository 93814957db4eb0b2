"""Functions that are vector code on every backend, and that keep a small relative error in their tails.

`tl.exp` is such a function already. `tl.erf` and a tanh would cancel in `1 + f(x)` for a negative x, so the two
distribution functions here take their places: (1 + tanh(x)) / 2 is `sigmoid(2 * x)`.
"""

import triton
import triton.language as tl


@triton.jit
def one_plus_exp(x):
    """The `cpu` backend has a cheaper form of this sum."""
    return 1.0 + tl.exp(x)


@triton.jit
def sigmoid(x):
    return 1.0 / one_plus_exp(x * -1.0)


@triton.jit
def gaussian(x):
    return tl.exp(x * x * -0.5)


@triton.jit
def normal_cdf(x):
    """Computes (1 + erf(x / sqrt(2))) / 2. The polynomial is a weighted fit, to a relative 2e-7 for |x| up to 14."""
    t = 1.0 / (1.0 + 0.3 * tl.abs(x))
    series = -0.0537416912 + t * (0.206415779 + t * (-0.157238798 + t * 0.0356832526))
    series = 0.119629197 + t * (0.120755506 + t * (0.0999039361 + t * (0.128592745 + t * series)))
    tail = gaussian(x) * t * series
    return tl.where(x < 0, tail, 1.0 - tail)
