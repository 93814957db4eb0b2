"""The peer `zentorch`, over a stand-in for its operator, which takes only a contiguous matrix."""

import importlib.machinery
import importlib.util
import sys

import pytest
import torch
from fused_ops_autotune.benchmarking import operators
from fused_ops_autotune.cases import zen_operators
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.cases.modulation import row_case
from fused_ops_autotune.cases.norm_rope import rope_case

CPU = torch.device("cpu")
CASES = [
    row_case("ada_rms_norm", "", (2, 8, 64), "float32", x="float32 transposed"),
    row_case("gated_residual_ada_rms_norm", "", (2, 8, 64), "float32", weight="float32"),
    rope_case("", (2, 8, 3, 16), "float32", x="packed"),
]


@pytest.fixture
def install(monkeypatch):
    library = torch.library.Library("zentorch", "FRAGMENT")
    library.define("zentorch_rms_norm(Tensor input, Tensor weight, float epsilon) -> Tensor")
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("zentorch", None))
    monkeypatch.setitem(sys.modules, "zentorch", module)
    yield lambda kernel: library.impl("zentorch_rms_norm", kernel, "CPU")
    library._destroy()
    zen_operators._check_that_it_computes.cache_clear()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_computes_what_we_do_in_forward_only(install, case):
    inputs = []

    def kernel(x, weight, epsilon):
        inputs.append(x)
        return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight

    install(kernel)
    trial = build(case, CPU)
    torch.testing.assert_close(trial.peers()["zentorch"]()(), trial.run())
    assert (inputs[-1].dim(), inputs[-1].numel(), inputs[-1].is_contiguous()) == (2, case.elements, True)
    assert "zentorch" not in build(case.having("backward"), CPU).peers()


def test_it_is_not_timed_where_it_writes_nothing(install):
    install(lambda x, weight, epsilon: torch.zeros_like(x))
    trials = [build(CASES[0], CPU)]
    working, causes = operators.working_peers(["eager", "zentorch"], lambda name: operators.peer_runs(trials, name))
    assert (list(working), "wrong results" in causes["zentorch"]) == (["eager"], True)
