"""Counts from the HIVM of every workload. They are not speeds.

A row workload must meet its aims, and no count may be worse than in the compiler's file under counts/.
"""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from fused_ops_autotune.cases.catalog import FAMILY_OF, covered_by
from fused_ops_autotune.compilers import ascend, hivm, mlir
from fused_ops_autotune.compilers.counts import Shortfall, VectorCounts, vector_counts
from fused_ops_autotune.compilers.jobs import jobs_of

import fused_ops
from hivm.atlas import ATLAS, MAIN_RELEASE, RELEASE
from hivm.shipped import WORKLOADS

BASELINE = Path(__file__).with_name("counts") / f"{RELEASE}.json"
ADVICE = "if the change is meant: make tables"
# docs/audit.md says why this cannot be met.
MISSED_AIMS = {"gated_residual_ada_layer_norm backward flux2 bfloat16": ["traffic"]}
if RELEASE == MAIN_RELEASE:
    pytestmark = pytest.mark.every_part


def regressions(counts, baseline):
    more = [name for name in ("passes", "full_barriers", "traffic") if getattr(counts, name) > getattr(baseline, name)]
    return more + (["burst_bytes"] if counts.burst_bytes < baseline.burst_bytes else [])


def save(name, counts):
    known = json.loads(BASELINE.read_text()) if BASELINE.exists() else {}
    lines = [
        f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in sorted((known | {name: counts._asdict()}).items())
    ]
    BASELINE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@pytest.mark.parametrize("case", WORKLOADS, ids=str)
def test_counts(case, request):
    plan, job = next(pair for pair in jobs_of(case, ATLAS) if pair[0].kernel is covered_by(case)[0])
    outcome = ascend.compile_job(job)
    assert outcome.errors + outcome.slowdowns == []
    counts = vector_counts(plan, outcome)
    if request.config.getoption("--update-baseline"):
        save(str(case), counts)
    assert regressions(counts, VectorCounts(**json.loads(BASELINE.read_text())[str(case)])) == [], ADVICE
    if FAMILY_OF[case.op].kind == "rows":
        missed = [name for name, gap in zip(Shortfall._fields, counts.shortfall(), strict=True) if gap]
        assert set(missed) <= set(MISSED_AIMS.get(str(case), [])), counts


def test_a_worse_count_is_seen_and_a_better_one_is_not():
    before = VectorCounts(passes=10, budget=14, full_barriers=0, burst_bytes=512, traffic=1.2)
    after = VectorCounts(passes=15, budget=14, full_barriers=1, burst_bytes=256, traffic=1.3)
    assert regressions(after, before) == ["passes", "full_barriers", "traffic", "burst_bytes"]
    assert regressions(before, after) == []
    assert (before.shortfall(), after.shortfall()) == (Shortfall(), Shortfall(1, 1, 256, 0.1))


@pytest.mark.every_part
def test_the_counts_of_the_text_are_those_of_a_run(driver):
    """Each of the three programs gets one more tile of two rows."""
    for seq in (12, 18):
        with fused_ops.use_config("ada_layer_norm_forward", block_rows=2):
            fused_ops.ada_layer_norm(torch.randn(1, seq, 3072).bfloat16(), torch.ones(3072), torch.ones(3072))
    fewer, more = (dataclasses.asdict(launch.counts) for launch in driver.launches)
    (loop,) = hivm.Kernel(mlir.parse_kernel(driver.launches[0].hivm)).main_loops()
    executed, counted = hivm.Work(**{name: more[name] - fewer[name] for name in more}), loop.times(3)
    assert executed.bursts <= counted.bursts  # the text does not tell that two rows lie end to end
    assert dataclasses.replace(executed, bursts=counted.bursts) == counted
