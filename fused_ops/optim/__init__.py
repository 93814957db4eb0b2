"""Optimizers whose whole step is a few kernel launches."""

import sys
from typing import TYPE_CHECKING

from fused_ops.optim.accumulating import AccumulatingAdam
from fused_ops.optim.adafactor.optimizer import Adafactor
from fused_ops.optim.adam.optimizer import Adam, AdamW, AdamW8bit
from fused_ops.optim.base import SharedOptions
from fused_ops.optim.lion import Lion

if TYPE_CHECKING:
    from torch.distributed.checkpoint import LoadPlanner

__all__ = ["AccumulatingAdam", "Adafactor", "Adam", "AdamW", "AdamW8bit", "Lion", "SharedOptions", "load_planner"]

# Optimizers that releases up to 0.3 pickled look for their classes in these modules.
_PICKLED_MODULES = {"_accumulating": AccumulatingAdam, "_adafactor": Adafactor, "_adam": Adam, "_lion": Lion}
sys.modules.update({f"{__name__}.{name}": sys.modules[kind.__module__] for name, kind in _PICKLED_MODULES.items()})


def load_planner(allow_partial_load: bool = False) -> "LoadPlanner":
    """Returns a planner with which `torch.distributed.checkpoint.load` brings all that was saved for our optimizers.

    torch's planner reads only the keys that the optimizer already has. With this one, a distributed checkpoint loads as
    any other does: every option and every key of state arrives, or the load is refused.

    Args:
        allow_partial_load: Accept a checkpoint that has more parameters than the model, or lacks some keys.
    """
    from fused_ops.optim.planner import CheckpointLedPlanner  # importing torch's planner takes about a second

    return CheckpointLedPlanner(allow_partial_load=allow_partial_load)
