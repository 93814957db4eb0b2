"""FUSED_OPS_RECORD=FILE: notes the calls that a program makes, for `fused-ops tune --shapes FILE`."""

import os
from pathlib import Path
from typing import Any

from fused_ops.errors import warn_once
from fused_ops.runtime import json_files
from fused_ops.runtime.tiling import power_of_two_above

FORMAT_VERSION = 1


def is_on() -> bool:
    return bool(os.environ.get("FUSED_OPS_RECORD"))


def _likeness(call: Any) -> Any:
    """Calls that differ only a little in batch, sequence or list size share a config, so one of them is enough."""
    if not isinstance(call, dict) or not isinstance(call.get("shape"), list):
        return call
    *counts, last = call["shape"]
    sizes = [*map(power_of_two_above, counts), last if len(counts) == 2 else power_of_two_above(last)]
    return call | {"shape": sizes}


def note(call: dict[str, Any]) -> None:
    """Called when a plan is made. Written at once, since training jobs are often killed rather than ended."""
    path = Path(os.environ["FUSED_OPS_RECORD"]).expanduser()
    try:
        with json_files.locked(path):
            calls = json_files.read(path, FORMAT_VERSION, "calls")["calls"] if path.exists() else []
            if _likeness(call) not in map(_likeness, calls):
                json_files.write(path, {"format_version": FORMAT_VERSION, "calls": [*calls, call]}, "calls")
    except (OSError, ValueError, TypeError) as fault:
        warn_once(f"shapes are not recorded in {path}: {fault}")
