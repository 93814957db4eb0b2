"""Which block configs a benchmark timed, so that untuned figures are never taken for tuned ones."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import torch
from fused_ops_autotune.terminal import say

from fused_ops.runtime import lookup, scope, tuned_tables
from fused_ops.runtime.plans import Launch
from fused_ops.runtime.specs import KERNELS


class TimedConfig(TypedDict):
    kernel: str
    config: dict[str, int]
    config_source: str


def timed_configs(launches: Iterable[Launch]) -> list[TimedConfig]:
    """Returns the configs of the kernels that can be tuned, each once."""
    found: list[TimedConfig] = []
    for launch in launches:
        timed = TimedConfig(kernel=launch.kernel, config=launch.config, config_source=launch.config_source)
        if launch.config and KERNELS[launch.kernel].is_tunable and timed not in found:
            found.append(timed)
    return found


def tuned_entries(device: torch.device) -> dict[str, int]:
    """Returns how many entries each table in force has, by source."""
    context = scope.context_for(device)
    if not context.backend.has_kernels:
        return {}
    return {source: len(tuned_tables.load(*table)) for source, table in lookup.tables_for(context).items()}


def warn_if_no_table(device: torch.device) -> None:
    """Warns before the timing starts, while it is not too late to stop."""
    entries = tuned_entries(device)
    if entries and not any(entries.values()):
        say("UNTUNED: the table for this device has no entries. To tune: `fused-ops tune`.")


def warn_if_untuned(results: Sequence[Mapping[str, Any]]) -> None:
    sources = [{timed["config_source"] for timed in result["configs"]} for result in results]
    if untuned := sum("heuristic" in own for own in sources):
        say(f"UNTUNED: {untuned} of {len(results)} results timed a kernel with its heuristic config.")
