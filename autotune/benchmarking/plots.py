"""Draws benchmark results."""

import importlib.util
from pathlib import Path

from fused_ops_autotune.benchmarking.results import Document, caption, speedup

from fused_ops import ArgumentError


def check_can_draw(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ArgumentError(f"the plot file is {path}; expected a name that ends in .png, .svg or .pdf")


def draw(document: Document, path: Path) -> None:
    from matplotlib.figure import Figure

    results = sorted(document["results"], key=lambda result: (result["name"], result["dtype"]))
    figure = Figure(figsize=(13, 1.8 + 0.24 * len(results)), layout="constrained")
    bandwidth, speed = figure.subplots(1, 2, sharey=True)
    rows = range(len(results))
    bars = bandwidth.barh(rows, [100 * result["share_of_copy"] for result in results], color="tab:gray")
    bandwidth.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
    bandwidth.set_yticks(rows, [f"{r['name']}, {r['dtype']}: {r['workload']}" for r in results], fontsize=8)
    bandwidth.set(xlabel="share of copy bandwidth, %", ylim=(len(results) - 0.4, -0.6))
    bandwidth.margins(x=0.12)
    peers = dict.fromkeys(peer for result in results for peer in result["peers"])
    for peer, marker in zip(peers, "osD^vP*", strict=False):
        timed = [row for row in rows if peer in results[row]["peers"]]
        speed.scatter([speedup(results[row], peer) for row in timed], timed, label=peer, marker=marker, s=24)
    speed.axvline(1, color="black", linewidth=0.8)
    speed.set(xlabel="speed-up over each peer (above 1, fused_ops is faster)", xscale="log")
    speed.grid(alpha=0.3)
    figure.legend(loc="outside lower right", ncols=max(1, len(peers)))
    figure.suptitle(caption(document), fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
