"""Benchmark results: as a file, a table and a comparison."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import configs
from fused_ops_autotune.cases.catalog import ROW_NORMS
from fused_ops_autotune.terminal import print_table, say

from fused_ops import ArgumentError
from fused_ops.backends import CPU
from fused_ops.runtime import json_files, scope

FORMAT_VERSION = 1
Document = dict[str, Any]  # a header that differs between kinds of run, and a list of results
_STANDARD_PEERS = ("eager", "compile", "native")


class Times(TypedDict):
    wall_seconds: float
    device_seconds: float | None  # None on a CPU, or if the host could not stay ahead of the device


class Result(Times):
    """An operator's case, as the file has it."""

    name: str
    workload: str
    dtype: str
    shape: list[int]
    accurate: bool
    launches: int
    configs: list[configs.TimedConfig]  # older files lack it
    bytes: int
    share_of_copy: float
    peers: dict[str, Times]
    unavailable_peers: dict[str, str]  # with the cause


def new_document(device: torch.device, **figures: object) -> Document:
    backend = scope.site_for(device).target.backend
    described: Document = {"device": machine.device_name(device), "backend": backend, "versions": machine.versions()}
    described["tuned_entries"] = configs.tuned_entries(device)
    if machine.cpu_work() is machine.CpuWork.REAL:
        described |= {"compiler": CPU.compiler(), "threads": torch.get_num_threads()}
    return {"format_version": FORMAT_VERSION, **described, **figures, "results": []}


def save(document: Document, path: Path) -> None:
    json_files.write(path, document, "results")


def _key(result: Result) -> tuple[str, str, str, str]:
    return result["name"], result["workload"], result["dtype"], "x".join(map(str, result["shape"]))


def seconds_of(figures: Times) -> float:
    return figures["device_seconds"] or figures["wall_seconds"]


def _comparable_seconds(times: Sequence[Times]) -> list[float]:
    """Device times if all have one. A wall time includes the host's, so it is compared only with its like."""
    on_device = [one["device_seconds"] for one in times if one["device_seconds"]]
    return on_device if len(on_device) == len(times) else [one["wall_seconds"] for one in times]


def _speedup_over(ours: Sequence[Result], peer: str) -> float:
    seconds = _comparable_seconds([*ours, *(result["peers"][peer] for result in ours)])
    return sum(seconds[len(ours) :]) / sum(seconds[: len(ours)])


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 1e-12 < value < 1e12


def _result_fault(result: object) -> str | None:
    """Of the fields that a comparison uses."""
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
    except json_files.FileFault as fault:
        raise ArgumentError(f"the results file {path} {fault}") from None
    if not isinstance(document.get("device"), str):
        raise ArgumentError(f"the results file {path} is corrupt: it names no device")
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
    return _speedup_over([result], peer) if peer in result["peers"] else None


def _microseconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1e6:,.1f}"


def _ratios(result: Result, peer: str) -> str | None:
    if peer not in result["peers"]:
        return None
    by_wall = result["peers"][peer]["wall_seconds"] / result["wall_seconds"]
    has_device_time = [bool(times["device_seconds"]) for times in (result, result["peers"][peer])]
    if all(has_device_time):
        return f"{speedup(result, peer):.3g} ({by_wall:.3g})"
    return f"- ({by_wall:.3g})" if any(has_device_time) else f"{by_wall:.3g}"


def _training_ratios(results: list[Result], peer: str) -> list[float]:
    """Forward plus backward, for each case that has both."""
    by_key = {_key(result): result for result in results if peer in result["peers"]}
    backward_keys = {key: (f"{key[0]} backward", *key[1:]) for key in by_key}
    pairs = [(by_key[key], by_key[other]) for key, other in backward_keys.items() if other in by_key]
    return [_speedup_over(pair, peer) for pair in pairs]


def _print_summary(results: list[Result], peer: str) -> None:
    norms = [result for result in results if result["name"].split()[0] in ROW_NORMS]
    forward = [ratio for result in norms if "backward" not in result["name"] and (ratio := speedup(result, peer))]
    for label, ratios in [
        ("Norms, forward", forward),
        ("Norms, forward + backward", _training_ratios(norms, peer)),
        ("All row operators, forward + backward", _training_ratios(results, peer)),
    ]:
        if ratios:
            mean = statistics.geometric_mean(ratios)
            say(f"{label}: {mean:.3g} x {peer} as a geometric mean of {len(ratios)}, and at worst {min(ratios):.3g}")


def print_results(document: Document) -> None:
    results = document["results"]
    peers = list(dict.fromkeys([*_STANDARD_PEERS, *(peer for result in results for peer in result["peers"])]))
    rows = [
        (
            *_key(result),
            _microseconds(result["device_seconds"]),
            _microseconds(result["wall_seconds"]),
            f"{result['bytes'] / seconds_of(result) / 1e9:.4g}",
            f"{result['share_of_copy']:.1%}",
            result["launches"],
            "+".join(configs.sources_of(result)) or None,
            *(_ratios(result, peer) for peer in peers),
            "" if result["accurate"] else "INACCURATE",
        )
        for result in results
    ]
    columns = ["operator", "workload", "dtype", "shape", "device µs", "wall µs", "GB/s", "of copy", "launches"]
    print_table(caption(document), [*columns, "configs", *(f"x {peer}" for peer in peers), ""], rows)
    say(f"Copy bandwidth: {document['copy_bandwidth'] / 1e9:.4g} GB/s. native is torch's fused or foreach operator.")
    say("A ratio above 1 means that fused_ops is faster. On an accelerator it is by device time (by wall clock).")
    timed = [times for result in results for times in (result, *result["peers"].values())]
    if 0 < sum(bool(times["device_seconds"]) for times in timed) < len(timed):
        say("A dash for a device time or ratio: the host could not stay ahead, so the wall clock is used instead.")
    for peer in peers:
        _print_summary(results, peer)
    for peer, cause in {pair for result in results for pair in result["unavailable_peers"].items()}:
        say(f"{peer} could not be timed: {cause}")
    configs.warn_if_untuned(results)


def print_comparison(old: Document, new: Document) -> None:
    before = {_key(result): result for result in old["results"]}
    rows = []
    for result in new["results"]:
        if was := before.pop(_key(result), None):
            times = _comparable_seconds([was, result])
            launches = f"{was['launches']} -> {result['launches']}"
            rows.append((*_key(result), *map(_microseconds, times), f"{times[1] / times[0] - 1:+.1%}", launches))
        else:
            rows.append((*_key(result), None, _microseconds(seconds_of(result)), "new", result["launches"]))
    columns = ["operator", "workload", "dtype", "shape", "old µs", "new µs", "change", "launches"]
    print_table(f"Compared with a run on {old['device']}", columns, rows)
    if before:
        say(f"{len(before)} results of the old run are not in this one.")
    if (old["device"], old.get("backend")) != (new["device"], new["backend"]):
        say("The runs are from different devices or backends, so their times are not comparable.")
