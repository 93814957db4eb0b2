"""The `fused-ops` command: checking, benchmarks, tuning and offline compilation. Only `tune` is public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fused_ops_autotune.tuning.command import tune

__all__ = ["tune"]


def __getattr__(name: str) -> Any:
    """Imports `tune` on first use. Under `fused-ops run`, the script must be the first to import torch."""
    if name != "tune":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("fused_ops_autotune.tuning.command").tune
