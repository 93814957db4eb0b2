"""A manifest tells a list kernel where its tensors are.

It is int64. For n entries it holds the number of each entry's first chunk (n values), then n rows with the fields
below. An entry is one position of the lists: a parameter with its gradient and state, say.
"""

NUMEL = 0
ALIGNED = 1  # 1 if every elementwise tensor of the entry starts on a 16-byte boundary
PRESENT = 2  # bit i is set if list i has a tensor for this entry
TAGS = 3  # three integers, whose meaning is the kernel's
ADDRESSES = 6  # one for each list
