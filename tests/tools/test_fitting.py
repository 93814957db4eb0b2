"""How tiles are chosen with no chip. The compiler and the timing model are scripted, by a tile's rows."""

import shutil
from concurrent.futures import Future

import pytest
from fused_ops_autotune import tune
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.lists import list_case
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers import pool, timing_model
from fused_ops_autotune.compilers.hivm import Work
from fused_ops_autotune.compilers.jobs import Outcome, jobs_of
from fused_ops_autotune.tuning import contest, fitting, shipped_tables
from support import DEVICE, ROOT, unwrapped

import fused_ops
from fused_ops.runtime import lookup, scope, tuned_tables

ATLAS = chip("Ascend910B2")
# Its tiles have 4, 8 or 16 rows.
SELECTION = {"op": "modulate", "shape": "1x4096x512", "dtype": "bfloat16"}


def done(result):
    (future := Future()).set_result(result)
    return future


def rows_of(job):
    return dict(job.arguments).get("ROWS")


class Script:
    def __init__(self):
        self.estimates = {4: 3.0, 8: 2.0, 16: 1.0}
        self.outcome = lambda job, stack: Outcome()
        self.compiled = set()

    def submit(self, job, stack=None):
        self.compiled.add(rows_of(job))
        return done(self.outcome(job, stack))

    def estimate(self, question):
        return done(self.estimates.get(rows_of(question.job), 9.0))


@pytest.fixture
def script(monkeypatch):
    script = Script()
    monkeypatch.setattr(pool.Pool, "submit", script.submit)
    monkeypatch.setattr(pool.Pool, "estimate", script.estimate)
    monkeypatch.setattr(pool, "require", lambda target: "scripted")
    monkeypatch.setattr(timing_model, "is_installed", lambda: True)
    return script


def fitted(**options):
    return tune(**SELECTION, target=ATLAS.name, **options)


def forward_plan(shape=SELECTION["shape"]):
    tuned_tables.forget()
    scope.forget_plans()
    return jobs_of(workloads.select("modulate", shape=shape)[0], ATLAS)[0][0]


def test_only_the_tile_with_the_best_estimate_is_compiled(script, capsys):
    script.estimates = {4: 3.0, 8: 1.0, 16: 2.0}
    assert [one.best["block_rows"] for one in fitted()] == [8, 8]
    assert script.compiled == {8}
    assert (forward_plan().source, forward_plan().config.block_rows) == ("user", 8)
    assert "these are estimates, not speeds" in unwrapped(capsys.readouterr().out)
    assert fitted() == []
    assert len(fitted(retune=True)) == 2


def test_of_equal_estimates_the_smaller_tile_wins(script):
    script.estimates = {4: 1.02, 8: 1.005, 16: 1.0}
    assert fitted()[0].best["block_rows"] == 8


@pytest.mark.parametrize(
    "outcome",
    [
        Outcome(errors=["does not compile"]),
        Outcome(slowdowns=["lost its double buffering"]),
        Outcome(main_loops=[Work(full_barriers=1, bytes_moved=1024, bursts=1)]),
    ],
    ids=["error", "slowdown", "limit"],
)
def test_the_best_estimate_does_not_excuse_a_miss(script, outcome):
    script.outcome = lambda job, stack: outcome if rows_of(job) == 16 else Outcome()
    forward = fitted()[0]
    assert forward.best["block_rows"] == 8
    assert [changes["block_rows"] for changes, _ in forward.dropped] == [16]


def test_no_estimate_is_worth_the_second_buffer(script):
    """The tile of 4 rows is also tried with one buffer, which the model cannot tell from two."""
    script.estimates = {4: 1.0, 8: 2.0, 16: 3.0}
    script.outcome = lambda job, stack: Outcome(["full"] * (rows_of(job) == 4 and dict(job.options)["multibuffer"]))
    best = fitted()[0].best
    assert (best["block_rows"], best["multibuffer"]) == (8, True)


def test_nothing_is_saved_if_no_tile_passes(script):
    script.outcome = lambda job, stack: Outcome(["does not compile"])
    with pytest.raises(fused_ops.ArgumentError, match=r"nothing was tuned.*no tile that passes"):
        fitted()
    assert forward_plan().source == "heuristic"


def test_only_an_ascend_can_be_absent():
    with pytest.raises(fused_ops.ArgumentError, match="expected an Ascend"):
        tune(**SELECTION, target="sm_90")


def test_a_timed_entry_is_never_replaced_and_comes_before_a_nearer_fitted_one(script):
    plan = forward_plan()
    entry = tuned_tables.new_entry(plan, plan.report.config | {"block_rows": 2}, method="timed")
    tuned_tables.merge(lookup.tables_for(plan.context)["user"].path, ATLAS, [entry])
    assert [one.kernel for one in fitted(retune=True)] == ["modulate_backward"]
    assert len(tune(**SELECTION | {"shape": "1x64x512"}, target=ATLAS.name)) == 2
    assert [forward_plan(shape).config.block_rows for shape in ("1x4096x512", "1x64x512")] == [2, 2]


def test_timing_replaces_a_fitted_entry(monkeypatch):
    monkeypatch.setattr(contest, "space", lambda *_: [])
    small = {"op": "gelu_tanh", "shape": "1x4x64", "dtype": "float32"}
    assert len(tune(**small)) == 2
    table = lookup.tables_for(scope.context_for(DEVICE))["user"]
    first, second = tuned_tables.load(*table)
    tuned_tables.write(*table, [first | {"method": tuned_tables.FITTED}, second])
    assert [one.kernel for one in tune(**small)] == [first["kernel"]]
    assert {entry["method"] for entry in tuned_tables.load(*table)} == {"timed"}


def test_a_tile_that_only_sometimes_fits_is_not_chosen(script, monkeypatch):
    monkeypatch.setitem(fitting._UNRELIABLE_TILES, "modulate_forward", ["16x512"])
    assert [one.best["block_rows"] for one in fitted()] == [8, 16]


def test_no_shipped_tile_is_one_that_only_sometimes_fits():
    plans = [plan for case in workloads.select() for plan, _ in jobs_of(case, ATLAS) if len(case.shapes) < 3]
    assert not [
        one for one in plans if one.config.describe_tile() in fitting._UNRELIABLE_TILES.get(one.kernel.name, [])
    ]


def test_a_shipped_table_outlives_a_failed_rebuild(script, tmp_path, monkeypatch):
    monkeypatch.setattr(tuned_tables, "SHIPPED_DIR", tmp_path)
    monkeypatch.setattr(workloads, "select", lambda **_: [list_case("accumulate", "", [(9,)], "float32")])
    table = shutil.copyfile(ROOT / "tests/fixtures/table-1-ascend910b4.json", tmp_path / "ascend910b4.json")
    before = table.read_bytes()
    script.outcome = lambda job, stack: Outcome(["does not compile"] if stack and stack.bishengir == "broken" else [])
    with pytest.raises(SystemExit, match="no tile that passes"):
        shipped_tables.main("Ascend910B4", "python", "working", "broken")
    assert table.read_bytes() == before
    shipped_tables.main("Ascend910B4", "python", "working")
    assert [one["kernel"] for one in tuned_tables.load(table, chip("Ascend910B4"))] == ["accumulate"]
    assert list(tmp_path.iterdir()) == [table]
