"""Prints benchmark results, and what changed since an older run."""

import collections
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fused_ops_autotune.benchmarking.results import (
    Document,
    Result,
    caption,
    comparable_seconds,
    seconds_of,
    speedup,
    speedup_together,
    tuned_entries,
)
from fused_ops_autotune.cases.base import label_of
from fused_ops_autotune.cases.catalog import FAMILY_OF
from fused_ops_autotune.terminal import print_table, say

_STANDARD_PEERS = ("eager", "compile", "native")


def _op(result: Result) -> str:
    return result["name"].partition(" ")[0]


def _key(result: Result) -> tuple[str, str]:
    """Returns its name, and the title of its table."""
    family, shape = FAMILY_OF.get(_op(result)), str(result["shape"])
    if family is not None and len(result["shape"]) == family.rank:  # a file may be from another release
        is_a_list = family.kind == "lists"
        shape = "{:,} tensors, {:,} elements".format(*result["shape"]) if is_a_list else label_of(result["shape"])
    return result["name"], ", ".join(dict.fromkeys([result["workload"], result["dtype"], shape]))


def _microseconds(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return f"{seconds * 1e6:,.0f}" if seconds >= 1e-3 else f"{seconds * 1e6:.1f}"


def _ratios(result: Result, peer: str) -> str | None:
    if peer not in result["peers"]:
        return None
    by_wall = result["peers"][peer]["wall_seconds"] / result["wall_seconds"]
    has_device_time = [bool(times["device_seconds"]) for times in (result, result["peers"][peer])]
    if all(has_device_time):
        return f"{speedup(result, peer):.2f} ({by_wall:.2f})"
    return f"- ({by_wall:.2f})" if any(has_device_time) else f"{by_wall:.2f}"


def _training_ratios(results: Sequence[Result], peer: str) -> list[float]:
    """Returns the ratios of forward plus backward, for each case that has both."""
    by_key = {_key(result): result for result in results if peer in result["peers"]}
    backward_keys = {(name, title): (f"{name} backward", title) for name, title in by_key}
    pairs = [(by_key[key], by_key[other]) for key, other in backward_keys.items() if other in by_key]
    return [speedup_together(pair, peer) for pair in pairs]


def _summary_rows(results: Sequence[Result], peer: str) -> list[tuple[object, ...]]:
    by_headline = collections.defaultdict(list)
    for result in results:
        if headline := FAMILY_OF[_op(result)].headlines.get(_op(result)):
            by_headline[headline].append(result)
    ratios_of = {}
    for headline, own in by_headline.items():
        forwards = [result for result in own if "backward" not in result["name"]]
        ratios_of[f"{headline}, forward"] = [ratio for result in forwards if (ratio := speedup(result, peer))]
        ratios_of[f"{headline}, forward + backward"] = _training_ratios(own, peer)
    lists = [result for result in results if FAMILY_OF[_op(result)].kind == "lists"]
    ratios_of["row operators, forward + backward"] = _training_ratios(results, peer)
    ratios_of["list operators and optimizers"] = [ratio for result in lists if (ratio := speedup(result, peer))]
    return [
        (work, peer, f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}", len(ratios))
        for work, ratios in ratios_of.items()
        if ratios
    ]


def _row(result: Result, peers: Sequence[str]) -> tuple[object, ...]:
    return (
        result["name"],
        *(_ratios(result, peer) for peer in peers),
        _microseconds(result["device_seconds"]),
        _microseconds(result["wall_seconds"]),
        f"{result['bytes'] / seconds_of(result) / 1e9:,.1f}",
        f"{result['share_of_copy']:.0%}" + "*" * result.get("fits_cache", False),
        result["launches"],
    )


def warn_if_no_table(device: torch.device) -> None:
    """Warns before the timing starts, while it is not too late to stop."""
    entries = tuned_entries(device)
    if entries and not any(entries.values()):
        say("UNTUNED: the table for this device has no entries. To tune: `fused-ops tune`.")


def warn_if_untuned(results: Sequence[Mapping[str, Any]]) -> None:
    sources = [{timed["config_source"] for timed in result["configs"]} for result in results]
    if untuned := sum("heuristic" in own for own in sources):
        say(f"UNTUNED: {untuned} of {len(results)} results timed a kernel with its heuristic config.")


def print_unavailable_peers(results: Sequence[Mapping[str, Any]]) -> None:
    for peer, cause in {pair for result in results for pair in result["unavailable_peers"].items()}:
        say(f"{peer} could not be timed: {cause}")


def _print_notes(document: Document) -> None:
    results = document["results"]
    say("\nnative is torch's fused or foreach operator.")
    if document["backend"] == "cpu":
        say("The ceiling is the bandwidth of scaling a buffer in place, timed in turns with each case.")
    else:
        say(f"The ceiling is the bandwidth of a copy: {document['copy_bandwidth'] / 1e9:.4g} GB/s.")
    if any(result.get("fits_cache") for result in results):
        say("* Its data fits the processor's cache, so it does not show the speed of memory.")
    timed = [times for result in results for times in (result, *result["peers"].values())]
    on_device = sum(bool(times["device_seconds"]) for times in timed)
    if on_device:
        say("A ratio is by device time, and in brackets by wall clock.")
    if 0 < on_device < len(timed):
        say("A dash for a device time or ratio: the host could not stay ahead, so the wall clock is used instead.")
    print_unavailable_peers(results)
    warn_if_untuned(results)


def print_results(document: Document) -> None:
    results = document["results"]
    peers = list(dict.fromkeys([*_STANDARD_PEERS, *(peer for result in results for peer in result["peers"])]))
    say(caption(document))
    for result in results:
        if not result["accurate"]:
            say(f"INACCURATE: {' on '.join(_key(result))}")
    summary = [row for peer in peers for row in _summary_rows(results, peer)]
    headings = ["work", "over", "geometric mean", "worst", "cases"]
    print_table("Speed-up. Above 1, fused_ops is faster.", headings, summary)

    tables = collections.defaultdict(list)
    for result in results:
        _, title = _key(result)
        tables[title].append(_row(result, peers))
    headings = ["operator", *(f"x {peer}" for peer in peers), "device µs", "wall µs", "GB/s", "of ceiling", "launches"]
    for title, rows in tables.items():
        print_table(title, headings, rows)
    _print_notes(document)


def print_comparison(old: Document, new: Document) -> None:
    before = {_key(result): result for result in old["results"]}
    tables = collections.defaultdict(list)
    for result in new["results"]:
        name, title = _key(result)
        if was := before.pop((name, title), None):
            times = comparable_seconds([was, result])
            launches = f"{was['launches']} -> {result['launches']}"
            tables[title].append((name, *map(_microseconds, times), f"{times[1] / times[0] - 1:+.1%}", launches))
        else:
            tables[title].append((name, None, _microseconds(seconds_of(result)), "new", str(result["launches"])))
    say(f"\nCompared with a run on {old['device']}:")
    if (old["device"], old.get("backend")) != (new["device"], new["backend"]):
        say("The runs are from different devices or backends, so their times are not comparable.")
    if before:
        say(f"{len(before)} results of the old run are not in this one.")
    for title, rows in tables.items():
        print_table(title, ["operator", "old µs", "new µs", "change", "launches"], rows)
