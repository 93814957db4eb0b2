"""Finds the objects around an optimizer that it is never told of. Each search takes a tenth of a second or so."""

import gc
import sys
from typing import TypeVar

from fused_ops.ops import shards

_T = TypeVar("_T")


def instances_of(kind: type[_T]) -> list[_T]:
    # Not isinstance, which would run the code of proxies.
    return [one for one in gc.get_objects() if issubclass(type(one), kind)]


def is_one_ranks_part(optimizer: object) -> bool:
    """Returns whether a `ZeroRedundancyOptimizer` has made this optimizer, for some of its parameters."""
    module = sys.modules.get("torch.distributed.optim")
    if module is None or shards.world_size() <= 1:
        return False
    return any(getattr(zero, "optim", None) is optimizer for zero in instances_of(module.ZeroRedundancyOptimizer))
