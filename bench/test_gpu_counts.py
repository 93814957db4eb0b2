"""Counts from the machine code for an H100 with no tuned table, on every workload. They are not speeds.

Each must meet its target, and be no worse than in gpu_counts.json.
"""

import json
from pathlib import Path

import pytest
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.catalog import FAMILY_OF, covered_by
from fused_ops_autotune.cases.modulation import ROW_NORMS
from fused_ops_autotune.chips import UNTUNED_H100
from fused_ops_autotune.compilers import counts
from fused_ops_autotune.compilers.jobs import jobs_of
from fused_ops_autotune.compilers.pool import Pool

BASELINE = Path(__file__).with_name("gpu_counts.json")
CASES = workloads.select(whole_flux=True)
MORE_IS_BETTER = ("resident_programs", "bytes_ahead")
LESS_IS_BETTER = ("barriers", "extra_traffic")
(FLUX1,) = [case for case in CASES if str(case) == "ada_layer_norm flux1 bfloat16"]


def regressions(figures, baseline):
    fewer = [name for name in MORE_IS_BETTER if figures[name] < baseline[name]]
    return fewer + [name for name in LESS_IS_BETTER if figures[name] > baseline[name]]


@pytest.fixture(scope="module")
def compiled():
    """Maps each case to the plan, outcome and figures of each launch that streams its tensors."""
    found = {case: [] for case in CASES}
    with Pool() as compilers:
        submitted = [
            (case, plan, compilers.submit(job))
            for case in CASES
            for plan, job in jobs_of(case, UNTUNED_H100)
            if job.read_bytes and plan.kernel in covered_by(case)
        ]
        for case, plan, future in submitted:
            outcome = future.result()
            figures = outcome.figures | counts.residency(plan, outcome)
            found[case].append((plan, outcome, figures | {"extra_traffic": counts.extra_traffic(case, plan)}))
    return found


@pytest.mark.parametrize("case", CASES, ids=str)
def test_targets(case, compiled):
    assert compiled[case]
    for plan, outcome, figures in compiled[case]:
        assert outcome.errors + outcome.slowdowns == []  # no spill, and no load of 2 bytes
        config, kernel = plan.config, plan.report.kernel
        if case.op in (*ROW_NORMS, "norm_rope", "gated_activation", "gelu_tanh") and kernel.endswith("forward"):
            assert figures["resident_programs"] * figures["threads"] >= 512
            assert figures["barriers"] * config.num_warps <= 48
        if FAMILY_OF[case.op].kind == "rows" and kernel.endswith("backward"):
            assert figures["resident_programs"] >= 2 or figures["bytes_ahead"] >= 32 * 1024
            assert figures["barriers"] <= 4 or plan.column_sums is None
            assert figures["extra_traffic"] <= 0.08 or case.elements < FLUX1.elements
        if (case.name, case.dtype) == ("adam stochastic", "bfloat16"):
            assert figures["loop_instructions"] * figures["threads"] / config.tile_elements <= 60


def test_no_count_is_worse(compiled, request):
    measured = {
        f"{case}: {plan.report.kernel}": {name: figures[name] for name in MORE_IS_BETTER + LESS_IS_BETTER}
        for case, launches in compiled.items()
        for plan, _, figures in launches
    }
    if request.config.getoption("--update-baseline"):
        lines = [f"  {json.dumps(name)}: {json.dumps(figures)}" for name, figures in sorted(measured.items())]
        BASELINE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    baseline = json.loads(BASELINE.read_text())
    advice = "if the change is meant: pytest bench/test_gpu_counts.py --update-baseline"
    assert measured.keys() == baseline.keys(), advice
    worse = {name: names for name, figures in measured.items() if (names := regressions(figures, baseline[name]))}
    assert worse == {}, advice


def test_a_worse_count_is_seen_and_a_better_one_is_not():
    before = {"resident_programs": 2, "bytes_ahead": 100, "barriers": 4, "extra_traffic": 0.05}
    after = {"resident_programs": 1, "bytes_ahead": 99, "barriers": 5, "extra_traffic": 0.06}
    assert regressions(after, before) == list(before)
    assert regressions(before, after) == []
