"""The elementwise update rules.

A rule has up to three tiles of state, and up to five scalars, which it works out once for each chunk. It gives the
direction of the step: the weights then move against that, by the rule's first scalar. The direction must be NaN
wherever any state is.
"""

import triton
import triton.language as tl

from fused_ops.kernels.steps.shared import OWN, setting


@triton.jit
def _bias_correction(rate, t):
    """Computes 1 - (1 - rate)^t, as -expm1(t * log1p(-rate)). Series stand in where the direct forms would cancel."""
    z = rate / (2.0 - rate)
    zz = z * z
    series = 2.0 * z * (1.0 + zz * (1.0 / 3 + zz * (1.0 / 5 + zz * (1.0 / 7 + zz * (1.0 / 9)))))
    y = t * tl.where(rate < 0.25, series, -tl.log(tl.maximum(1.0 - rate, 1e-30)))
    taylor = 1.0 - y * (1.0 / 8)
    for order in tl.static_range(7, 1, -1):
        taylor = 1.0 - y * (1.0 / order) * taylor
    return tl.where(y < 0.5, y * taylor, 1.0 - tl.exp(-y))


@triton.jit
def _root(value, APPROXIMATE: tl.constexpr):
    """A GPU's approximate root and quotient are within two float32 roundings, and take a fraction of the code."""
    return tl.sqrt(value) if APPROXIMATE else tl.sqrt_rn(value)


@triton.jit
def _quotient(dividend, divisor, APPROXIMATE: tl.constexpr):
    return dividend / divisor if APPROXIMATE else tl.div_rn(dividend, divisor)


@triton.jit
def _adam(g, m, v, v_max, rate1, rate2, eps, v_factor,
          EPS_IN_ROOT: tl.constexpr, AMSGRAD: tl.constexpr, APPROXIMATE: tl.constexpr):
    m = (1.0 - rate1) * m + rate1 * g
    v = (1.0 - rate2) * v + rate2 * g * g
    v_max = tl.maximum(v_max, v, propagate_nan=tl.PropagateNan.ALL) if AMSGRAD else v
    if EPS_IN_ROOT:
        denominator = _root(v_max * v_factor + eps, APPROXIMATE)
    else:
        denominator = _root(v_max, APPROXIMATE) * v_factor + eps
    return _quotient(m, denominator, APPROXIMATE), m, v, v_max


@triton.jit
def _lion(g, m, rate1, rate2):
    blend = (1.0 - rate1) * m + rate1 * g
    # Zero stays zero, and NaN stays NaN.
    return tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend)), (1.0 - rate2) * m + rate2 * g


@triton.jit
def scalars(floats, integers, lr, t, RULE: tl.constexpr):
    """Returns the size of the step, and four more for `direction`. With 8-bit state, the third of those is eps."""
    rate1, rate2 = setting(floats, integers, OWN, True), setting(floats, integers, OWN + 1, True)
    size, eps, v_factor = lr, lr, lr
    if RULE == "adam" or RULE == "adam_eps_in_root":
        size, eps = lr / _bias_correction(rate1, t), setting(floats, integers, OWN + 2)
        v_factor = 1.0 / _bias_correction(rate2, t)
        if RULE == "adam":
            v_factor = tl.sqrt(v_factor)
    return size, rate1, rate2, eps, v_factor


@triton.jit
def direction(g, first, second, third, rate1, rate2, eps, v_factor,
              RULE: tl.constexpr, HAS_THIRD: tl.constexpr, APPROXIMATE: tl.constexpr):
    """Returns the direction, and the new state."""
    if RULE == "adam" or RULE == "adam_eps_in_root":
        way, first, second, third = _adam(g, first, second, third, rate1, rate2, eps, v_factor,
                                          RULE == "adam_eps_in_root", HAS_THIRD, APPROXIMATE)
    elif RULE == "lion":
        way, first = _lion(g, first, rate1, rate2)
    else:
        tl.static_assert(False, "a rule has no branch here")
    return way, first, second, third
