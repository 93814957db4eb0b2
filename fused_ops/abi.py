"""What the list kernels and the host agree on: the role of each list, and the layout of a manifest.

A manifest tells a list kernel where its tensors are. It is int64. For n entries it holds the number of each entry's
first chunk (n values), and then n rows with the fields below. An entry is one position in the lists.
"""

import dataclasses

import torch

from fused_ops.checks import FLOATS

NUMEL = 0
ALIGNED = 1  # 1 if every elementwise tensor of the entry starts on a 16-byte boundary
PRESENT = 2  # bit i is set if list i has a tensor for this entry
TAGS = 3  # three integers, whose meaning is the kernel's
ADDRESSES = 6  # one for each list

OWN_SHAPE = 0  # a value of `Role.elements_per_value`


@dataclasses.dataclass(frozen=True, eq=False)  # by identity, since roles are in the keys of every call
class Role:
    """Declares what one of an operator's lists is. The first list sets each entry's shape and device."""

    name: str = ""
    written: bool = False
    read: bool = True
    dtypes: tuple[torch.dtype, ...] = FLOATS
    same_dtype: bool = False  # as the first list
    optional: bool = False  # only some entries have a tensor in it
    # How many neighbouring elements of the first list share one value. 128 is a tensor with a scale for each block of
    # 128, say. An entry with blocks is walked in logical order, so that no layout changes them. None is one value for
    # the whole entry. With OWN_SHAPE, the tensor is contiguous, and its operator checks its shape.
    elements_per_value: int | None = 1

    @property
    def is_elementwise(self) -> bool:
        return self.elements_per_value == 1

    @property
    def is_blockwise(self) -> bool:
        return self.elements_per_value not in (1, None, OWN_SHAPE)
