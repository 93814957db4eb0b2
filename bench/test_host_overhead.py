"""Host time, as dry runs on the CPU. Each figure is a ratio of two times taken in turns."""

import functools
import json
import statistics
import sys
import timeit
from subprocess import check_output

import pytest
import torch

import fused_ops
from fused_ops.runtime import scope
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
    plans = []
    with fused_ops.use_backend("interpreter"), scope.changed(dry_run=True, observer=lambda plan, _: plans.append(plan)):
        fused_ops.modulate(torch.ones(2, 8))
    known = plans[0].configured
    again = functools.partial(look_up, known.kernel, known.problem, known.site)
    assert again() is known
    seconds = statistics.median(timeit.repeat(again, number=1000)) / 1000
    report("microseconds for a config look-up", 1e6 * seconds, "about 1")


IMPORT = """
import json, sys, time, torch, triton
before, start = set(sys.modules), time.perf_counter()
import fused_ops
seconds = time.perf_counter() - start
packages = {name.partition(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names)
print(json.dumps({"seconds": seconds, "packages": sorted(packages)}))
"""


def test_import(report):
    """What makes an import slow is another package, or a part of torch that torch itself leaves for later."""
    runs = [json.loads(check_output([sys.executable, "-c", IMPORT])) for _ in range(3)]
    assert runs[0]["packages"] == ["fused_ops"]
    seconds = statistics.median(run["seconds"] for run in runs)
    report("seconds to import fused_ops after torch and Triton", seconds, "under 0.3")
