"""What the kernels of every optimizer step read, beside the manifest."""

import enum

import torch

STEP_DTYPES = (torch.float32, torch.int64)
# float32 cannot count past the limit, and the rounding noise must go on changing. So a count there goes back a little.
STEP_LIMIT = 2.0**24
STEP_RESTART = STEP_LIMIT - 2.0**20


class Tag(enum.IntEnum):
    GROUP = 0
    OFFSET = 1  # of the entry's first element in the unsharded parameter
    NUMBER = 2  # of the entry in the lists, where its norm is


class Column(enum.IntEnum):
    """Names the columns of two arrays, one float32 and one int64, which have a row for each parameter group.

    A setting is in the floats, unless its integer is not zero: that is the address of a float32 tensor to read instead.
    For a decay, the floats hold 1 - decay, formed in double precision.
    """

    LR = 0
    WEIGHT_DECAY = 1  # decoupled
    L2 = 2  # weight decay that is added to the gradient
    SIGN = 3  # -1 to maximize
    EMA_DECAY = 4
    MAX_TENSOR_NORM = 5
    # These two are integers.
    STOCHASTIC = 6
    SEED = 7
    OWN = 8  # the first of the rule's own settings, which follow in the order that it declares


ROW_LENGTH = Column.OWN + 8
