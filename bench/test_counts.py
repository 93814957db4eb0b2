"""Figures that do not depend on the machine: each must equal baseline.json, and meet its target.

They come from planning for an H100 on meta tensors, so they cover the workloads at full size.
"""

import collections
import json
from pathlib import Path

import pytest
import torch
from fused_ops_autotune.benchmarking.memory import saved_bytes
from fused_ops_autotune.cases import sizing, workloads
from fused_ops_autotune.cases.adam import adam_case
from fused_ops_autotune.cases.catalog import build, covered_by
from fused_ops_autotune.cases.modulation import ROW_SHAPES, row_case
from fused_ops_autotune.chips import UNTUNED_H100, chip
from fused_ops_autotune.compilers.jobs import jobs_of
from fused_ops_autotune.compilers.pool import Pool

import fused_ops
from fused_ops.ops.modulation.operators import OPERATORS
from fused_ops.runtime import scope

BASELINE = Path(__file__).with_name("baseline.json")
H100, META = chip("sm_90"), torch.device("meta")


@pytest.fixture
def matches_baseline(request):
    def check(name, **figures):
        baseline = json.loads(BASELINE.read_text())
        if request.config.getoption("--update-baseline"):
            lines = [
                f"  {json.dumps(key)}: {json.dumps(value)}"
                for key, value in sorted((baseline | {name: figures}).items())
            ]
            BASELINE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        else:
            assert figures == baseline.get(name), (
                "if the change is meant: pytest bench/test_counts.py --update-baseline"
            )

    return check


def launches_of(case):
    with scope.planning_for(H100), fused_ops.record_launches(dry_run=True):
        trial = build(case, META)
        trial.run()
        with fused_ops.record_launches() as launches:
            trial.run()
    return launches


@pytest.mark.parametrize("case", workloads.select(whole_flux=True), ids=str)
def test_launches_and_workspace(case, matches_baseline):
    launches = launches_of(case)
    workspace = sum(launch.workspace_bytes for launch in launches)
    matches_baseline(str(case), launches=len(launches), workspace_bytes=workspace)
    assert {launch.kernel for launch in launches} == {kernel.name for kernel in covered_by(case)}
    assert len(launches) <= (4 if "clip" in case.options else {"clip_grad_norm_": 3, "adafactor": 10}.get(case.op, 2))
    if (case.op, case.workload) == ("adam", "dit-xl"):
        assert workspace < 0.001 * case.elements * getattr(torch, case.dtype).itemsize


@pytest.mark.parametrize("op", OPERATORS)
def test_saved_for_backward(op, matches_baseline):
    batch, seq, width = shape = ROW_SHAPES["dit-xl"]
    given = build(row_case(op, "dit-xl", shape, "bfloat16").having("backward"), META).given
    given = {name: value.clone() for name, value in given.items()}  # so that a chunk counts at its own size
    with scope.planning_for(H100), fused_ops.record_launches(dry_run=True):
        saved = saved_bytes(lambda: getattr(fused_ops, op)(**given))
    matches_baseline(f"{op} saved", bytes=saved)
    if op == "ada_layer_norm":
        assert saved == 2 * batch * seq * width + 2 * batch * width + 8 * batch * seq


def test_table_grows_in_proportion():
    small, large = (launches_of(adam_case("tiny", [(4,)] * count, "float32"))[0] for count in (116, 1160))
    assert large.workspace_bytes <= 11 * small.workspace_bytes


@pytest.mark.parametrize(
    ("op", "workload"),
    [("norm_rope", "flux1"), ("norm_rope", "cogvideox"), ("gated_activation", "flux2"), ("gelu_tanh", "flux1")],
)
def test_a_new_number_of_tokens_needs_no_new_compilation(op, workload):
    for case in workloads.select(op, workload):
        resized = [sizing.resized(case, 2, tokens) for tokens in (64, 77, 1025, 4608, 30001)]
        own = [job for one in resized for plan, job in jobs_of(one, H100) if plan.report.kernel.startswith(op)]
        assert len(set(own)) == len({job.function for job in own})


@pytest.mark.parametrize(("name", "target"), [("compilations", UNTUNED_H100), ("compilations with a table", H100)])
def test_compilations_over_200_shapes(name, target, matches_baseline):
    """Triton's own hash tells the binaries apart."""
    kernels = {}
    for batch in (1, 2, 3, 16, 33):
        for seq in (1, 2, 16, 17, *range(77, 30000, 832)):
            case = row_case("ada_layer_norm", "sweep", (batch, seq, 3072), "bfloat16")
            for plan, job in jobs_of(case, target) + jobs_of(case.having("backward"), target):
                kernels[job] = plan.report.kernel
    with Pool() as compilers:
        binaries = {compilers.submit(job).result().figures["binary"]: kernel for job, kernel in kernels.items()}
    counts = collections.Counter(binaries.values())
    matches_baseline(name, **counts)
    assert max(counts.values()) <= 6
