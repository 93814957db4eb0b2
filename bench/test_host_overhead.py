"""Host time, as dry runs on the CPU. Each figure is a ratio of two times taken in turns."""

import functools
import json
import statistics
import sys
import timeit
from subprocess import check_output

import numpy as np
import pytest
import torch

import fused_ops
from fused_ops.runtime import scope
from fused_ops.runtime.lookup import look_up


def ratio(ours, theirs, number, rounds=15, before=lambda: None):
    """`before` runs ahead of each side's turn, outside its time."""
    with fused_ops.use_backend("interpreter"), fused_ops.record_launches(dry_run=True) as launches:
        ours(), theirs()
        assert {launch.backend for launch in launches} == {"interpreter"}
        pairs = [[timeit.timeit(run, before, number=number) for run in (ours, theirs)] for _ in range(rounds)]
    return statistics.median(mine / other for mine, other in pairs)


class Training:
    """Both optimizers have the same tensors, state included: where those lie in the heap changes a time by a tenth."""

    def __init__(self, count):
        self.params = [torch.ones(4, requires_grad=True) for _ in range(count)]
        self.addresses, self._kept = [], []
        self.renew_gradients()
        self.ours, self.theirs = fused_ops.optim.AdamW(self.params), torch.optim.AdamW(self.params, fused=True)
        self.theirs.step()
        self.ours.state = self.theirs.state

    def renew_gradients(self):
        """The old ones go only once the new ones exist, and one stays, or the allocator might repeat its addresses."""
        grads = [torch.ones(4) for _ in self.params]
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad
        self._kept.append(grads[0])
        self.addresses.append(np.array([grad.data_ptr() for grad in grads]))


@pytest.mark.only_timed
def test_optimizer_step(report):
    training = Training(1160)
    figure = ratio(training.ours.step, training.theirs.step, 5, rounds=41)
    report("AdamW.step() on 1,160 tensors / torch's fused", figure, "at most 0.75")


@pytest.mark.only_timed
def test_optimizer_step_with_fresh_gradients(report):
    training, rounds = Training(1160), 401  # the first fifty or so fill the bounded caches
    figure = ratio(training.ours.step, training.theirs.step, 1, rounds, before=training.renew_gradients)
    assert len(np.unique(training.addresses, axis=0)) == 1 + 2 * rounds, "a cache may have known a step's addresses"
    assert np.diff(training.addresses, axis=0).all()
    report("AdamW.step() on 1,160 tensors with fresh gradients / torch's fused", figure, "at most 0.8")


@pytest.mark.only_timed
def test_ten_times_the_tensors(report):
    steps = [Training(count).ours.step for count in (1160, 116)]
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
    known = plans[0]
    again = functools.partial(look_up, known.kernel, known.problem, known.context)
    assert again() is again()
    assert again().config == known.config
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
