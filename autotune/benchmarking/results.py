"""Benchmark results: their file, the configs that they timed, and the ratios between them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import allocator

from fused_ops import ArgumentError
from fused_ops.backends import CPU
from fused_ops.runtime import json_files, lookup, scope, tuned_tables
from fused_ops.runtime.plans import Launch
from fused_ops.runtime.specs import KERNELS

FORMAT_VERSION = 1
Document = dict[str, Any]  # a header that differs between kinds of run, and a list of results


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


class Times(TypedDict):
    wall_seconds: float
    device_seconds: float | None  # None on a CPU, or if the host could not stay ahead of the device


class Result(Times):
    """Holds an operator's case, as the file has it."""

    name: str
    workload: str
    dtype: str
    shape: list[int]
    accurate: bool
    launches: int
    configs: list[TimedConfig]  # older files lack it
    bytes: int
    share_of_copy: float  # of the ceiling, which on an accelerator is a copy
    fits_cache: bool  # older files lack it
    peers: dict[str, Times]
    unavailable_peers: dict[str, str]  # with the cause


def new_document(device: torch.device, **figures: object) -> Document:
    backend = scope.context_for(device).target.backend
    described: Document = {"device": machine.device_name(device), "backend": backend, "versions": machine.versions()}
    described["tuned_entries"] = tuned_entries(device)
    if machine.cpu_work() is machine.CpuWork.REAL:
        described |= {"compiler": CPU.compiler(), "threads": torch.get_num_threads()}
        described |= allocator.described()
    return {"format_version": FORMAT_VERSION, **described, **figures, "results": []}


def save(document: Document, path: Path) -> None:
    json_files.write(path, document, "results")


def seconds_of(figures: Times) -> float:
    return figures["device_seconds"] or figures["wall_seconds"]


def comparable_seconds(times: Sequence[Times]) -> list[float]:
    """Returns device times if all have one. A wall time includes the host's, so it is compared only with its like."""
    on_device = [one["device_seconds"] for one in times if one["device_seconds"]]
    return on_device if len(on_device) == len(times) else [one["wall_seconds"] for one in times]


def speedup_together(ours: Sequence[Result], peer: str) -> float:
    seconds = comparable_seconds([*ours, *(result["peers"][peer] for result in ours)])
    return sum(seconds[len(ours) :]) / sum(seconds[: len(ours)])


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 1e-12 < value < 1e12


def _result_fault(result: object) -> str | None:
    """Returns what is wrong with the fields that a comparison uses, if anything."""
    if not isinstance(result, dict):
        return f"it is {result!r:.80}; expected an object"
    rules: dict[str, tuple[str, Callable[[Any], bool]]] = {
        **dict.fromkeys(("name", "workload", "dtype"), ("text", lambda value: isinstance(value, str))),
        "shape": ("a list of sizes", lambda value: isinstance(value, list) and all(map(_is_count, value))),
        "launches": ("a count", _is_count),
        "wall_seconds": ("a time above zero", _is_time),
        "device_seconds": ("a time or null", lambda value: not value or _is_time(value)),
    }
    for field, (expected, holds) in rules.items():
        if field not in result:
            return f"it has no {field}"
        if not holds(result[field]):
            return f"its {field} is {result[field]!r:.80}; expected {expected}"
    return None


def load(path: Path) -> Document:
    try:
        document = json_files.read(path, FORMAT_VERSION, "results")
        json_files.field(document, "device", "text", lambda value: isinstance(value, str))
    except json_files.FileFault as fault:
        raise ArgumentError(f"the results file {path} {fault}") from None
    for number, result in enumerate(document["results"], 1):
        if cause := _result_fault(result):
            raise ArgumentError(f"the results file {path} is corrupt at result {number}: {cause}")
    return document


def caption(document: Document) -> str:
    text = f"{document['device']}, {document['backend']} backend"
    if document["backend"] == "interpreter":
        text += ". These are the interpreter's times, at reduced sizes: they say nothing about an accelerator"
    return text


def speedup(result: Result, peer: str) -> float | None:
    return speedup_together([result], peer) if peer in result["peers"] else None
