"""`fused-ops bench --model`: whole training and inference steps, patched, through our compile backends, and plain."""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import configs, memory, results
from fused_ops_autotune.benchmarking.models import build_model, patched_twin
from fused_ops_autotune.terminal import print_table, say
from fused_ops_autotune.timing import Clock, Timing
from torch import Tensor

import fused_ops

_Model = Callable[..., Sequence[Tensor]]


def saved_bytes(forward: Callable[[], object], excluded: Iterable[Tensor] = ()) -> int:
    """What autograd keeps for backward, with each storage counted once."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    for tensor in excluded:
        storages.pop(id(tensor.untyped_storage()), None)
    return sum(storage.nbytes() for storage in storages.values())


def _train(model: _Model, inputs: dict[str, Any], optimizer: torch.optim.Optimizer) -> None:
    model(**inputs)[0].float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def _infer(model: _Model, inputs: dict[str, Any]) -> None:
    model(**inputs)


def _sides(form: str, plain: torch.nn.Module, patched: torch.nn.Module) -> dict[str, _Model]:
    """Those that are timed in turns. Each is compared with the plain one."""
    if form == "eager":
        return {"plain": plain, "patched": patched}
    torch.compiler.reset()
    if form == "traced":
        return {"plain": plain, "fused_ops_eager": torch.compile(plain, backend="fused_ops_eager")}
    return {
        "plain": torch.compile(plain),
        "patched": torch.compile(patched),
        "fused_ops": torch.compile(plain, backend="fused_ops"),
    }


def _figures(step: Callable[[], None], timing: Timing) -> dict[str, Any]:
    with fused_ops.record_launches() as launches:
        step()
    return {
        "wall_seconds": timing.wall,
        "device_seconds": timing.device,
        "launches": len(launches),
        "configs": configs.timed_configs(launches),
    }


def _print(document: results.Document) -> None:
    rows = []
    unpatched = {result["step"]: result for result in document["results"] if result["side"] == "plain"}
    for fused in [result for result in document["results"] if result["side"] != "plain"]:
        plain = unpatched[fused["step"]]
        times = [f"{result['wall_seconds'] * 1e3:,.2f}" for result in (plain, fused)]
        peaks = [f"{result['peak_bytes'] / 2**20:,.0f}" for result in (plain, fused)]
        rows.append((fused["name"], *times, f"{plain['wall_seconds'] / fused['wall_seconds']:.3g}", *peaks))
    columns = ["step", "plain ms", "fused ms", "speed-up", "plain peak MiB", "fused peak MiB"]
    print_table(results.caption(document), columns, rows)
    saved = document["saved_bytes"]
    say(f"Saved for backward, parameters apart: {saved['plain']:,} bytes plain, {saved['patched']:,} patched.")
    configs.warn_if_untuned(document["results"])


def run(name: str, blocks: int, with_compile: bool, json_path: Path | None) -> None:
    """All sides use torch's fused AdamW, so that only the model is compared. The slow compilations come last."""
    model, inputs = build_model(name, blocks, machine.device(), machine.cpu_work())
    clock = Clock(machine.device())
    document = results.new_document(clock.device, blocks=blocks, saved_bytes={})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    described = {"workload": name, "dtype": "bfloat16", "shape": list(inputs["hidden_states"].shape)}
    configs.warn_if_no_table(clock.device)
    twin = patched_twin(model)
    for side, one in {"plain": model, "patched": twin}.items():
        document["saved_bytes"][side] = saved_bytes(functools.partial(one, **inputs), model.parameters())

    def measure(form: str, kind: str) -> None:
        model.train(kind == "training")
        twin.train(kind == "training")
        take_step = functools.partial(_train, optimizer=optimizer) if kind == "training" else _infer
        steps = {side: functools.partial(take_step, one, inputs) for side, one in _sides(form, model, twin).items()}
        timings = clock.time_in_turns({side: [step] for side, step in steps.items()}, 0.5)
        for side, step in steps.items():
            labels = {"name": f"{form} {kind}, {side}", "step": f"{form} {kind}", "side": side}
            figures = _figures(step, timings[side]) | {
                "peak_bytes": memory.peak_of_step(step, model, inputs, optimizer)
            }
            document["results"].append(labels | {"patched": side == "patched"} | described | figures)

    try:
        for form in ["eager", "traced", "compiled"] if with_compile else ["eager"]:
            for kind in ["training", "inference"]:
                measure(form, kind)
                if json_path is not None:  # each time, so that an interrupted run keeps its results
                    results.save(document, json_path)
    finally:
        if any(result["patched"] for result in document["results"]):
            _print(document)
