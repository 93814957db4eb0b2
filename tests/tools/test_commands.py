import json
import shutil

import pytest
import torch
from fused_ops_autotune import machine
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.catalog import OPS, build, covered_by, row_case
from fused_ops_autotune.checking import command as checking
from fused_ops_autotune.cli import app
from support import DEVICE, ROOT, python
from typer.testing import CliRunner

from fused_ops import ArgumentError
from fused_ops.ops.foreach.functions import ADDCMUL
from fused_ops.runtime.specs import KERNELS

SMALL = ["--op", "modulate", "--shape", "2x8x64", "--no-compile"]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("backend", "words"), [("", "the kernels are compiled by"), ("interpreter", "4 usable entries")]
)
def test_info_names_the_backend_and_the_tables(monkeypatch, tmp_path, backend, words):
    monkeypatch.setenv("FUSED_OPS_CONFIG_DIR", str(tmp_path))
    shutil.copyfile(ROOT / "tests/fixtures/table-1.json", tmp_path / "interpreter.json")
    monkeypatch.setenv("FUSED_OPS_BACKEND", backend)
    output = command("info").output
    assert all(word in output for word in (torch.__version__, "why", "shipped", words))


def test_check_passes_and_can_fail(monkeypatch):
    assert command("check", "--op", "foreach_addcmul").exit_code == 0
    monkeypatch.setenv("FUSED_OPS_BACKEND", "torch")
    monkeypatch.setattr(ADDCMUL.formula, "in_torch", lambda x1, x2, x3, scalar: x1 + x2 * x3)
    result = command("check", "--op", "foreach_addcmul")
    assert (result.exit_code, result.output.count("MISS")) == (1, 4)


def test_check_covers_every_kernel_and_operator():
    cases = checking.all_cases()
    assert {kernel.name for case in cases for kernel in covered_by(case)} == set(KERNELS)
    assert {case.op for case in cases} == set(OPS)


def test_check_fails_on_no_case_and_on_a_kernel_that_did_not_run(monkeypatch):
    cases = [row_case("modulate", "", (2, 8, 64), "float32").having("backward", "frozen")]
    monkeypatch.setattr(checking, "all_cases", lambda: cases)
    result = command("check")
    assert (result.exit_code, "column_sums did not run" in result.output) == (1, True)
    with pytest.raises(ArgumentError, match="no case"):
        command("check", "--op", "adam")


@pytest.mark.parametrize(("backend", "code"), [("", 1), ("torch", 0)])
def test_check_without_triton(backend, code):
    program = "import sys; sys.modules['triton'] = None; from fused_ops_autotune.cli import main; main()"
    done = python("-c", program, "check", "--op", "modulate", check=False, FUSED_OPS_BACKEND=backend)
    assert (done.returncode, "pip install triton" in done.stdout) == (code, bool(code)), done.stderr


def test_the_standard_rejects_truncation_bias_and_nan():
    oracle = torch.randn(4096, dtype=torch.float64)
    truncated = (oracle.float().view(torch.int32) & -0x10000).view(torch.float32).bfloat16()
    assert accuracy.judge("", oracle.bfloat16(), oracle).passed
    assert not accuracy.judge("", truncated, oracle).passed
    assert not accuracy.judge_stochastic("", truncated, oracle).passed
    assert not accuracy.judge("", oracle.float() * (1 + 2e-6), oracle).passed
    assert not accuracy.judge("", oracle.float().index_fill(0, torch.tensor(0), float("nan")), oracle).passed


def test_a_stochastic_neighbour_may_lie_across_a_power_of_two():
    def passes(oracle, got):
        return accuracy.judge_stochastic(
            "", torch.tensor([got]).bfloat16(), torch.tensor([oracle], dtype=torch.float64)
        ).passed

    assert passes(1 - 1e-9, 1 + 2**-7)  # float32 may have made it a little more than 1
    assert not passes(1 - 1e-5, 1 + 2**-7)


@pytest.mark.parametrize("name", ["d_x", "d_scale"])
def test_an_oracle_in_pieces_sees_the_last_row(name):
    trial = build(row_case("modulate", "", (2, 501, 1024), "float32").having("backward"), DEVICE)
    assert all(verdict.passed for verdict in trial.verdicts())
    results = trial.run()
    results[name][-1, -1, -1] += 1
    trial.run = lambda: results
    assert [verdict.name for verdict in trial.verdicts() if not verdict.passed] == [name]


def test_bench_saves_draws_and_compares(tmp_path):
    first = command("bench", *SMALL, "--json", tmp_path / "old.json", "--plot", tmp_path / "plot.png")
    document = json.loads((tmp_path / "old.json").read_text())
    assert first.exit_code == 0
    assert (document["backend"] == "interpreter") == ("say nothing about an accelerator" in first.output)
    assert [(r["launches"], r["bytes"], list(r["peers"])) for r in document["results"]] == [
        (1, 4608, ["eager"]),
        (2, 6912, ["eager"]),
    ]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "2 -> 2" in command("bench", *SMALL, "--compare", ROOT / "tests/fixtures/results-1.json").output
    with pytest.raises(ArgumentError, match="corrupt"):
        command("bench", *SMALL, "--compare", tmp_path / "plot.png")


def test_saving_through_a_link_writes_its_target(tmp_path):
    (tmp_path / "latest.json").symlink_to("runs/1.json")
    assert command("bench", *SMALL, "--json", tmp_path / "latest.json").exit_code == 0
    assert (tmp_path / "latest.json").is_symlink()
    assert len(json.loads((tmp_path / "runs/1.json").read_text())["results"]) == 2


@pytest.mark.parametrize(
    "change",
    [{"name": ["a"]}, {"dtype": {}}, {"shape": 7}, {"launches": "1"}, {"wall_seconds": 0}, {"device_seconds": 10**400}],
    ids=lambda change: next(iter(change)),
)
def test_a_malformed_results_file_names_the_field(tmp_path, change):
    document = json.loads((ROOT / "tests/fixtures/results-1.json").read_text())
    document["results"][1] |= change
    (tmp_path / "old.json").write_text(json.dumps(document))
    with pytest.raises(ArgumentError, match=f"corrupt at result 2: its {next(iter(change))} is"):
        command("bench", *SMALL, "--compare", tmp_path / "old.json")


@pytest.mark.parametrize("name", ["bench", "tune"])
@pytest.mark.parametrize(
    ("op", "shape", "cause"),
    [
        ("modulate", "99999x99999x99999", "too large"),
        ("modulate", "1x1x" + "9" * 5000, "too large"),
        ("adam", "999999x1x1", "too large"),
        ("modulate", "9999x9999x9999", "nothing was .* memory"),
    ],
    ids=["elements", "digits", "tensors", "memory"],
)
def test_too_large_a_shape(name, op, shape, cause):
    with pytest.raises(ArgumentError, match=cause):
        command(name, "--op", op, "--shape", shape)


def test_model_bench(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_work", lambda: machine.CpuWork.TINY)
    assert (
        command("bench", "--model", "dit-xl", "--blocks", 1, "--no-compile", "--json", tmp_path / "m.json").exit_code
        == 0
    )
    document = json.loads((tmp_path / "m.json").read_text())
    assert document["saved_bytes"]["patched"] < document["saved_bytes"]["plain"]
    assert [result["launches"] for result in document["results"]] == [0, 0, 12, 4]


@pytest.mark.parametrize(
    "arguments",
    [
        ["tune", "--shape", "2x3"],
        ["tune", "--op", "softmax"],
        ["bench", "--workload", "sdxl"],
        ["audit", "--target", "sm_1"],
    ],
    ids=" ".join,
)
def test_bad_options(arguments):
    with pytest.raises(ArgumentError, match=f"'{arguments[-1]}'; expected"):
        command(*arguments)


def test_a_missing_compiler_is_not_a_pass():
    done = python("-m", "fused_ops_autotune", "audit", "--target", "Ascend910B2", check=False)
    assert (done.returncode, "pip install triton-ascend" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
