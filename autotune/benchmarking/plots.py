"""Draws benchmark results."""

import collections
import importlib.util
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fused_ops_autotune.benchmarking.results import Document, caption, speedup

from fused_ops import ArgumentError

_PEER_NAMES = {
    "eager": "eager PyTorch",
    "compile": "torch.compile",
    "native": "torch's fused or foreach op",
    "copy": "a plain copy of x",
}
_SPEEDUP_TICKS = (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100)


def check_can_draw(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ArgumentError(f"the plot file is {path}; expected a name that ends in .png, .svg or .pdf")


def _draw_row(axes: Any, row: int, values: Sequence[float], text: str, align: str, **style: Any) -> Any:
    """Draws a dot for each workload, and a marker with its figure for their geometric mean."""
    mean = statistics.geometric_mean(values)
    axes.scatter(values, [row] * len(values), s=10, alpha=0.4, color=style["color"], linewidths=0)
    label = axes.annotate(text.format(mean), (mean, row), (0, 6), textcoords="offset points", ha=align, fontsize=8)
    label.set_bbox({"facecolor": "white", "linewidth": 0, "pad": 0})  # or the line at 1 would strike it through
    return axes.scatter(mean, row, s=36, zorder=3, **style)


def draw(document: Document, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = collections.defaultdict(list)
    for result in document["results"]:
        rows[f"{result['name']}, {result['dtype']}"].append(result)
    figure = Figure(figsize=(10.5, 1.7 + 0.34 * len(rows)), layout="constrained")
    speed, bandwidth = figure.subplots(1, 2, sharey=True, width_ratios=[2.4, 1])
    peers = list(dict.fromkeys(peer for result in document["results"] for peer in result["peers"]))
    legend = {}
    for row, results in enumerate(rows.values()):
        shares = [100 * result["share_of_copy"] for result in results]
        _draw_row(bandwidth, row, shares, "{:.0f}", "center", color="gray")
        ratios = {peer: [ratio for result in results if (ratio := speedup(result, peer))] for peer in peers}
        means = {peer: statistics.geometric_mean(ratios[peer]) for peer in peers if ratios[peer]}
        for peer, mean in means.items():
            number = peers.index(peer)
            style = {"color": f"C{number}", "marker": "osD^vP*"[number % 7]}
            align = "left" if mean == max(means.values()) else "right"  # so that two close figures do not overlap
            legend[_PEER_NAMES.get(peer, peer)] = _draw_row(speed, row, ratios[peer], "{:.2f}", align, **style)

    speed.axvline(1, color="black", linewidth=0.8)
    speed.set(xscale="log", xlabel="speed-up: right of the line, fused_ops is faster", ylim=(len(rows) - 0.5, -0.8))
    speed.margins(x=0.08)
    least, most = speed.get_xlim()
    ticks = [tick for tick in _SPEEDUP_TICKS if least <= tick <= most]
    speed.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    speed.set_yticks(range(len(rows)), list(rows), fontsize=9)
    speed.minorticks_off()
    bandwidth.set(xlabel="% of the memory's ceiling", xlim=(0, 1.1 * max(100, bandwidth.get_xlim()[1])))
    for axes in (speed, bandwidth):
        axes.grid(alpha=0.25)
    workloads = list(dict.fromkeys(result["workload"] for result in document["results"]))
    scope = ", ".join(workloads) if len(workloads) <= 3 else "geometric means, with a dot for each workload"
    figure.suptitle(f"{caption(document)}\n{scope}", fontsize=10, wrap=True)
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(4, len(legend)), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def draw_budgets(document: Document, path: Path) -> None:
    """Draws each step's time against its peak memory. A line joins the budgets."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.add_subplot(xlabel="peak memory, MiB", ylabel="seconds for a LoRA step")
    points = {one["name"]: (one["peak_bytes"] / 2**20, one["wall_seconds"]) for one in document["results"]}
    budgets = [one["name"] for one in document["results"] if one["has_a_budget"]]
    axes.plot(*zip(*(points[name] for name in budgets), strict=True), "o-", label="patch, with a budget for each block")
    # Neighbours are labelled on opposite sides of the line, since small budgets lie close together.
    sides = itertools.cycle([((5, 5), "left"), ((-5, -11), "right")])
    for name, (offset, align) in zip(budgets, sides, strict=False):
        axes.annotate(name, points[name], offset, textcoords="offset points", ha=align, fontsize=8, color="C0")
    for name, point in points.items():
        if name not in budgets:
            axes.plot(*point, "s" if "checkpointed" in name else "^", label=name)
    axes.margins(0.12)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    figure.suptitle(f"{document['results'][0]['workload']}, {caption(document)}", fontsize=9, wrap=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
