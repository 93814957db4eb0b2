"""The elementwise formulas, chosen by name: Triton-Ascend 3.2 cannot take a jit function as a constexpr."""

import triton
import triton.language as tl


@triton.jit
def compute(first, second, third, scalar, FORMULA: tl.constexpr):
    """The values are float32 or int32."""
    if FORMULA == "accumulate":
        result = first + second
    elif FORMULA == "foreach_addcmul":
        result = first + scalar * (second * third)
    elif FORMULA == "foreach_add":
        result = first + scalar * second
    elif FORMULA == "foreach_mul":
        result = first * scalar
    elif FORMULA == "foreach_addcdiv":
        result = first + scalar * tl.div_rn(second, third)
    elif FORMULA == "foreach_copy":
        result = first
    elif FORMULA == "foreach_lerp":
        # From the nearer end, which is the whole result at a weight of 0 or 1, whatever the other end holds.
        weight = tl.full(first.shape, scalar, tl.float32)  # as a scalar, it would put branches in a CPU's loop
        end = tl.where(weight < 0.5, first, second)
        share = tl.where(weight < 0.5, weight, weight - 1.0)
        result = tl.where(share == 0.0, end, end + share * (second - first))
    return result
