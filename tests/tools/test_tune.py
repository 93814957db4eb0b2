import contextlib
import json
import os
import shutil
from concurrent.futures import Future

import pytest
import torch
from fused_ops_autotune import tune
from fused_ops_autotune.cases import shape_files, workloads
from fused_ops_autotune.cases.accuracy import Verdict
from fused_ops_autotune.cases.adam import adam_case
from fused_ops_autotune.cases.catalog import FAMILY_OF, build
from fused_ops_autotune.cases.lists import list_case
from fused_ops_autotune.cases.modulation import row_case
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers.jobs import Outcome, jobs_of
from fused_ops_autotune.timing import Timing
from fused_ops_autotune.tuning import command as tuner
from fused_ops_autotune.tuning import contest
from support import DEVICE, INTERPRETER, ROOT, python, randn, unwrapped

import fused_ops
from fused_ops.runtime import lookup, scope, tuned_tables
from fused_ops.runtime.specs import KERNELS

SMALL = {"op": "modulate", "shape": "2x16x64", "dtype": "float32"}


def sources(run):
    with fused_ops.record_launches() as launches:
        run()
    return {launch.config_source for launch in launches}


def test_tunes_then_looks_up_and_resumes(monkeypatch):
    def call():
        fused_ops.modulate(randn(3, 21, 64), randn(64), randn(64))

    assert "user" not in sources(call)
    run = contest.Contest.run

    def interrupted(self, *arguments):
        if self.kernel.name != "modulate_forward":
            raise KeyboardInterrupt
        return run(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(contest.Contest, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            tune(**SMALL)
    assert sources(call) == {"user"}
    assert tune(**SMALL, budget=0) == []
    assert [tuned.kernel for tuned in tune(**SMALL)] == ["modulate_backward", "column_sums"]
    assert tune(**SMALL) == []


def test_a_large_case_on_a_cpu_has_its_winner_checked_at_full_size(monkeypatch):
    monkeypatch.setattr(contest, "space", lambda *_: [[{"rows_per_program": 7}]])
    case, cpu = row_case("modulate", "", (2, 600, 1024), "float32"), torch.device("cpu")

    class Clock:
        def time(self, runs, seconds):
            return Timing(
                1.0 if ("modulate_forward", "rows_per_program", 7) in scope.current().overrides else 2.0, None
            )

    trial = build(case, cpu)
    trial.verdicts = lambda: [Verdict("out", 1, 0, False)]
    match = contest.Contest(case, jobs_of(case, chip("cpu"))[0][0])
    tuned = match.run([trial], Clock(), None, float("inf"))
    assert tuned.best == tuned.default
    assert tuned.dropped == [({"rows_per_program": 7}, "misses the accuracy standard in out")]


def test_a_first_call_updates_exactly_once():
    x = [torch.ones(1234, device=DEVICE)]
    tune(op="foreach_addcmul_", shape="1x1x1234")
    assert sources(lambda: fused_ops.foreach_addcmul_(x, x, x, [1])) == {"user"}
    assert x[0].eq(2).all()


@pytest.mark.parametrize("confirmed", [True, False])
def test_candidates_are_dropped_with_their_reason_and_the_winner_is_timed_again(confirmed, monkeypatch):
    """block_rows stands for the candidate, to a scripted compiler and clock."""
    faults = {1: Outcome(["does not compile: no"]), 2: Outcome(figures={"spilled_bytes": 8})}
    monkeypatch.setattr(contest, "space", lambda *_: [[{"block_rows": rows} for rows in (1, 2, 4, 32, 64)]])
    case, target, timed = row_case("modulate", "", (2, 16, 64), "float32"), scope.context_for(DEVICE).target, []

    def rows():
        return {name: value for _, name, value in scope.current().overrides}["block_rows"]

    class Scripted:
        def submit(self, job):
            (future := Future()).set_result(faults.get(dict(job.arguments)["ROWS"], Outcome()))
            return future

        def time(self, runs, seconds):
            timed.append(rows())
            lucky = confirmed or timed.count(64) <= 2
            return Timing({32: 9.0, 64: 0.5 if lucky else 1.0}.get(rows(), 1.0), None)

    trial = build(case, DEVICE)
    trial.verdicts = lambda: [Verdict("out", 0, 0, rows() != 4)]
    with fused_ops.use_config("modulate_forward", block_rows=16):
        match = contest.Contest(case, jobs_of(case, target)[0][0])
    match.start_compiling(Scripted())
    tuned = match.run([trial], Scripted(), None, float("inf"))
    reasons = ["does not compile: no", "spills 8 bytes", "misses the accuracy standard in out", "is too slow"]
    assert [reason for _, reason in tuned.dropped] == reasons + ["did not win when timed again"] * (not confirmed)
    assert tuned.best["block_rows"] == (64 if confirmed else 16)
    assert timed.count(32) == 1


@pytest.mark.parametrize("name", ["sm_90", "gfx942", "Ascend910B2", "cpu"])
def test_every_kernel_has_a_search_space_of_possible_configs(name):
    """A group may hold a tile that is too large for some problem, but not only such."""
    searched = set()
    cases = [case for workload in ("dit-xl", "ltx", "z-image") for case in workloads.select(workload=workload)]
    cases += [case for op in FAMILY_OF.keys() - {case.op for case in cases} for case in workloads.select(op)]
    for case in cases:
        for plan, _ in jobs_of(case, chip(name)):
            default, backend = plan, plan.context.backend
            for group in contest.space(default):
                searched.add(default.kernel)
                for changes in group:
                    assert default.config.values_fault(changes) is None
                    assert set(changes) <= set(default.config.names_on(backend.name))
                configs = [default.config.changed(changes, backend.name) for changes in group]
                assert default.config not in configs
                faults = [
                    backend.config_fault(config, chip(name))
                    or backend.buffer_fault(config, default.problem.per_element, chip(name))
                    for config in configs
                ]
                assert None in faults, (case, group, faults)
    assert searched == {kernel for kernel in KERNELS.values() if kernel.is_tunable}


TRAINING = """
import os, torch, fused_ops
width = 32 << int(os.environ["RANK"])
weight = torch.ones(width, dtype=torch.bfloat16, requires_grad=True)
optimizer = fused_ops.optim.AdamW([weight], ema_decay=0.9)
with fused_ops.record_launches() as launches:
    for seq in (7, 8):
        x = torch.ones(2, width, seq, dtype=torch.bfloat16, requires_grad=True).mT
        fused_ops.ada_rms_norm(x, torch.ones(2, seq, width, requires_grad=True), weight=weight).sum().backward()
        optimizer.step()
print("sources:", *{launch.config_source for launch in launches if launch.kernel != "count_steps"})
"""


def test_records_under_torchrun_and_tunes_what_was_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_OPS_BACKEND", "interpreter")
    script, shapes = tmp_path / "train.py", tmp_path / "shapes.json"
    script.write_text(TRAINING)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    python(*torchrun, script, FUSED_OPS_RECORD=str(shapes))
    assert sorted(call["shape"] for call in json.loads(shapes.read_text())["calls"]) == [
        [1, 32],
        [1, 64],
        [2, 7, 32],
        [2, 7, 64],
    ]
    shapes.write_bytes(shapes.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    tune(shapes=shapes)
    assert "sources: user\n" in python(script, RANK="1").stdout


def test_a_released_shapes_file_opens_and_its_released_entries_are_tuned_again(tmp_path, monkeypatch):
    shapes = ROOT / "tests/fixtures/shapes-1.json"
    assert [case.name for case in shape_files.read(shapes)] == [
        "ada_rms_norm",
        "ada_rms_norm backward",
        "adam stochastic",
    ]
    monkeypatch.setenv("FUSED_OPS_BACKEND", "interpreter")
    (tmp_path / "configs").mkdir()
    table = shutil.copyfile(ROOT / "tests/fixtures/table-1.json", tmp_path / "configs/interpreter.json")
    assert [[tuned.kernel for tuned in tune("adam", shapes=shapes)] for _ in range(2)] == [["adam_update"], []]
    assert (len(tuned_tables.load(table, INTERPRETER)), len(tuned_tables.outdated(table, INTERPRETER))) == (4, 3)


def unusual_calls():
    def adamw(*dtypes, step=torch.float32):
        params, grads, *moments = ([randn(40, dtype=dtype).abs()] for dtype in dtypes)
        steps = [torch.ones((), dtype=step, device=DEVICE)]
        fused_ops.adamw_step_(params, grads, *moments[:2], steps, lr=0.1, max_exp_avg_sqs=(*moments[2:], None)[0])

    adamw(torch.bfloat16, torch.float32, torch.bfloat16, torch.float32)
    adamw(*[torch.float16] * 4, torch.bfloat16, step=torch.int64)
    for rounding in ("nearest", "stochastic"):
        (param := randn(40, dtype=torch.bfloat16)).grad = randn(40, dtype=torch.bfloat16)
        optimizer = fused_ops.optim.AccumulatingAdam([param], rounding=rounding)
        optimizer.accumulate()
        optimizer.step()
    (param := randn(40, dtype=torch.float16)).grad = randn(40, dtype=torch.float16)
    fused_ops.optim.Adam([param], weight_decay=0.1, rounding="kahan", ema_decay=0.5).step()

    (param := randn(40, dtype=torch.bfloat16)).grad = randn(40, dtype=torch.bfloat16)
    fused_ops.clip_grad_norm_(param, 1.0)
    fused_ops.foreach_norm([param])
    fused_ops.foreach_copy_([randn(40)], [param])

    x, gate = randn(2, 8, 16).requires_grad_(), randn(2, 16).requires_grad_()
    fused_ops.ada_layer_norm(x, gate.detach(), gate).sum().backward()
    fused_ops.modulate(x, randn(1, 8, 16).requires_grad_(), gate).sum().backward()
    fused_ops.gated_residual(x, x, gate.detach()).sum().backward()
    transposed = randn(2, 16, 8).mT
    fused_ops.gated_residual(transposed, transposed, gate.detach(), transposed_result=True)
    for result in (0, 1):
        fused_ops.gated_residual_ada_rms_norm(x, x, gate, gate)[result].sum().backward()
    fused_ops.gated_residual_ada_rms_norm(x, x, scale=gate)[1].sum().backward()
    x = randn(2, 3, 8, 16, dtype=torch.bfloat16).requires_grad_()
    for rows in (1, 8):  # broadcast over only one of the batch dimensions
        fused_ops.modulate(x, *randn(2, 2, 1, rows, 16, dtype=torch.bfloat16).requires_grad_()).sum().backward()


def test_every_recorded_call_tunes_and_then_uses_its_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(contest, "space", lambda *_: [[{"programs_per_core": 1}]])
    with monkeypatch.context() as patch:
        patch.setenv("FUSED_OPS_RECORD", str(tmp_path / "shapes.json"))
        unusual_calls()
    tune(shapes=tmp_path / "shapes.json")
    with fused_ops.record_launches() as launches:
        unusual_calls()
    assert {launch.config_source for launch in launches if KERNELS[launch.kernel].is_tunable} == {"user"}


def test_a_broken_offline_compiler_is_told_from_bad_candidates(monkeypatch, capsys):
    class Broken:
        def submit(self, job):
            (future := Future()).set_result(Outcome(["does not compile: no licence"]))
            return future

    monkeypatch.setattr(tuner, "_compilers", lambda context: contextlib.nullcontext(Broken()))
    finished = tune(**SMALL)
    output = unwrapped(capsys.readouterr().out)
    assert "fails on the default of modulate_forward too (does not compile: no licence)" in output
    assert len(finished) == 3
    assert not any("compile" in reason for tuned in finished for _, reason in tuned.dropped)


@pytest.mark.parametrize("spared", [0, 1], ids=["even the default", "all but the default"])
def test_nothing_is_saved_as_timed_if_no_candidate_runs(spared, monkeypatch):
    monkeypatch.setattr(contest, "space", lambda *_: [[{"programs_per_core": 3}]])
    context = scope.context_for(DEVICE)
    run = context.executor.run

    def broken(call, pointers):
        if call.config.programs_per_core == 3 or not spared:
            raise RuntimeError("no compiler")
        run(call, pointers)

    monkeypatch.setattr(context.executor, "run", broken)
    with pytest.raises(fused_ops.ArgumentError, match=r"nothing was tuned: .*no compiler"):
        tune(**SMALL)
    assert tuned_tables.load(lookup.tables_for(context)["user"].path, context.target) == []


def test_an_entry_that_no_longer_compiles_is_replaced(monkeypatch):
    monkeypatch.setattr(contest, "space", lambda *_: [[{"programs_per_core": 1}]])
    monkeypatch.setattr(lookup, "_rejected", set())
    selection, context = {"op": "foreach_addcmul_", "shape": "1x1x64"}, scope.context_for(DEVICE)
    tune(**selection)
    (entry,) = tuned_tables.load(path := lookup.tables_for(context)["user"].path, context.target)
    tuned_tables.merge(path, context.target, [entry | {"config": entry["config"] | {"blocks_per_program": 7}}])
    run = context.executor.run

    def refusing(call, pointers):
        assert call.config.blocks_per_program != 7
        run(call, pointers)

    monkeypatch.setattr(context.executor, "run", refusing)
    tune(**selection, retune=True)
    assert tuned_tables.load(path, context.target)[0]["config"]["blocks_per_program"] != 7


def test_a_case_that_is_too_large_is_skipped_and_the_sweep_goes_on(tmp_path, monkeypatch, capsys):
    shapes = [[2**12, 2**12, 2**12], [2, 16, 32], [2, 16, 64]]
    calls = [{"op": "modulate", "shape": shape, "operands": {"x": "float32"}} for shape in shapes]
    (path := tmp_path / "shapes.json").write_text(json.dumps({"format_version": 1, "calls": calls}))
    rotation = tuner.rotation

    def full_device(case, device):
        if case.shapes[0][2] == 32:
            raise torch.OutOfMemoryError("out of memory")
        return rotation(case, device)

    monkeypatch.setattr(tuner, "rotation", full_device)
    assert [tuned.case for tuned in tune(shapes=path)] == [
        "modulate 2x16x64 float32",
        "modulate backward 2x16x64 float32",
    ]
    output = capsys.readouterr().out
    assert (output.count("Skipped: "), "to resume" in output) == (4, False)


@pytest.mark.parametrize(
    "case",
    [
        row_case("gated_residual_ada_rms_norm", "", (2, 300, 1024), "bfloat16").having("backward"),
        list_case("foreach_addcmul_", "", [(50,), (3, 4)], "float32"),
        list_case("accumulate", "", [(50,)], "float32"),
        adam_case("", [(50,), (3, 4)], "float32", "clip", "ema"),
        adam_case("", [(50,)], "float32", "eps_in_root"),
    ],
    ids=str,
)
def test_the_oracle_is_computed_once_a_case(case):
    trial = build(case, DEVICE)
    first = trial.verdicts()
    trial.run()
    for name in ("_whole_oracle", "_stepped", "_by_torch"):  # whichever of them this trial has
        setattr(trial, name, None)
    assert all(verdict.passed for verdict in first)
    assert trial.verdicts() == first


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ({"op": "modulate"}, "has no 'shape'"),
        ({"op": "modulate", "shape": [1, 0, 2], "operands": {}}, "positive integers"),
        ([], "expected an object"),
        ({"op": ["adam"], "shape": [1, 8], "operands": {}}, "op is"),
        ({"op": "modulate", "shape": [1, 2, 4096.0], "operands": {}}, "positive integers"),
        ({"op": "modulate", "shape": [1, 2, 8], "operands": {"x": "int32"}}, "x is 'int32'"),
        ({"op": "modulate", "shape": [99999] * 3, "operands": {}}, "more than the limit"),
        ({"op": "accumulate", "shape": [10**9, 10**9], "operands": {}}, "tensors, more than the limit"),
        ({"op": "adam", "shape": [1, 8], "operands": {}, "options": ["Stochastic"]}, "options is"),
    ],
)
def test_bad_shapes_file(tmp_path, call, cause):
    (path := tmp_path / "shapes.json").write_text(json.dumps({"format_version": 1, "calls": [call]}))
    with pytest.raises(fused_ops.ArgumentError, match=f"shapes.json has a bad call, number 1: .*{cause}"):
        tune(shapes=path)


@pytest.mark.parametrize(
    "content",
    ["mine", '{"format_version": 1, "calls": [{"shape": [1, 2, 4096.0]}]}', '{"format_version": 1, "calls": [7]}'],
)
def test_recording_never_stops_training(tmp_path, monkeypatch, content):
    (tmp_path / "notes.json").write_text(content)
    os.mkfifo(tmp_path / "pipe")
    names = [tmp_path / "notes.json", tmp_path / "pipe", tmp_path, f"~no-such-user/{tmp_path.name}"]
    for rows, name in enumerate(names, 2):
        monkeypatch.setenv("FUSED_OPS_RECORD", os.fspath(name))
        with pytest.warns(UserWarning, match="not recorded"):
            assert fused_ops.modulate(torch.ones(rows, 8, device=DEVICE)).eq(1).all()
    assert (tmp_path / "notes.json").read_text() == content
