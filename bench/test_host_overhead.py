"""Host time, as dry runs on the CPU. Each figure is a ratio of two times taken in turns."""

import statistics
import sys
import timeit
from subprocess import check_output

import pytest
import torch

import fused_ops
from fused_ops.runtime.lookup import look_up


def ratio(ours, theirs, number, rounds=15):
    with fused_ops.use_backend("interpreter"), fused_ops.record_launches(dry_run=True) as launches:
        ours(), theirs()
        assert {launch.backend for launch in launches} == {"interpreter"}
        pairs = [[timeit.timeit(run, number=number) for run in (ours, theirs)] for _ in range(rounds)]
    return statistics.median(mine / other for mine, other in pairs)


def stepper(kind, count, fresh_gradients=False, **options):
    params = [torch.ones(4, requires_grad=True) for _ in range(count)]
    optimizer = kind(params, **options)

    def step(allocate=fresh_gradients):
        if allocate:
            optimizer.zero_grad()
            for param in params:
                param.grad = torch.ones(4)
        optimizer.step()

    with fused_ops.use_backend("interpreter"), fused_ops.record_launches(dry_run=True):
        step(True)
    return step


@pytest.mark.parametrize("fresh", [False, True])
def test_optimizer_step(report, fresh):
    ours, theirs = stepper(fused_ops.optim.AdamW, 1160, fresh), stepper(torch.optim.AdamW, 1160, fresh, fused=True)
    name = "AdamW.step() on 1,160 tensors / torch's fused" + ", both allocating new gradients" * fresh
    report(name, ratio(ours, theirs, 5), "none" if fresh else "at most 0.75")


def test_ten_times_the_tensors(report):
    steps = [stepper(fused_ops.optim.AdamW, count) for count in (1160, 116)]
    report("AdamW.step() on 1,160 tensors / on 116", ratio(*steps, 5), "at most 11")


def test_ada_layer_norm(report):
    x, scale, shift = torch.randn(2, 4, 64), torch.randn(2, 64), torch.randn(2, 64)

    def eager():
        return torch.nn.functional.layer_norm(x, (64,)) * (1 + scale[:, None]) + shift[:, None]

    report(
        "ada_layer_norm / the eager expression",
        ratio(lambda: fused_ops.ada_layer_norm(x, scale, shift), eager, 500),
        "at most 1",
    )


def test_config_look_up(report):
    with fused_ops.use_backend("interpreter"), fused_ops.record_launches(dry_run=True) as launches:
        fused_ops.modulate(torch.ones(2, 8))
    problem, site = launches[0]._problem, launches[0]._site
    assert look_up(problem, site)[0] == launches[0].config
    seconds = statistics.median(timeit.repeat(lambda: look_up(problem, site), number=1000)) / 1000
    report("microseconds for a config look-up", 1e6 * seconds, "about 1")


def test_import(report):
    program = "import time, torch, triton; t = time.perf_counter(); import fused_ops; print(time.perf_counter() - t)"
    times = [float(check_output([sys.executable, "-c", program])) for _ in range(3)]
    assert min(times) > 0
    report("seconds to import fused_ops after torch and Triton", statistics.median(times), "under 0.3")
