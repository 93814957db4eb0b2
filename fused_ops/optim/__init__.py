"""Optimizers whose whole step is a few kernel launches."""

from fused_ops.optim._accumulating import AccumulatingAdam
from fused_ops.optim._adam import Adam, AdamW, AdamW8bit

__all__ = ["AccumulatingAdam", "Adam", "AdamW", "AdamW8bit"]
