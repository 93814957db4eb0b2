"""Every operator beside its peers, by wall clock. A CPU gets one workload of each, without the slowest peers."""

import itertools

import pytest
import torch
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking.operators import peer_runs, slow_peers
from fused_ops_autotune.cases import sizing, workloads
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.timing import rotation

ON_CPU = machine.device().type == "cpu"
WORKLOAD_OF = {"norm_rope": "flux1", "gated_activation": "z-image", "gelu_tanh": "flux1", "dequantize": "flux1"}
CASES = workloads.select()
if ON_CPU:
    chosen = [
        case for case in CASES if case.workload == WORKLOAD_OF.get(case.op, "ltx" if "rms" in case.op else "dit-xl")
    ]
    CASES = sizing.sized_for_machine(chosen)


def contenders():
    for case in CASES:
        for name in ["fused_ops", *build(sizing.scaled_down(case), machine.device()).peers()]:
            if not (ON_CPU and name in slow_peers(case.op)):
                marks = [pytest.mark.only_timed] if name.startswith("compile") else []
                yield pytest.param(case, name, id=f"{case}: {name}", marks=marks)


@pytest.fixture(scope="module")
def trials(request, clock):
    """A case's contenders share them, since making them takes longer than timing them."""
    return rotation(request.param, clock.device)


@pytest.mark.parametrize(("trials", "name"), list(contenders()), indirect=["trials"])
def test_operator(benchmark, clock, trials, name):
    if name == "fused_ops":
        assert all(verdict.passed for verdict in trials[0].verdicts())
    runs = [trial.run for trial in trials] if name == "fused_ops" else peer_runs(trials, name)
    turns = itertools.cycle(runs)

    def call():
        next(turns)()
        clock.synchronize()

    benchmark.group = str(trials[0].case)
    benchmark.name = name
    benchmark.extra_info["bytes"] = trials[0].bytes_moved
    benchmark.pedantic(call, rounds=5 if ON_CPU else 30, warmup_rounds=len(runs))
    torch.compiler.reset()  # or later cases would meet the limit on recompilations, and run eagerly
