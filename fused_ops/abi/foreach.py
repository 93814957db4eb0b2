"""The tags of the elementwise kernel, and of the one that finishes each tensor's norm."""

SCALAR_INDEX = 0  # where the entry's scalar is
READS_FIRST = 1  # 0 if the entry's first tensor is new, and so counts as zeros

NORM_INDEX = 0  # where the entry's norm goes
