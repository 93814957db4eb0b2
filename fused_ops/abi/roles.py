"""What each of its lists is to an operator."""

from typing import NamedTuple, get_type_hints

import torch

from fused_ops.checks import FLOATS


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
    # the whole entry.
    elements_per_value: int | None = 1

    @property
    def is_elementwise(self) -> bool:
        return self.elements_per_value == 1

    @property
    def is_blockwise(self) -> bool:
        return self.elements_per_value not in (1, None)


def roles_of(record: type) -> tuple[Role, ...]:
    """Of a record of lists, each of which is `Annotated` with its role."""
    hints = get_type_hints(record, include_extras=True)
    return tuple(hint.__metadata__[0]._replace(name=name) for name, hint in hints.items())
