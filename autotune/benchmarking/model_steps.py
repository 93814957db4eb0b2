"""`fused-ops bench --model`: whole training and inference steps, patched, through our compile backends, and plain."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import float32_products, memory, report, results
from fused_ops_autotune.benchmarking.models import build_model, twin_of, with_adapters
from fused_ops_autotune.terminal import print_table, say
from fused_ops_autotune.timing import Clock, Timing
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

import fused_ops

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution", "aten::_scaled_dot_product")
_Model = Callable[..., Sequence[Tensor]]
_TURNS = 7  # on a CPU, the outside time of one step can be off by a quarter


def _is_a_product(event: Any) -> bool:
    return event.name.startswith(_PRODUCTS)


def _is_inside_a_product(event: Any) -> bool:
    parent = event.cpu_parent
    return parent is not None and (_is_a_product(parent) or _is_inside_a_product(parent))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Profile(NamedTuple):
    wall: float  # seconds of the whole step
    outside: float  # of its passes. It is wall time on a CPU, and the time of the other kernels on a GPU


def can_profile(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def profiled(passes: Callable[[], object], update: Callable[[], object], device: torch.device) -> Profile:
    """Takes one step, and finds its time outside the matrix products and attention, which hide all else on a CPU."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints every start and stop
    on_a_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_a_gpu]) as profiler:
        of_passes = _seconds(passes)
        if on_a_gpu:
            torch.cuda.synchronize()
    wall, events = of_passes + _seconds(update), profiler.events()
    products = [event for event in events if _is_a_product(event) and not _is_inside_a_product(event)]
    if not on_a_gpu:
        return Profile(wall, of_passes - sum(event.cpu_time_total for event in products) / 1e6)
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    microseconds = sum(one.device_time_total for one in kernels) - sum(one.device_time_total for one in products)
    return Profile(wall, microseconds / 1e6)


class _Work(NamedTuple):
    """Holds a kind of step, and the two models that take it."""

    plain: torch.nn.Module
    patched: torch.nn.Module
    inputs: dict[str, Any]
    optimizer: torch.optim.Optimizer
    trains: bool
    has_autocast: bool = False

    def passes(self, model: _Model) -> None:
        with torch.set_grad_enabled(self.trains):
            with torch.autocast(machine.device().type, torch.bfloat16, enabled=self.has_autocast):
                out = model(**self.inputs)[0]
            if self.trains:
                out.float().square().mean().backward()

    def update(self) -> None:
        if self.trains:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def step(self, model: _Model) -> None:
        self.passes(model)
        self.update()


def _kinds_of_work(model: torch.nn.Module, inputs: dict[str, Any]) -> dict[str, _Work]:
    """All sides use torch's fused AdamW, so that only the model is compared."""

    def training(plain: torch.nn.Module) -> _Work:
        trained = [param for param in plain.parameters() if param.requires_grad]
        fused_ops.patch(patched := twin_of(plain))
        return _Work(plain, patched, inputs, torch.optim.AdamW(trained, lr=1e-5, fused=True), trains=True)

    whole = training(model)
    return {
        "training": whole,
        "inference": whole._replace(trains=False),
        "LoRA": training(with_adapters(model))._replace(has_autocast=True),
        "float8 LoRA": training(with_adapters(model, is_float8=True))._replace(has_autocast=True),
    }


def _sides(form: str, plain: torch.nn.Module, patched: torch.nn.Module) -> dict[str, _Model]:
    """Returns the models that are timed in turns. Each is compared with the plain one."""
    if form == "eager":
        return {"plain": plain, "patched": patched}
    torch.compiler.reset()
    fused_ops.register_backends()
    if form == "traced":
        return {"plain": plain, "fused_ops_eager": torch.compile(plain, backend="fused_ops_eager")}
    return {"plain": torch.compile(plain), "fused_ops": torch.compile(plain, backend="fused_ops")}


def _times(work: _Work, sides: dict[str, _Model], clock: Clock) -> dict[str, dict[str, float | None]]:
    """A CPU's steps take seconds, so there the profiled ones are also the timed ones."""
    profiles: dict[str, list[Profile]] = {side: [] for side in sides}
    for _ in range(_TURNS if can_profile(clock.device) else 0):
        for side, model in sides.items():
            profiles[side].append(profiled(functools.partial(work.passes, model), work.update, clock.device))
    times = {}
    for side, model in sides.items():
        outside = statistics.median(one.outside for one in profiles[side]) if profiles[side] else None
        if clock.device.type == "cpu":
            timing = Timing(statistics.median(one.wall for one in profiles[side]), None)
        else:
            timing = clock.time([functools.partial(work.step, model)], 0.5)
        times[side] = {"wall_seconds": timing.wall, "device_seconds": timing.device, "outside_seconds": outside}
    return times


def _measure(work: _Work, form: str, clock: Clock) -> dict[str, dict[str, Any]]:
    """Returns each side's figures."""
    work.plain.train(work.trains)
    work.patched.train(work.trains)
    sides, figures = _sides(form, work.plain, work.patched), {}
    for side, model in sides.items():
        step = functools.partial(work.step, model)
        step()  # it traces or compiles, and makes the state
        with fused_ops.record_launches() as launches:
            peak = memory.peak_of_step(step, work.plain, work.inputs, work.optimizer if work.trains else None)
        figures[side] = {"launches": len(launches), "configs": results.timed_configs(launches), "peak_bytes": peak}
    return {side: times | figures[side] for side, times in _times(work, sides, clock).items()}


def _print(document: results.Document) -> None:
    rows = []
    unpatched = {result["step"]: result for result in document["results"] if result["side"] == "plain"}
    for result in document["results"]:
        plain, outside = unpatched[result["step"]], result["outside_seconds"]
        whole = f"{result['wall_seconds'] * 1e3:,.1f}", f"{result['wall_seconds'] / plain['wall_seconds']:.2f}"
        rest = (
            (None, None) if outside is None else (f"{outside * 1e3:,.1f}", f"{outside / plain['outside_seconds']:.2f}")
        )
        rows.append((result["name"], *whole, *rest, f"{result['peak_bytes'] / 2**20:,.0f}"))
    print_table(results.caption(document), ["step", "ms", "of plain", "outside ms", "of plain", "peak MiB"], rows)
    say("outside is the time of forward and backward outside matrix products and attention.")
    saved = document["saved_bytes"]
    say(f"Saved for backward, parameters apart: {saved['plain']:,} bytes plain, {saved['patched']:,} patched.")
    report.warn_if_untuned(document["results"])


def run(name: str, blocks: int, with_compile: bool, json_path: Path | None) -> None:
    with float32_products.where_needed(machine.device()) as products:
        _time_steps(name, blocks, products, with_compile, json_path)


def _time_steps(name: str, blocks: int, products: str, with_compile: bool, json_path: Path | None) -> None:
    """The slow compilations come last."""
    model, inputs = build_model(name, blocks, machine.device(), machine.cpu_work())
    clock = Clock(machine.device())
    document = results.new_document(clock.device, blocks=blocks, products=products, saved_bytes={})
    described = {"workload": name, "dtype": "bfloat16", "shape": list(inputs["hidden_states"].shape)}
    report.warn_if_no_table(clock.device)
    kinds = _kinds_of_work(model, inputs)
    for side, one in {"plain": model, "patched": kinds["training"].patched}.items():
        document["saved_bytes"][side] = memory.saved_bytes(functools.partial(one, **inputs), model.parameters())
    try:
        for form in ["eager", "traced", "compiled"] if with_compile else ["eager"]:
            for kind, work in kinds.items():
                for side, figures in _measure(work, form, clock).items():
                    labels = {"name": f"{form} {kind}, {side}", "step": f"{form} {kind}", "side": side}
                    document["results"].append(labels | {"patched": side == "patched"} | described | figures)
                if json_path is not None:  # each time, so that an interrupted run keeps its results
                    results.save(document, json_path)
    finally:
        if document["results"]:
            _print(document)
