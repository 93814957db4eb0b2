"""8-bit AdamW against exact AdamW, and against torchao's and bitsandbytes' where they are installed.

    python bench/compare_8bit.py DIR

Saves 8bit.json and 8bit.png. `fused-ops bench --op adam8` compares their speed.

Step sizes are those of the last 100 of 6,000 steps, on 16,384 elements with random gradients. At step 500, the
gradients of every second element shrink a hundredfold. The loss is that of the example's DiT, as the mean of the last
200 of 1,000 steps on batches of 32.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import runpy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.cases.adam8 import PEERS, peer_optimizer
from matplotlib.figure import Figure
from rich.progress import track

import fused_ops

DEVICE = machine.device()
ELEMENTS, STEPS, FADE_AT, WINDOW = 2**14, 6000, 500, 100
DIT_STEPS, DIT_BATCH, DIT_SEEDS = 1000, 32, 4
EXACT = "float32"

OptimizerKind = Callable[..., torch.optim.Optimizer]


def optimizer_kinds() -> dict[str, OptimizerKind]:
    kinds: dict[str, OptimizerKind] = {EXACT: functools.partial(torch.optim.AdamW, fused=True)}
    kinds["fused_ops"] = fused_ops.optim.AdamW8bit
    return kinds | {name: peer_optimizer(name) for name in PEERS if importlib.util.find_spec(name)}


def step_sizes(kind: OptimizerKind) -> torch.Tensor:
    """Returns the steps' root mean square, by window and element.

    Every second element's gradients shrink a hundredfold.
    """
    generator = torch.Generator().manual_seed(0)
    sizes = 1e-3 * torch.randn(ELEMENTS, generator=generator).exp()
    param = torch.zeros(ELEMENTS, device=DEVICE, requires_grad=True)
    optimizer = kind([param], lr=1e-3, weight_decay=0)
    squares = torch.zeros(STEPS // WINDOW, ELEMENTS, device=DEVICE)
    for step in range(STEPS):
        if step == FADE_AT:
            sizes[::2] /= 100
        param.grad = (sizes * torch.randn(ELEMENTS, generator=generator)).to(DEVICE)
        param.detach().zero_()
        optimizer.step()
        squares[step // WINDOW] += param.detach().square()
    return (squares / WINDOW).sqrt().cpu()


def spread(ratios: torch.Tensor) -> dict[str, list[float]]:
    shares = {"tenth": 0.1, "median": 0.5, "nine_tenths": 0.9}
    return {name: [round(value, 3) for value in ratios.quantile(share, 1).tolist()] for name, share in shares.items()}


def final_loss(kind: OptimizerKind, seed: int) -> float:
    """Returns the mean loss of the example DiT's last 200 steps. A seed sets the weights and the batches."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/train_dit.py"))
    model = example["make_model"](seed)
    losses = example["train"](model, kind(model.parameters(), lr=1e-3), DIT_STEPS, DIT_BATCH, seed)
    return round(statistics.mean(losses[-200:]), 5)


def draw(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(12.5, 3.8), layout="constrained")
    steady, fading, losses = figure.subplots(1, 3)
    steps = range(WINDOW, STEPS + 1, WINDOW)
    for number, (name, result) in enumerate(results.items()):
        color = "black" if name == EXACT else f"C{number - 1}"
        line = "--" if name == "bitsandbytes" else "-"  # or it would hide torchao's
        width = 0.8 if name == EXACT else 1.8
        for axes, ratios in [(steady, result["steady"]), (fading, result["fading"])]:
            axes.plot(steps, ratios["median"], line, color=color, label=name, linewidth=width)
            axes.fill_between(steps, ratios["tenth"], ratios["nine_tenths"], color=color, alpha=0.15, linewidth=0)
        for marker, loss in zip("os^D", result["dit_losses"], strict=True):
            losses.plot(name, loss, marker, color=color)
    for axes, title in [(steady, "Steady gradients"), (fading, f"Gradients that fade at step {FADE_AT}")]:
        axes.set(title=title, xlabel="step", ylabel="step size / float32 AdamW's", ylim=(0, 2))
    steady.legend(title="median, and 10% to 90%", ncols=2, loc="lower center")
    losses.set(title=f"DiT after {DIT_STEPS} steps", xlabel="a marker for each seed", ylabel="loss")
    losses.margins(0.15)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    kinds, results = optimizer_kinds(), {}
    sizes = {name: step_sizes(kind) for name, kind in track(kinds.items(), description="step sizes")}
    for name, kind in kinds.items():
        ratios = sizes[name] / sizes[EXACT]
        results[name] = {"fading": spread(ratios[:, ::2]), "steady": spread(ratios[:, 1::2])}
        results[name]["dit_losses"] = [final_loss(kind, seed) for seed in range(DIT_SEEDS)]
    versions = machine.versions() | {name: importlib.metadata.version(name) for name in PEERS if name in kinds}
    document = {"device": machine.device_name(DEVICE), "versions": versions, "results": results}
    (folder / "8bit.json").write_text(json.dumps(document) + "\n")
    draw(results, folder / "8bit.png")


if __name__ == "__main__":
    main()
