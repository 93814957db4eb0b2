"""What tracing costs: a FLUX's first call, and the host time of a later one, on inputs so small that it is all."""

import copy
import json
import math
import statistics
import subprocess
import sys
import time

import pytest
from fused_ops_autotune.benchmarking import models

import fused_ops


def step_of(model):
    inputs = models.tiny_flux_inputs()
    return lambda: model(**inputs).sample.sum().backward()


def patched(model, **options):
    fused_ops.patch(twin := copy.deepcopy(model), **options)
    return twin


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def ratio(step, other):
    return statistics.median(seconds(step) / seconds(other) for _ in range(9))


def measure():
    eager, ours = step_of(model := models.tiny_flux()), step_of(patched(model))
    with fused_ops.record_fusions() as traced:
        first = seconds(ours) - seconds(eager)
    later = ratio(ours, eager)
    return {"first": first, "later": later, "graphs": traced.graphs}


def test_a_patched_flux(report):
    """It runs in a new process, which has traced nothing. This one builds the kernels first."""
    step_of(patched(models.tiny_flux(num_layers=2, num_single_layers=2)))()
    figures = json.loads(subprocess.run([sys.executable, __file__], capture_output=True, check=True).stdout)
    report("seconds that patch adds to a FLUX's first step", figures["first"], "at most 10")
    report("host time of a later step, over eager's", figures["later"], "at most 1")
    assert figures["graphs"] <= 5  # for 57 blocks


@pytest.mark.only_timed
@pytest.mark.parametrize("has_adapters", [False, True])
def test_a_budget_beside_plain_checkpointing(has_adapters, report):
    model = models.tiny_flux(num_layers=4, num_single_layers=8)
    model = models.with_adapters(model) if has_adapters else model
    model.enable_gradient_checkpointing()
    plain = step_of(patched(model))
    for budget in (0, math.inf):
        ours = step_of(twin := patched(model, checkpoint_budget=budget))
        plain(), ours()
        name = f"host time at a budget of {budget}{' with adapters' * has_adapters}, over plain checkpointing's"
        report(name, ratio(ours, plain), "at most 1.2")
        assert bool(fused_ops.patch(twin).checkpoints.kept) == bool(budget)


if __name__ == "__main__":
    print(json.dumps(measure()))
