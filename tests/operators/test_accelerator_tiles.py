"""The tiles that GPUs and NPUs get, run in the interpreter."""

import dataclasses

import pytest
import torch
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.adam import adam_variants
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.cases.lists import list_case
from fused_ops_autotune.cases.modulation import row_case
from fused_ops_autotune.chips import UNTUNED_H100, chip
from fused_ops_autotune.compilers.jobs import jobs_of
from support import observed

import fused_ops
from fused_ops.runtime import scope

CPU = torch.device("cpu")
ROW_CASES = [
    ("ada_layer_norm", (2, 5, 1152), {}),
    ("ada_layer_norm", (1, 3, 3072), {"weight": "float32", "bias": "float32"}),
    ("ada_layer_norm", (1, 2, 5120), {}),
    ("ada_layer_norm", (1, 35, 100), {"x": "bfloat16 transposed"}),
    ("ada_rms_norm", (2, 37, 64), {}),
    ("modulate", (2, 19, 300), {}),
    ("gated_residual", (2, 19, 300), {}),
    ("gated_residual_ada_layer_norm", (1, 3, 2432), {"modulation": "float32 per-token"}),
    ("gated_residual_ada_rms_norm", (1, 3, 2048), {}),
]
SIZES = [(9000,), (0,), (24,), (1031,)]
CASES = [
    *[row_case(op, "x".join(map(str, shape)), shape, "bfloat16", **specs) for op, shape, specs in ROW_CASES],
    *[
        row_case(op, "x".join(map(str, shape)), shape, "float32", **specs).having("backward")
        for op, shape, specs in ROW_CASES
    ],
    list_case("foreach_addcmul", "small", [(40000,), *SIZES], "bfloat16"),
    list_case("accumulate", "small", SIZES, "float16").having("misaligned"),
    *[case for case in adam_variants("small", SIZES) if "l2" in case.options],
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("name", ["sm_90", "Ascend910B2"])
def test_tiles(name, case):
    # Few cores, so that programs loop on small input as they do on large.
    target = dataclasses.replace(chip(name), cores=3)
    with scope.planning_for(target), fused_ops.record_launches() as launches:
        verdicts = build(case, CPU).verdicts()
    assert all(verdict.passed for verdict in verdicts), verdicts
    assert {launch.backend for launch in launches} == {target.backend}


@pytest.mark.parametrize("name", ["Ascend910B2", "Ascend910B4"])
def test_ascend_grids_are_sized_to_the_cores(name):
    with scope.planning_for(chip(name)), fused_ops.record_launches(dry_run=True) as launches, observed() as seen:
        for case in [*workloads.select(workload="wan-14b"), *workloads.select(workload="flux1-lora16")]:
            build(case, torch.device("meta")).run()
    assert max(launch.grid[0] for launch in launches) == chip(name).cores
    assert all(set(plan.call.compiler_options) == {"multibuffer"} for plan, _ in seen)


def test_no_config_passes_ascends_grid_limit():
    unbounded = fused_ops.use_config("ada_layer_norm_forward", programs_per_core=0, block_rows=1, rows_per_program=1)
    with scope.planning_for(chip("Ascend910B2")), unbounded, fused_ops.record_launches(dry_run=True) as launches:
        build(row_case("ada_layer_norm", "tall", (1, 69888, 64), "bfloat16"), torch.device("meta")).run()
    assert launches[0].grid == (65535,)


def test_offsets_past_2_to_the_31():
    """The storage is mapped lazily, so only the pages that are touched exist."""
    torch.use_deterministic_algorithms(False)
    storage = torch.empty(2**32 + 64, dtype=torch.bfloat16)
    for strides in [(2**31 - 16, 16, 1), (16, 2**30, 1), (16, 1, 2**29)]:
        x = storage.as_strided((3, 3, 8), strides).copy_(torch.randn(3, 3, 8))
        with fused_ops.use_backend("interpreter"):
            assert torch.equal(fused_ops.modulate(x, torch.ones(8)), x * 2)


@pytest.mark.parametrize(
    ("op", "workload", "kernel", "alternative"),
    [
        ("ada_layer_norm", "flux1", "ada_layer_norm_forward", {"max_registers": 0}),
        ("ada_layer_norm", "flux1", "ada_layer_norm_forward", {"sum_by_thread": False}),
        ("ada_layer_norm", "wan-1.3b", "ada_layer_norm_forward", {"hold_modulation": True, "programs_per_core": 4}),
        ("ada_layer_norm", "flux1", "ada_layer_norm_backward", {"programs_per_core": 2}),
        ("ada_layer_norm", "flux1", "ada_layer_norm_backward", {"max_registers": 128}),
        ("ada_layer_norm", "dit-xl", "ada_layer_norm_backward", {"block_h": 1152, "num_warps": 2}),
        ("adam", "dit-xl", "adam_update", {"max_registers": 0}),
    ],
)
def test_the_tuner_can_overrule_each_choice_that_rests_on_counts(op, workload, kernel, alternative):
    plans = [plan for case in workloads.select(op, workload) for plan, _ in jobs_of(case, UNTUNED_H100)]
    plan = next(plan for plan in plans if plan.report.kernel == kernel)
    spec, problem = plan.kernel, plan.problem
    assert not alternative.items() <= plan.report.config.items()
    groups = spec.tiling.gpu_space(problem, UNTUNED_H100, plan.config)
    assert any(alternative.items() <= changes.items() for group in groups for changes in group)
