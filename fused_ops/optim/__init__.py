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
    """Returns a planner with which `torch.distributed.checkpoint.load` brings all that was saved for our optimizers.

    torch's planner reads only the keys that the optimizer already has. With this one, a distributed checkpoint loads as
    any other does: every option and every key of state arrives, or the load is refused.

    Args:
        allow_partial_load: Accept a checkpoint that has more parameters than the model, or lacks some keys.
    """
    from fused_ops.optim._planner import CheckpointLedPlanner  # importing torch's planner takes about a second

    return CheckpointLedPlanner(allow_partial_load=allow_partial_load)
