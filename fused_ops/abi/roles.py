"""Declares what each of an operator's lists is: its name, its dtypes, and whether it is written."""

from typing import NamedTuple

import torch

from fused_ops.checks import FLOATS

OWN_SHAPE = 0


class Role(NamedTuple):
    """The first list sets each entry's shape and device."""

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
