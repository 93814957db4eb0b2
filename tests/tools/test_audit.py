import dataclasses
import json
import re

import pytest
import torch
from bad_kernels import compiled, findings
from fused_ops_autotune import auditing
from fused_ops_autotune.chips import CHIPS, UNTUNED_H100, chip
from fused_ops_autotune.compilers.jobs import Outcome
from fused_ops_autotune.compilers.pool import Pool
from support import python

from fused_ops.runtime.specs import KERNELS


@pytest.fixture(scope="module")
def compilers():
    with Pool() as pool:
        yield pool


@pytest.mark.parametrize("workload", ["flux1", "dit-xl"])
def test_real_launches_are_vectorised_and_do_not_spill_on_sm_90(compilers, workload):
    items = auditing.items_for(UNTUNED_H100, workload=workload)
    for item, future in [(item, compilers.submit(item.job)) for item in items]:
        outcome = future.result()
        assert not item.misses(outcome), item.cases[0]
        assert outcome.figures["spilled_bytes"] == 0
        assert outcome.figures["vector_loads"] >= bool(item.job.read_bytes)
    assert sum(bool(item.job.written_bytes) for item in items) >= 12


def test_a_timed_config_is_excused_a_slowdown_but_no_error():
    outcome = Outcome(errors=["an error"], slowdowns=["a slowdown"])
    timed, guessed = (auditing.items_for(chip(name), "modulate", "flux1")[0] for name in ("sm_90", "sm_80"))
    assert (timed.misses(outcome), guessed.misses(outcome)) == (["an error"], ["an error", "a slowdown"])


def test_a_norm_with_weight_and_bias_does_not_spill_on_sm_100(compilers):
    items = auditing.items_for(chip("sm_100"), "ada_layer_norm", "cogvideox")
    forward = [item for item in items if item.plan.report.kernel == "ada_layer_norm_forward"]
    assert {compilers.submit(item.job).result().figures["spilled_bytes"] for item in forward} == {0}


def test_the_widest_head_fits_shared_memory_with_its_table_rows(compilers):
    items = [item for item in auditing.items_for(chip("sm_90"), "norm_rope") if item.cases[0].workload == "widest-head"]
    (backward,) = [item for item in items if item.plan.report.kernel == "norm_rope_backward"]
    assert backward.misses(compilers.submit(backward.job).result()) == []


def test_real_launches_are_vectorised_on_this_cpu(compilers):
    items = auditing.items_for(chip("cpu"), workload="flux1")
    for item, future in [(item, compilers.submit(item.job)) for item in items]:
        outcome = future.result()
        assert not item.misses(outcome), item.cases[0]
        assert outcome.figures["vector_loops"] >= bool(item.job.read_bytes)


@pytest.mark.parametrize("name", ["sm_90", "Ascend910B2", "cpu"])
def test_every_kernel_is_reached_and_held_to_the_speed_checks(name):
    items = auditing.items_for(chip(name))
    assert auditing.unreached(items, chip(name)) == []
    held = {item.plan.report.kernel for item in items if item.is_workload and item.job.read_bytes}
    # Two handle a few numbers for each tensor, and two the small or scattered matrices, at any strides.
    adafactors = [f"adafactor_{name}" for name in ("totals", "step_sizes", "stacked_statistics", "stacked_update")]
    thin = {f"adafactor_thin_{name}" for name in ("ys", "xs", "update")}  # which take any alignment
    assert set(KERNELS) - held == {"count_steps", "total_squares", "tensor_norms", *adafactors, *thin}


def test_the_audit_fails_for_a_kernel_that_no_case_launches(monkeypatch, capsys):
    monkeypatch.setitem(KERNELS, "new", dataclasses.replace(KERNELS["accumulate"], name="new"))
    assert not auditing.audit(chip("cpu"), None, None, "1/1000", None)
    output = capsys.readouterr().out
    assert "1 of 1 compilations pass" in output
    assert "No case launches new." in output


UNGUARDED = """
from fused_ops_autotune.cases.lists import list_case
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers import jobs, pool
print("started")
((_, job),) = jobs.jobs_of(list_case("accumulate", "", [(9,)], "float32"), chip("cpu"))
with pool.Pool() as compilers:
    print(compilers.submit(job).result().errors)
"""


def test_compiler_processes_do_not_run_the_callers_script_again(tmp_path):
    (script := tmp_path / "unguarded.py").write_text(UNGUARDED)
    assert python(script).stdout.splitlines() == ["started", "[]"]


@pytest.mark.parametrize(
    "name", ["cpu", *(pytest.param(name, marks=pytest.mark.compilers) for name in CHIPS if name.startswith("cpu-"))]
)
@pytest.mark.parametrize(
    ("fault", "block", "finding"),
    [
        ("none", 512, "^$"),
        ("ragged", 512, "^$"),
        ("log", 512, "not vectorised: a main loop has (call|bl)"),
        ("none", 64, "^$"),
        ("log", 64, "not vectorised: a main loop has (call|bl)"),
        ("none", 8, "not vectorised: it has no main loop"),
        ("gather", 512, "does not compile.*tt.load"),
    ],
)
def test_each_cpu_check_can_fail(compilers, name, fault, block, finding):
    assert re.search(finding, findings(compilers, chip(name), fault, block))


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("fault", "block", "finding"),
    [
        ("none", 512, "^$"),
        ("ragged", 512, "loads narrower.*stores narrower"),
        ("none", 2**15, "spills"),
        ("float64", 512, "float64"),
        ("atomic", 512, "atomics"),
        ("syntax", 512, "does not compile"),
    ],
)
def test_each_gpu_check_can_fail(compilers, name, fault, block, finding):
    assert re.search(finding, findings(compilers, chip(name), fault, block))


@pytest.mark.parametrize(("fault", "finding"), [("none", "^$"), ("ragged", "loads 2 bytes at a time")])
def test_two_byte_loads_are_found(compilers, fault, finding):
    assert re.search(finding, findings(compilers, chip("sm_90"), fault, 512, torch.bfloat16))


def test_barriers_and_resident_programs_follow_the_code(compilers):
    """A sum across warps needs barriers, and one within a warp none. A core holds 2,048 threads, or 32 programs."""
    one_warp, eight_warps = (compiled(compilers, chip("sm_90"), "none", 1024, num_warps=n).figures for n in (1, 8))
    assert (one_warp["barriers"], eight_warps["barriers"] > 0) == (0, True)
    assert eight_warps["registers"] <= 32
    assert eight_warps["programs_that_fit"] == 8
    large = compiled(compilers, chip("sm_90"), "none", 2**15, num_warps=8, maxnreg=255).figures
    assert large["registers"] > 128
    assert large["programs_that_fit"] == 1


def test_the_report_has_the_counts(tmp_path, capsys):
    assert auditing.audit(chip("sm_90"), "ada_layer_norm", "flux1", "1/1", tmp_path / "audit.json")
    assert "counts, not speeds" in " ".join(capsys.readouterr().out.split())
    results = {one["kernel"]: one for one in json.loads((tmp_path / "audit.json").read_text())["results"]}
    forward, backward = results["ada_layer_norm_forward"], results["ada_layer_norm_backward"]
    assert forward["resident_programs"] * forward["threads"] >= 1024
    assert 0 < backward["barriers"] < forward["barriers"]
    # Each program writes two float32 rows, which are read again. The least is x, its gradient and the output's.
    assert backward["extra_traffic"] == pytest.approx(backward["grid"] * 2 * 4 * 2 / (4608 * 3 * 2), rel=0.02)
