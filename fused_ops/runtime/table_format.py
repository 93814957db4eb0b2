"""The layout of the device tables, shared by the host code that writes them and the kernels that read them.

A tensor table is int64. For n entries it holds the number of each entry's first chunk (n values), then n rows
with the fields below. An entry is one position of the lists: a parameter with its gradient and state, say.
"""

import enum

NUMEL = 0
ALIGNED = 1  # 1 if every tensor of the entry starts on a 16-byte boundary
PRESENT = 2  # bit i is set if list i has a tensor for this entry
TAGS = 3  # three integers, whose meaning is the operator's
ADDRESSES = 6  # one for each list

# float32 cannot count past the limit, and the rounding noise must go on changing. So a count there goes back a little.
STEP_LIMIT = 2.0**24
STEP_RESTART = STEP_LIMIT - 2.0**20


class Setting(enum.IntEnum):
    """Columns of Adam's two tables, one float32 and one int64, which have a row for each parameter group."""

    # Floats. For these four, a non-zero integer is the address of a float32 tensor that is read instead.
    LR = 0
    RATE1 = 1  # 1 - beta1, formed in double precision
    RATE2 = 2
    EMA_RATE = 3
    # Floats
    EPS = 4
    DECAY = 5  # decoupled weight decay
    L2 = 6  # weight decay added to the gradient
    SIGN = 7  # -1 to maximize
    # Integers
    STOCHASTIC = 8
    SEED = 9
