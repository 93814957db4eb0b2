"""The commands that use Huawei's timing model, with the real model and compiler."""

import json

import pytest
from fused_ops_autotune import auditing, tune
from fused_ops_autotune.cases import shape_files
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers.jobs import MissingCompiler, jobs_of
from support import unwrapped

from fused_ops.runtime.tuned_tables import triton_version

HAS_MODEL = not triton_version().startswith("3.2.")
ATLAS = chip("Ascend910B2")


def test_a_table_is_fitted_for_recorded_shapes_or_the_error_names_the_release_that_can(tmp_path):
    call = {"op": "ada_rms_norm", "shape": [1, 4800, 3584], "operands": {"x": "bfloat16", "scale": "bfloat16"}}
    (path := tmp_path / "shapes.json").write_text(json.dumps({"format_version": 1, "calls": [call]}))
    if not HAS_MODEL:
        with pytest.raises(MissingCompiler, match=r"Triton-Ascend 3\.6"):
            tune(shapes=path, target=ATLAS.name)
        return
    forward, backward = tune(shapes=path, target=ATLAS.name)
    assert forward.best_estimate < forward.default_estimate
    assert backward.best_estimate < backward.default_estimate
    for case, fitted in zip(shape_files.read(path), (forward, backward), strict=True):
        launch = next(plan.report for plan, _ in jobs_of(case, ATLAS) if plan.kernel.name == fitted.kernel)
        assert (launch.config_source, launch.config) == ("user", fitted.best)


def test_the_audit_puts_each_estimate_beside_its_floor(tmp_path, capsys):
    assert auditing.audit(ATLAS, "gelu_tanh", "flux1", "1/1", tmp_path / "audit.json")
    results = json.loads((tmp_path / "audit.json").read_text())["results"]
    floors = [one["floor_seconds"] for result in results for one in result.get("estimates", ())]
    stream = 4608 * 12288 * 2 / 1.6e12
    # The backward's case launches the forward too.
    assert sorted(floors) == pytest.approx([2 * stream, 2 * stream, 3 * stream] if HAS_MODEL else [])
    assert ("Estimates by Huawei's timing model" in unwrapped(capsys.readouterr().out)) == HAS_MODEL
