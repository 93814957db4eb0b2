"""How Adafactor's kernels find their work.

A parameter is a stack of matrices, over its last two dimensions. A matrix has a dimension X and a dimension Y, and a
second moment for each place along each: the `xs` and the `ys`. A vector counts as a stack of 1 x 1 matrices with no ys.
The parameter is cut into pieces, in each of which the matrices are evenly spaced. There are two kinds.

- In a *tiled* piece, Y is the dimension that lies end to end in memory, and a tile is a part of one matrix.
- In a *stacked* piece, each lane has a whole matrix of its own. That suits small ones, and any other order in memory.

A table of pieces is int64, with a row of the fields below for each. Offsets and strides count elements.
"""

import enum


class Piece(enum.IntEnum):
    ENTRY = 0  # its row in the manifest
    XS_LIST = 1  # the columns of the manifest that hold its xs and its ys
    YS_LIST = 2
    HAS_YS = 3
    X = 4  # the matrices' sizes
    Y = 5
    X_STRIDE = 6
    Y_STRIDE = 7
    # Each of the next three groups is for the parameter, the xs and the ys.
    OFFSET = 8
    OUTER_STRIDE = 11  # from one matrix of a tiled piece to the next, or from one run of lanes to the next
    LANE_STRIDE = 14
    LANES = 17  # matrices in a run
    IS_ALIGNED = 18  # whether every row of a tiled piece has, and starts at, a multiple of eight elements
    YS_ARE_ROWS = 19  # whether the matrices are transposed in memory
    FIRST_TERM = 20  # of its parameter's sums of squares: one for each tiled matrix, or for each block of lanes
    # The numbers of its first tasks, in the launches that go over it.
    FIRST_STRIP = 21
    FIRST_BAND = 22
    FIRST_MATRIX = 23
    FIRST_UPDATE = 24


FIELDS = 25


class Own(enum.IntEnum):
    """Names the rule's own settings."""

    BETA1 = 0
    EPS = 1  # added to the gradient's square
    LEAST_RMS = 2
    CLIP_THRESHOLD = 3
    DECAY_RATE = 4
    SCALE_PARAMETER = 5
    RELATIVE_STEP = 6
    WARMUP_INIT = 7
