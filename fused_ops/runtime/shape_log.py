"""FUSED_OPS_RECORD=FILE: notes the calls that a program makes, for `fused-ops tune --shapes FILE`."""

import os
from pathlib import Path

from fused_ops.errors import warn_once
from fused_ops.runtime import environment, json_files
from fused_ops.sizes import power_of_two_above

FORMAT_VERSION = 1
_record_variable = environment.reader_of("FUSED_OPS_RECORD")


def is_on() -> bool:
    return bool(_record_variable())


def _likeness(call: object) -> dict[str, object]:
    """Calls that differ only a little in batch, sequence or list size share a config, so one of them is enough."""
    shape = call.get("shape") if isinstance(call, dict) else None
    is_shape = isinstance(shape, list) and shape and all(type(size) is int for size in shape)
    if not isinstance(call, dict) or not is_shape:
        raise json_files.FileFault(f"has a call whose shape is {shape!r:.80}; expected a list of integers")
    counts, widths = call["shape"][:2], call["shape"][2:]
    return call | {"shape": [*map(power_of_two_above, counts), *widths]}


def note(call: dict[str, object]) -> None:
    """Notes a call when its plan is made. It writes at once, since training jobs are often killed rather than ended."""
    name = os.environ["FUSED_OPS_RECORD"]
    try:
        path = Path(name).expanduser()
        with json_files.locked(path):
            calls = json_files.read(path, FORMAT_VERSION, "calls")["calls"] if path.exists() else []
            if _likeness(call) not in [_likeness(known) for known in calls]:
                json_files.write(path, {"format_version": FORMAT_VERSION, "calls": [*calls, call]}, "calls")
    except json_files.FileFault as fault:
        warn_once(f"shapes are not recorded: {name} {fault}.")
    except Exception as error:  # whatever is wrong with a side file, the model's call goes on
        warn_once(f"shapes are not recorded in {name}: {error}")
