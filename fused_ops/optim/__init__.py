"""Optimizers whose whole step is a few kernel launches."""

from typing import TYPE_CHECKING

from fused_ops.optim._accumulating import AccumulatingAdam
from fused_ops.optim._adafactor import Adafactor
from fused_ops.optim._adam import Adam, AdamW, AdamW8bit
from fused_ops.optim._engine import SharedOptions
from fused_ops.optim._lion import Lion

if TYPE_CHECKING:
    from torch.distributed.checkpoint import LoadPlanner

__all__ = ["AccumulatingAdam", "Adafactor", "Adam", "AdamW", "AdamW8bit", "Lion", "SharedOptions", "load_planner"]


def load_planner(allow_partial_load: bool = False) -> "LoadPlanner":
    """Returns a planner for `torch.distributed.checkpoint.load` that reads optimizer state in its saved form.

    The default planner fills in only the tensors that the optimizer already has. This one also reads float moments for
    an 8-bit optimizer, 8-bit moments for a float one, and the sums that an `AccumulatingAdam` held.

    Args:
        allow_partial_load: Accept a checkpoint that lacks some keys, as one of torch's optimizer lacks our options.
    """
    from fused_ops.optim._planner import MatchingPlanner  # importing torch's planner takes about a second

    return MatchingPlanner(allow_partial_load=allow_partial_load)
