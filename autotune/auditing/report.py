"""Prints what an audit found."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fused_ops_autotune.terminal import print_table, say

Result = dict[str, Any]  # one compilation, as the JSON file has it


class _Figure(NamedTuple):
    key: str
    heading: str
    worst: Callable[[list[Any]], Any]
    text: Callable[[Any], str] = str


_FIGURES = (
    _Figure("registers", "registers", max),
    _Figure("resident_programs", "resident programs", min),
    _Figure("barriers", "barriers", max),
    _Figure("vector_loops", "vector loops", min),
    _Figure("buffer_bytes", "buffer KB", max, lambda size: f"{size / 1024:.0f}"),
    _Figure("double_buffered", "double buffered", min, lambda is_so: "yes" if is_so else "no"),
    _Figure("passes", "passes", max, "{:.0f}".format),
    _Figure("budget", "budget", min, "{:.0f}".format),
    _Figure("full_barriers", "full barriers", max),
    _Figure("burst_bytes", "burst bytes", min),
    _Figure("traffic", "traffic", max, "{:.2f} x".format),
    _Figure("extra_traffic", "extra traffic", max, "+{:.1%}".format),
)


def _worst_figures(results: Sequence[Result]) -> list[str | None]:
    cells: list[str | None] = []
    for figure in _FIGURES:
        values = [result[figure.key] for result in results if figure.key in result]
        cells.append(figure.text(figure.worst(values)) if values else None)
    return cells


def _cases(result: Result) -> str:
    first, *others = result["cases"]
    return f"{first} (and {len(others)} more)" if others else first


def print_results(results: Sequence[Result], tiles: Sequence[str], verbose: bool) -> None:
    for result in results:
        for miss in result["misses"]:
            say(f"MISS: {result['kernel']} on {_cases(result)} {miss}")
    headings = [figure.heading for figure in _FIGURES]
    kernels = collections.defaultdict(list)
    for result, tile in zip(results, tiles, strict=True):
        kernels[result["kernel"]].append(result | {"tile": tile})
    if verbose:
        for kernel, own in kernels.items():
            rows = [(_cases(one), one["tile"], one["config_source"], *_worst_figures([one])) for one in own]
            print_table(kernel, ["case", "tile", "config", *headings], rows)
        return
    summary = [(kernel, *_worst_figures([one for one in own if one["is_workload"]])) for kernel, own in kernels.items()]
    title = "Each kernel's worst figures on the workloads. --verbose has every compilation."
    print_table(title, ["kernel", *headings], [row for row in summary if any(row[1:])])
