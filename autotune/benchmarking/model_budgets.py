"""`fused-ops bench --model --budgets`: a LoRA step's time against its peak memory, at each `checkpoint_budget`."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import float32_products, memory, models, plots, results
from fused_ops_autotune.terminal import print_table
from torch import nn

import fused_ops

_STREAMS_PER_BLOCK = (0, 1.1, 2.1, 5, math.inf)  # the tenths are for attention's statistics
_TURNS = 5
_BASELINE = "eager, checkpointed"


def _step(model: Callable[..., Any], inputs: dict[str, Any], optimizer: torch.optim.Optimizer) -> None:
    with torch.autocast(machine.device().type, torch.bfloat16):
        out = model(**inputs)[0]
    out.float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def _seconds(step: Callable[[], None]) -> float:
    """A step is long, so each is timed by itself, between two waits for the device."""
    wait = torch.get_device_module(machine.device()).synchronize
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def _bytes_of_a_stream(model: nn.Module, inputs: dict[str, Any], block: str) -> int:
    """Returns the bytes of all the tokens that a block puts out."""
    outputs: list[Any] = []
    hook = model.get_submodule(block).register_forward_hook(lambda _module, _inputs, out: outputs.append(out))
    with hook, torch.no_grad(), torch.autocast(machine.device().type, torch.bfloat16):
        model(**inputs)
    return sum(one.nbytes for one in (outputs[0] if isinstance(outputs[0], tuple) else outputs))


def _sides(model: nn.Module, inputs: dict[str, Any], with_compile: bool) -> dict[str, nn.Module]:
    """Returns copies that share their weights and adapters, by the names of their results."""
    plain: Any = models.twin_of(model)
    plain.disable_gradient_checkpointing()
    patched = models.twin_of(model)
    blocks = fused_ops.patch(patched).blocks
    sides = {_BASELINE: model, "eager": plain, "patch, checkpointed": patched}
    stream = _bytes_of_a_stream(model, inputs, blocks[0])
    for streams in _STREAMS_PER_BLOCK:
        fused_ops.patch(twin := models.twin_of(model), checkpoint_budget=streams * stream * len(blocks))
        sides["no limit" if streams == math.inf else f"{streams:g} streams"] = twin
    for name, one in [("Inductor, checkpointed", model), ("Inductor", plain)] if with_compile else []:
        (twin := models.twin_of(one)).compile()
        sides[name] = twin
    return sides


def _measure(name: str, blocks: int, with_compile: bool) -> list[dict[str, Any]]:
    model, inputs = models.build_model(name, blocks, machine.device(), machine.cpu_work(), is_long=True)
    model = models.with_adapters(model).train()
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-5, fused=True)
    described = {"workload": name, "dtype": "bfloat16", "shape": list(inputs["hidden_states"].shape)}
    steps, peaks = {}, {}
    for side, one in _sides(model, inputs, with_compile).items():
        step = functools.partial(_step, one, inputs, optimizer)
        try:
            step()
            peaks[side], steps[side] = memory.peak_of_step(step, model, inputs, optimizer), step
        except torch.OutOfMemoryError:  # as a long video does with no checkpointing
            optimizer.zero_grad()
    turns = [{side: _seconds(step) for side, step in steps.items()} for _ in range(_TURNS)]
    return [
        described
        | {"name": side, "wall_seconds": statistics.median(turn[side] for turn in turns), "device_seconds": None}
        | {"peak_bytes": peaks[side], "has_a_budget": side.endswith(("streams", "limit"))}
        for side in steps
    ]


def run(name: str, blocks: int, with_compile: bool, json_path: Path | None, plot: Path | None) -> None:
    if plot is not None:
        plots.check_can_draw(plot)
    with float32_products.where_needed(machine.device()) as products:
        document = results.new_document(machine.device(), blocks=blocks, products=products)
        document["results"] = _measure(name, blocks, with_compile)
    baseline = document["results"][0]["wall_seconds"]
    rows = [
        (
            one["name"],
            f"{one['wall_seconds'] * 1e3:,.0f}",
            f"{baseline / one['wall_seconds']:.2f}",
            f"{one['peak_bytes'] / 2**20:,.0f}",
        )
        for one in document["results"]
    ]
    print_table(results.caption(document), ["LoRA step; budget for each block", "ms", "speed-up", "peak MiB"], rows)
    if json_path is not None:
        results.save(document, json_path)
    if plot is not None:
        plots.draw_budgets(document, plot)
