"""Estimates by Huawei's timing model, for every workload. They are not speeds.

A row workload must meet its aim, and no estimate may be worse than in estimates.json. The model came with
Triton-Ascend 3.6, so the Makefile gives this file to no older release.
"""

import json
from pathlib import Path

import pytest
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.catalog import FAMILY_OF, covered_by
from fused_ops_autotune.cases.modulation import row_case
from fused_ops_autotune.compilers import ascend, timing_model
from fused_ops_autotune.compilers.counts import vector_counts
from fused_ops_autotune.compilers.jobs import jobs_of

import fused_ops
from hivm.atlas import ATLAS
from hivm.shipped import WORKLOADS

pytestmark = pytest.mark.every_part

BASELINE = Path(__file__).with_name("estimates.json")
ADVICE = "if the change is meant: make tables"
# docs/audit.md says why these are not met.
MISSED_AIMS = {
    "ada_layer_norm": ["flux-text"],
    "ada_layer_norm backward": ["flux-text", "dit-xl", "sana", "sd3.5", "flux1", "cogvideox", "wan-1.3b"],
    "gelu_tanh": ["flux1"],
    "gelu_tanh backward": ["flux1"],
    "norm_rope": ["flux1", "flux2", "qwen-image", "wan-14b"],
    "norm_rope backward": ["flux1", "flux2", "qwen-image", "z-image"],
    "norm_rope halves": ["cosmos"],
    "norm_rope halves backward": ["cosmos"],
    "norm_rope layer": ["cogvideox"],
    "norm_rope layer backward": ["cogvideox"],
}


def launch_of(case):
    return next(pair for pair in jobs_of(case, ATLAS) if pair[0].kernel is covered_by(case)[0])


def microseconds(plan, job):
    return 1e6 * timing_model.seconds(timing_model.question_about(plan, job))


def save(name, figures):
    known = json.loads(BASELINE.read_text()) if BASELINE.exists() else {}
    lines = [f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in sorted((known | {name: figures}).items())]
    BASELINE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


# Adafactor's loops depend on the shape of each matrix, which only its manifest has.
@pytest.mark.parametrize("case", [case for case in WORKLOADS if case.op != "adafactor"], ids=str)
def test_estimate(case, request):
    plan, job = launch_of(case)
    estimate, floor = round(microseconds(plan, job), 2), round(1e6 * timing_model.floor_seconds(plan), 2)
    if request.config.getoption("--update-baseline"):
        save(str(case), {"microseconds": estimate, "floor": floor})
    assert estimate <= json.loads(BASELINE.read_text())[str(case)]["microseconds"], ADVICE
    assert estimate >= 0.9 * floor, "the model has missed a loop"  # its memory is 9% faster than the rated one
    if FAMILY_OF[case.op].kind == "rows":
        aim = 1.5 if "backward" in case.options else 1.3
        assert (estimate > aim * floor) == (case.workload in MISSED_AIMS.get(case.name, []))


# What the manual says that the model can be trusted for.


def estimate_with(case, **config):
    with fused_ops.use_config(covered_by(case)[0].name, **config):
        return microseconds(*launch_of(case))


def test_it_follows_bytes():
    def of(rows, dtype):
        return estimate_with(row_case("modulate", "", (1, rows, 3072), dtype), block_h=512, block_rows=8)

    assert of(9216, "bfloat16") / of(4608, "bfloat16") == pytest.approx(2, rel=0.02)
    assert of(4608, "float32") / of(4608, "bfloat16") == pytest.approx(2, rel=0.06)


def test_it_follows_passes_at_two_cycles_each():
    """Both kernels wait for their arithmetic. A cast or a sum takes the model one cycle, so the mean is under two."""
    for op in ("ada_layer_norm", "ada_rms_norm"):
        case = row_case(op, "", (1, 4608, 4096), "bfloat16").having("backward")
        with fused_ops.use_config(f"{op}_backward", block_h=4096, block_rows=1, multibuffer=False):
            plan, job = launch_of(case)
        passes = vector_counts(plan, ascend.compile_job(job)).passes
        repeats_of_a_row, rows_of_a_core = 4096 // 64, 4608 // 48
        cycles_of_a_pass = microseconds(plan, job) * 1850 / rows_of_a_core / passes
        assert 1.5 < (cycles_of_a_pass - 35) / repeats_of_a_row < 2


def test_it_follows_the_size_of_a_tile_but_neither_its_bursts_nor_its_buffers():
    case = row_case("modulate", "", (1, 6144, 512), "bfloat16")
    wide = {"block_h": 512, "block_rows": 4, "multibuffer": True}
    assert estimate_with(case, **wide | {"block_rows": 1}) > 1.3 * estimate_with(case, **wide)
    assert estimate_with(case, **wide | {"multibuffer": False}) == estimate_with(case, **wide)
    narrow = wide | {"block_h": 32, "block_rows": 64}
    assert estimate_with(case, **narrow) == pytest.approx(estimate_with(case, **wide), rel=0.03)


def test_a_list_kernel_has_an_estimate_only_once_its_loops_have_known_bounds():
    question = timing_model.question_about(*launch_of(workloads.select("foreach_addcmul", "dit-xl")[0]))
    with pytest.raises(timing_model.NoEstimate, match="trip count"):
        timing_model.seconds(question._replace(chunk=None))
