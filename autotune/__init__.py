"""The `fused-ops` command: checking, benchmarks, tuning and offline compilation. Only `tune` is public."""

from fused_ops_autotune.tuning.command import tune

__all__ = ["tune"]
