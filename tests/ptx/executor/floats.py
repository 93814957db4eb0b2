"""Floats are computed in float64 and rounded once, which is exact for +, -, *, / and sqrt of narrower types."""

from typing import NamedTuple

import numpy as np


class Format(NamedTuple):
    precision: int
    least_exponent: int
    greatest_exponent: int

    @property
    def largest(self):
        return 2.0**self.greatest_exponent * (2 - 2.0 ** (1 - self.precision))


FORMATS = {
    "f32": Format(precision=24, least_exponent=-126, greatest_exponent=127),
    "bf16": Format(precision=8, least_exponent=-126, greatest_exponent=127),
    "f16": Format(precision=11, least_exponent=-14, greatest_exponent=15),
}
TO_INTEGER = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}  # by PTX's name for the direction


def _without_subnormals(value):
    return np.where(np.abs(value) < 2.0**-126, value * 0, value)


def decode(bits, kind, flush=False):
    """Converts bits to float64."""
    if kind == "bf16":
        bits = bits.astype(np.uint32) << 16
    value = bits.view(f"float{8 * bits.itemsize}").astype(np.float64)
    return _without_subnormals(value) if flush else value


def _rounded(value, form, direction):
    _, exponent = np.frexp(value)
    spacing = np.ldexp(1.0, np.maximum(exponent - 1, form.least_exponent) + 1 - form.precision)
    rounded = TO_INTEGER[direction](value / spacing) * spacing
    # A finite value that is rounded toward zero does not overflow.
    least = -form.largest if direction in ("rz", "rp") else -np.inf
    greatest = form.largest if direction in ("rz", "rm") else np.inf
    return np.where(np.isinf(value), value, np.clip(rounded, least, greatest))


def encode(value, kind, direction="rn", flush=False):
    """Converts float64 to bits."""
    if kind == "f64":
        return value.view(np.uint64)
    if kind == "bf16" or direction != "rn":  # which numpy's own casts cannot do
        value = _rounded(value, FORMATS[kind], direction)
    narrow = value.astype(np.float16 if kind == "f16" else np.float32)
    if flush:
        narrow = _without_subnormals(narrow)
    bits = narrow.view(f"uint{8 * narrow.itemsize}")
    if kind == "bf16":
        bits = (bits >> 16).astype(np.uint16)
    is_nan = np.isnan(value)
    if is_nan.any():  # a GPU has one NaN, with every bit but the sign set
        bits = np.where(is_nan, bits.dtype.type(np.iinfo(bits.dtype).max >> 1), bits)
    return bits


def fma(left, right, addend):
    """Rounds to odd, so that a second rounding gives what a single one would. The product is exact."""
    product = left * right
    total = product + addend
    kept_addend = total - product
    lost = (product - (total - kept_addend)) + (addend - kept_addend)
    is_inexact_and_even = (np.abs(lost) > 0) & (total.view(np.uint64) & 1 == 0)
    if not is_inexact_and_even.any():
        return total
    return np.where(is_inexact_and_even, np.nextafter(total, np.copysign(np.inf, lost)), total)
