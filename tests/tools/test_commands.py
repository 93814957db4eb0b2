import json
import os
import re
import shutil
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from fused_ops_autotune import checking, info, machine, tune
from fused_ops_autotune.benchmarking import allocator, model_steps, models, operators
from fused_ops_autotune.cases import accuracy, workloads
from fused_ops_autotune.cases.base import DTYPES, Case
from fused_ops_autotune.cases.catalog import FAMILY_OF, build, covered_by
from fused_ops_autotune.cases.lists import RULE_SHAPES
from fused_ops_autotune.cases.modulation import row_case
from fused_ops_autotune.cases.rows import Oracle, RowFamily
from fused_ops_autotune.cases.rules import RULE_OPS, rule_case
from fused_ops_autotune.cli import app
from fused_ops_autotune.timing import Clock, Timing
from fused_ops_autotune.tuning import contest
from support import DEVICE, ROOT, python, unwrapped
from torch.profiler import profile
from typer.testing import CliRunner

import fused_ops
from fused_ops import ArgumentError, backends
from fused_ops.ops.foreach.functions import ADDCMUL
from fused_ops.optim.rule import RULES
from fused_ops.runtime import tuned_tables
from fused_ops.runtime.specs import KERNELS

SMALL = ["--op", "modulate", "--shape", "2x8x64", "--no-compile"]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_info_names_the_backend_and_why():
    choice, output = backends.choose(DEVICE, None), command("info").output
    assert torch.__version__ in output
    assert f"uses the {choice.backend.name} backend: {choice.reason}" in unwrapped(output)


@pytest.mark.parametrize(
    ("installed", "chip", "fault"),
    [
        ({"triton-ascend": "3.2.0", "CANN": "8.5.0", "torch_npu": "2.7.1.post2"}, "Ascend910B3", None),
        ({"triton-ascend": "3.2.2", "CANN": "9.1.0"}, "Ascend950PR_9579", None),
        ({"triton-ascend": "3.2.0", "CANN": ""}, "Ascend910B3", None),
        ({"triton-ascend": "3.2.0", "CANN": "9.1.RC1"}, "Ascend910B3", "fail on CANN 9.1.RC1"),
        ({"triton-ascend": "3.2.0"}, "Ascend910_9579", "cannot compile for Ascend910_9579"),
        ({"torch_npu": "2.10.0.post4"}, "Ascend910B3", "not built for torch 2.7.1"),
    ],
)
def test_ascend_stacks_that_are_known_not_to_work(installed, chip, fault):
    faults = info.ascend_faults_of({"torch": "2.7.1+cpu"} | installed, chip, is_overwritten=False)
    assert [fault in one for one in faults] == ([True] if fault else [])


def test_info_says_when_triton_has_overwritten_triton_ascend(monkeypatch):
    assert "Known not to work" not in command("info").output
    versions = machine.versions() | {"triton-ascend": "3.2.1"}
    monkeypatch.setattr(machine, "versions", lambda: versions)
    assert "Known not to work: triton was installed over triton-ascend" in command("info").output


def test_info_says_why_when_that_leaves_a_triton_that_cannot_be_imported(tmp_path):
    """Triton-Ascend 3.6's record stays, and names a backend that the other Triton cannot load."""
    record = tmp_path / "triton_ascend-3.6.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: triton_ascend\nVersion: 3.6.0\n")
    (record / "entry_points.txt").write_text("[triton.backends]\nascend = triton.backends.ascend\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    output = unwrapped(python("-m", "fused_ops_autotune", "info", PYTHONPATH=path).stdout)
    assert "uses the torch backend: Triton cannot be imported (ModuleNotFoundError" in output
    assert "Known not to work: triton was installed over triton-ascend" in output


def test_a_recorded_norm_with_no_modulation_can_be_run():
    case = row_case("ada_layer_norm", "bare", (2, 3, 64), "float32", scale="", shift="")
    assert all(verdict.passed for verdict in build(case, DEVICE).verdicts())


def test_info_lists_the_tables_that_are_there_and_those_that_are_not(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSED_OPS_BACKEND", "interpreter")
    monkeypatch.setenv("FUSED_OPS_CONFIG_DIR", str(tmp_path))
    shutil.copyfile(ROOT / "tests/fixtures/table-1.json", tmp_path / "interpreter.json")
    output = unwrapped(command("info").output)
    assert re.search(r"user, 4 usable entries: \S*interpreter.json", output)
    assert re.search(r"shipped, absent: \S*interpreter.json", output)


def test_torch_compile_leaves_the_commands_triton_cache_where_it_was(monkeypatch):
    program = """
import atexit, triton
from fused_ops_autotune.cli import main
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
before = triton.knobs.cache.dir
atexit.register(lambda: print("same cache:", before == triton.knobs.cache.dir == triton_cache_dir(0)))
main()
"""
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    assert "same cache: True" in python("-c", program, "info").stdout


def test_check_passes_and_can_fail(monkeypatch):
    assert command("check", "--op", "foreach_addcmul").exit_code == 0
    monkeypatch.setenv("FUSED_OPS_BACKEND", "torch")
    monkeypatch.setattr(ADDCMUL.formula, "in_torch", lambda x1, x2, x3, scalar: x1 + x2 * x3)
    result = command("check", "--op", "foreach_addcmul")
    assert (result.exit_code, result.output.count("MISS")) == (1, 4)


@pytest.mark.parametrize("op", RULE_OPS)
@pytest.mark.parametrize("options", [(), ("full",)], ids=["plain", "full"])
def test_check_finds_a_fault_in_a_rules_own_formula(monkeypatch, op, options):
    def passes():
        case = rule_case(op, "", RULE_SHAPES, "float32", *options)
        return all(verdict.passed for verdict in build(case, DEVICE).verdicts())

    def overshooting(p, *others, formula=RULES[op].formula):
        return p.lerp(formula(p, *others), 1.01)

    monkeypatch.setenv("FUSED_OPS_BACKEND", "torch")
    assert passes()
    monkeypatch.setattr(RULES[op], "formula", overshooting)
    assert not passes()


@pytest.mark.parametrize("op", FAMILY_OF)
def test_no_oracle_runs_the_librarys_code(monkeypatch, op):
    """Only an oracle has float64 tensors, so no function of the library may be given one."""
    takers = set()

    def watch(frame, event, _):
        if event == "call" and (module := frame.f_globals.get("__name__", "")).startswith("fused_ops"):
            takers.update(module.partition(".")[0] for value in frame.f_locals.values() if is_wide(value))

    def is_wide(value):
        return type(value) is torch.Tensor and value.dtype == torch.float64

    monkeypatch.setenv("FUSED_OPS_BACKEND", "torch")
    for case in [case for case in checking.all_cases() if case.op == op]:
        trial = build(case, DEVICE)
        sys.setprofile(watch)
        try:
            trial.verdicts()
        finally:
            sys.setprofile(None)
    assert takers == {"fused_ops_autotune"}


def test_check_covers_every_kernel_and_operator():
    cases = checking.all_cases()
    assert {kernel.name for case in cases for kernel in covered_by(case)} == set(KERNELS)
    assert {case.op for case in cases} == set(FAMILY_OF)


@pytest.mark.parametrize("fault", [0, 0.01])
def test_an_operator_with_no_backward_and_no_tokens_needs_only_a_family(monkeypatch, fault):
    def scaled_codes(codes, scale, dtype):
        return (codes.float() * scale * (1 + fault)).to(dtype)

    case = Case("scaled_codes", "small", ((1, 600, 1024),), (("out", "bfloat16"),))
    family = RowFamily(
        oracles={case.op: Oracle(lambda codes, scale, dtype: (codes * scale).to(dtype))},
        operands=lambda case, random: {
            "codes": random(case.shapes[0][1:], "int32").to(torch.int8),
            "scale": random((1,), "float32"),
        },
        arguments=lambda case, operands, tokens: operands | {"dtype": DTYPES[case.dtype]},
        kernels=lambda case: [],
        workloads={},
        cases_at=lambda *_: [],
        checked=[case],
    )
    monkeypatch.setattr(fused_ops, case.op, scaled_codes, raising=False)
    monkeypatch.setitem(FAMILY_OF, case.op, family)
    monkeypatch.setattr(checking, "FAMILIES", [family])
    assert command("check").exit_code == bool(fault)
    assert build(case, DEVICE).bytes_moved == 3 * case.elements + 4


def test_check_fails_on_no_case_and_on_a_kernel_that_did_not_run(monkeypatch):
    cases = [row_case("modulate", "", (2, 8, 64), "float32").having("backward", "frozen")]
    monkeypatch.setattr(checking, "all_cases", lambda: cases)
    result = command("check")
    assert (result.exit_code, "column_sums did not run" in unwrapped(result.output)) == (1, True)
    with pytest.raises(ArgumentError, match="no case"):
        command("check", "--op", "adam")


@pytest.mark.parametrize(("backend", "code"), [("", 1), ("torch", 0)])
def test_check_without_triton(backend, code):
    program = "import sys; sys.modules['triton'] = None; from fused_ops_autotune.cli import main; main()"
    done = python("-c", program, "check", "--op", "modulate", check=False, FUSED_OPS_BACKEND=backend)
    assert (done.returncode, "pip install triton" in unwrapped(done.stdout)) == (code, bool(code)), done.stderr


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
    assert (document["backend"] == "interpreter") == ("say nothing about an accelerator" in unwrapped(first.output))
    assert [(r["launches"], r["bytes"], list(r["peers"])) for r in document["results"]] == [
        (1, 4608, ["eager"]),
        (2, 6912, ["eager"]),
    ]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "2 -> 2" in command("bench", *SMALL, "--compare", ROOT / "tests/fixtures/results-1.json").output
    with pytest.raises(ArgumentError, match="corrupt"):
        command("bench", *SMALL, "--compare", tmp_path / "plot.png")


def test_a_transposed_x_has_a_compiled_peer_whose_result_is_laid_out_like_ours():
    case = row_case("modulate", "", (2, 8, 64), "float32", x="float32 transposed")
    trial = build(case, DEVICE)
    theirs, ours = trial.peers()["compile-contiguous"]()()["out"], trial.run()["out"]
    torch.testing.assert_close(theirs, ours, check_stride=True)
    assert not trial.peers()["eager"]()()["out"].is_contiguous()
    (result,) = operators.measure([case], Clock(DEVICE), quick=False, with_compile=False, budget=100)
    assert list(result["peers"]) == ["eager"]


def test_bench_records_the_configs_that_it_timed_and_says_if_they_are_untuned(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned_tables, "SHIPPED_DIR", tmp_path / "none")
    monkeypatch.setattr(contest, "space", lambda *_: [[{"programs_per_core": 1}]])

    def bench():
        output = command("bench", *SMALL, "--json", tmp_path / "run.json").output
        document = json.loads((tmp_path / "run.json").read_text())
        return output, document["tuned_entries"], [one for result in document["results"] for one in result["configs"]]

    output, entries, timed = bench()
    assert ("UNTUNED: 2 of 2 results" in output, "has no entries" in output) == (True, True)
    assert (entries, [one["config_source"] for one in timed]) == ({"user": 0, "shipped": 0}, ["heuristic"] * 3)
    tuned = tune(op="modulate", shape="2x8x64")
    output, entries, timed = bench()
    assert ("UNTUNED" in output, entries) == (False, {"user": 3, "shipped": 0})
    assert timed == [{"kernel": one.kernel, "config": one.best, "config_source": "user"} for one in tuned]


def test_a_budget_puts_the_headline_rows_and_lists_first(monkeypatch):
    started = []
    monkeypatch.setattr(operators, "measure", lambda cases, *_: started.extend(cases) or ())
    command("bench", "--budget", 100)
    assert sorted(map(str, started)) == sorted(map(str, workloads.select()))
    rows = {(case.op, case.workload) for case in started[:12] if len(case.shapes) == 1}
    assert (len(rows), {workload for _, workload in rows}) == (4, {"flux1"})
    assert {str(case) for case in started[:12]} >= {"adam dit-xl float32", "foreach_addcmul dit-xl bfloat16"}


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


def test_a_results_file_with_a_wrong_device_names_the_value(tmp_path):
    document = json.loads((ROOT / "tests/fixtures/results-1.json").read_text())
    (tmp_path / "old.json").write_text(json.dumps(document | {"device": 0}))
    with pytest.raises(ArgumentError, match="its device is 0; expected text"):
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
    assert [result["launches"] for result in document["results"]][:6] == [0, 11, 0, 4, 0, 11]
    training, inference, lora, _ = (result["peak_bytes"] for result in document["results"][::2])
    assert training > lora > inference > 0
    assert all(result["outside_seconds"] > 0 for result in document["results"])


def test_the_time_outside_leaves_out_each_product_once(monkeypatch):
    """The clock stands still, so what remains is minus the products' time."""
    profilers = []
    monkeypatch.setattr(model_steps, "time", types.SimpleNamespace(perf_counter=lambda: 0))
    monkeypatch.setattr(model_steps, "profile", lambda **options: profilers.append(profile(**options)) or profilers[0])
    x = torch.randn(1, 2, 16, 16)
    _, seconds = model_steps.profiled(lambda: F.scaled_dot_product_attention(x, x.sin(), x), x.cos, x.device)
    (attention,) = [event for event in profilers[0].events() if event.name.startswith("aten::_scaled_dot_product")]
    assert seconds == pytest.approx(-attention.cpu_time_total / 1e6)


def test_model_memory(tmp_path, monkeypatch):
    # On some CPUs, oneDNN's bfloat16 products take a float32 copy of their result, which one block would not hide.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert (
        command("bench", "--model", "dit-blocks", "--blocks", 1, "--memory", "--json", tmp_path / "m.json").exit_code
        == 0
    )
    results = json.loads((tmp_path / "m.json").read_text())["results"]
    per_parameter = [result["peak_bytes"] / result["parameters"] for result in results]
    assert per_parameter[:4] == pytest.approx([16, 10.1, 8, 6.1], rel=0.05)


def test_a_model_bench_without_diffusers_keeps_what_it_has_when_interrupted(tmp_path, monkeypatch, capsys):
    def interrupt(model, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(machine, "cpu_work", lambda: machine.CpuWork.TINY)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    monkeypatch.setattr(torch, "compile", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model_steps.run("dit-blocks", 1, True, tmp_path / "m.json")
    results = json.loads((tmp_path / "m.json").read_text())["results"]
    assert [bool(result["configs"]) for result in results] == [False, True] * 4
    assert "eager inference" in capsys.readouterr().out


def test_the_sweep_of_budgets(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_work", lambda: machine.CpuWork.REAL)
    monkeypatch.setattr(models, "DIT_WIDTH", 32)  # so that activations, and not weights, make the peak
    files = "--json", tmp_path / "b.json", "--plot", tmp_path / "b.png"
    assert command("bench", "--model", "dit-blocks", "--budgets", "--no-compile", *files).exit_code == 0
    peaks = {one["name"]: one["peak_bytes"] for one in json.loads((tmp_path / "b.json").read_text())["results"]}
    assert peaks["0 streams"] < peaks["no limit"] < peaks["eager"]
    assert (tmp_path / "b.png").stat().st_size > 0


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


def test_a_cpus_ceiling_is_the_faster_probe_and_the_cache_is_named(tmp_path, monkeypatch):
    probe = operators.Ceiling(3200)
    timings = {name: Timing(seconds, None) for name, seconds in zip(probe.contenders(), (2.0, 4.0), strict=True)}
    assert probe.bandwidth(timings) == 3200
    for cache in (2**40, 1):
        monkeypatch.setattr(operators, "cache_bytes", lambda cache=cache: cache)
        output = command("bench", *SMALL).output
        assert ("fits the processor's cache" in unwrapped(output)) == (cache > 1 and DEVICE.type == "cpu")


def test_bench_gives_both_sides_huge_pages_and_keeps_freed_memory_unless_told(tmp_path, monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    for variables, expected in [({}, True), ({"THP_MEM_ALLOC_ENABLE": "0"}, False)]:
        arguments = "bench", *SMALL, "--quick", "--json", tmp_path / "r.json"
        python("-m", "fused_ops_autotune", *arguments, FUSED_OPS_BACKEND="cpu", **variables)
        document = json.loads((tmp_path / "r.json").read_text())
        assert (document["huge_pages_for_all"], document["freed_memory_kept"]) == (expected, expected)


FAULTS_OF_A_SECOND_BLOCK = """
import resource
bytearray(2**26)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytearray(2**26)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def test_memory_that_bench_has_freed_comes_back_with_no_page_fault(monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    settings = {}, allocator.missing_variables()
    by_default, in_bench = (int(python("-c", FAULTS_OF_A_SECOND_BLOCK, **variables).stdout) for variables in settings)
    assert in_bench < 8 < by_default
