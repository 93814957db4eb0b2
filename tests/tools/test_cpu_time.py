"""Timing in turns on a CPU, against a clock that only the contenders move."""

import types

import pytest
import torch
from fused_ops_autotune import timing
from fused_ops_autotune.machine import CpuWork


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("slow_from", range(0, 24, 3))
def test_neither_a_slow_spell_nor_the_last_contender_moves_a_time(monkeypatch, slow_from, quick):
    machine = types.SimpleNamespace(now=0.0, calls=0, last=None)

    def taking(seconds):
        def run():
            machine.now += seconds * (4 if slow_from <= machine.calls < slow_from + 12 else 1)
            machine.now += 10 if machine.last is not run else 0
            machine.calls, machine.last = machine.calls + 1, run

        return run

    clock = timing.Clock.__new__(timing.Clock)
    clock.device = torch.device("cpu")
    monkeypatch.setattr(timing, "cpu_work", lambda: CpuWork.REAL)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: machine.now))
    timings = clock.time_in_turns({"ours": [taking(1)], "peer": [taking(2)]}, 0.05, quick)
    assert timings == {"ours": timing.Timing(1, None), "peer": timing.Timing(2, None)}
