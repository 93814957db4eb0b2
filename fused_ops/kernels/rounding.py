"""Conversions between float32, in which every kernel computes, and the dtypes in memory."""

import triton
import triton.language as tl

# True while the interpreter runs, whose own bfloat16 casts truncate and lose subnormals.
INTERPRETING = tl.constexpr(False)
_GOLDEN_RATIO = tl.constexpr(-0x61C88647)  # its fraction, in 32 bits


@triton.jit
def widen(stored):
    if INTERPRETING and stored.dtype == tl.bfloat16:
        value = (stored.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def narrow(value, DTYPE: tl.constexpr):
    """Rounds to nearest even. ascendnpu-ir 1.0.0's own cast of a scalar would round ties away from zero."""
    if (INTERPRETING or len(value.shape) == 0) and DTYPE == tl.bfloat16:
        bits = nearest(value, DTYPE).to(tl.int32, bitcast=True)
        stored = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        stored = value.to(DTYPE)
    return stored


@triton.jit
def _cut(value, carry, DROPPED: tl.constexpr):
    """Adds `carry` to the low mantissa bits, then clears them."""
    bits = (value.to(tl.int32, bitcast=True) + carry) & -(1 << DROPPED)
    # The carry can turn a NaN into zero or infinity.
    return tl.where(value == value, bits.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def _carry_to_even(value, DROPPED: tl.constexpr):
    return ((value.to(tl.int32, bitcast=True) >> DROPPED) & 1) + ((1 << (DROPPED - 1)) - 1)


@triton.jit
def nearest(value, DTYPE: tl.constexpr):
    """Returns the float32 value that DTYPE would store.

    It avoids two casts, since ascendnpu-ir 1.0.0 deletes such a pair.
    """
    if DTYPE == tl.bfloat16:
        value = _cut(value, _carry_to_even(value, 16), 16)
    elif DTYPE == tl.float16:
        size = tl.abs(value)
        # Beside 0.75, float32 has the spacing of float16's subnormals.
        rounded = tl.where(size < 2.0**-14, (value + 0.75) - 0.75, _cut(value, _carry_to_even(value, 13), 13))
        value = tl.where(size >= 65520.0, value * float("inf"), rounded)
    return value


@triton.jit
def as_stored(value, DTYPE: tl.constexpr, BY_CASTING: tl.constexpr):
    """Rounds as `nearest` does, a value that is about to be stored. Where casts are cheap, it shares the store's."""
    if BY_CASTING and DTYPE != tl.float32:
        # The minimum only turns one NaN into another, and keeps ascendnpu-ir 1.0.0 from deleting the two casts.
        bits = tl.minimum(narrow(value, DTYPE).to(tl.int16, bitcast=True), tl.full((), 0x7FFE, tl.int16))
        value = widen(bits.to(DTYPE, bitcast=True))
    else:
        value = nearest(value, DTYPE)
    return value


@triton.jit
def noise_for(key, index, lanes, salt):
    """Returns 32 bits for each of the elements `index + lanes`. Each is uniform if the scalar `key` is.

    They are the square of a count in steps of the golden ratio. That one product leaves the upper bits of any two
    elements uncorrelated, for a fifth of the work of `scramble`. The float `salt` sets tensors apart.
    """
    count = lanes * _GOLDEN_RATIO + (key + index * _GOLDEN_RATIO) + salt.to(tl.int32, bitcast=True)
    return count * count + scramble(key)


@triton.jit
def other_noise(bits):
    """Returns 16 bits that are independent of the upper ones."""
    return ((bits * 0x2C1B3C6D) >> 16) & 0xFFFF


@triton.jit
def upper_noise(bits, result):
    """Returns 16 bits for `rounded`. They are zero where `result` is NaN, whose carry could make a number of it."""
    return tl.where(result == result, (bits >> 16) & 0xFFFF, 0)


@triton.jit
def rounded(value, noise, stochastic, DTYPE: tl.constexpr):
    """Rounds to bfloat16 by `noise` if the scalar `stochastic` is 1. Otherwise the store will round to nearest."""
    if DTYPE == tl.bfloat16:
        bits = (value.to(tl.int32, bitcast=True) + noise * stochastic) & (-1 - 0xFFFF * stochastic)
        value = bits.to(tl.float32, bitcast=True)
    return value


@triton.jit
def scramble(bits):
    """Mixes 32 bits, with the constants of Chris Wellons' lowbias32. The masks make `>>` an unsigned shift."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x7FEB352D
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * -0x7B935975
    return bits ^ ((bits >> 16) & 0xFFFF)
