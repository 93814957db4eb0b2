"""The format of 8-bit moments. Checkpoints hold it, so it can never change.

A block is `SHARED` neighbouring elements. It has three float32 scales, and each element two int8 codes.

The second moment is coded by its float32 bits, which are nearly linear in its logarithm:

    bits(v) = bits(top) - (code + 128) * spacing

The first is coded relative to the second. That ratio is about the step's size, so it is alike across a block even where
the gradients are not. `root` is the largest power of two whose square is at most v, or 2^-64 for a v of zero:

    m = code * abs(code) * unit * root
"""

SHARED = 128
MOST_SPACINGS = 254.999  # from a block's top to its least value: 255, less room for rounding errors
LARGEST_CODE = 127  # of the first moment

# v is raised to a floor, so that one element with no gradient cannot spread its block's codes thin. The floor is far
# below both the block's top and eps squared, so it changes no step by as much as a hundredth.
FLOOR_UNDER_TOP = 2.0**-40
FLOOR_UNDER_EPS_SQUARED = 2.0**-14
# These keep subnormal numbers out of the arithmetic. A GPU's approximate root takes them for zero.
LEAST_SECOND_MOMENT = 2.0**-120
LEAST_UNIT = 2.0**-100

# Of float32: halving the bits and adding this halves the exponent.
HALF_THE_BIAS = 0x1FC00000
EXPONENT = 0x7F800000
TWICE_THE_BIAS = 0x7F000000
