"""Float32 sums whose error does not grow with the number of their terms."""

import triton
import triton.language as tl


@triton.jit
def add(total, lost, term):
    """Returns the new total, and what rounding has lost from it. The next call puts that back, as in Kahan's sum.

    No term may be negative.
    """
    term += lost
    new = total + term
    lost = term - (new - total)
    return new, tl.where(new < float("inf"), lost, 0.0)  # an infinite total must not turn into NaN


@triton.jit
def add_up(partials, count, factor, BLOCK: tl.constexpr):
    """Returns the sum of `count` numbers in memory, each times `factor`."""
    sums = tl.zeros((BLOCK,), tl.float32)
    lost = sums
    for offset in range(0, count, BLOCK):
        lanes = offset + tl.arange(0, BLOCK)
        sums, lost = add(sums, lost, tl.load(partials + lanes, lanes < count, other=0.0) * factor)
    return tl.sum(sums, 0)
