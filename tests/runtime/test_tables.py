import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fused_ops_autotune.cases import shape_files, workloads
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.chips import CHIPS
from fused_ops_autotune.compilers.jobs import jobs_of
from fused_ops_autotune.info import print_info
from support import INTERPRETER, ROOT, unwrapped

import fused_ops
from fused_ops.runtime import lookup, scope, tuned_tables
from fused_ops.runtime.specs import KERNELS

CONFIG = {"block_h": 64, "block_rows": 2, "rows_per_program": 2, "programs_per_core": 0, "hold_modulation": True}
VARIANT = "x=float32[] scale=float32 shift=float32"


def entry(shape=(2, 16, 64), **changes):
    kernel = KERNELS["ada_layer_norm_forward"]
    where = {"kernel": kernel.name, "variant": VARIANT, "shape": list(shape)}
    return where | {"config": CONFIG | changes, "revision": kernel.revision}


def chosen(batch=2, seq=16, width=64):
    with fused_ops.use_backend("interpreter"), fused_ops.record_launches(dry_run=True) as launches:
        fused_ops.ada_layer_norm(torch.ones(batch, seq, width), torch.ones(width), torch.ones(width))
    return launches[0].config_source, launches[0].config["block_rows"]


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "configs/interpreter.json"
    assert tuned_tables.merge(path, INTERPRETER, [entry()])
    return path


def test_look_up_order(table, tmp_path, monkeypatch):
    monkeypatch.setattr(tuned_tables, "SHIPPED_DIR", tmp_path / "shipped")
    tuned_tables.merge(
        tmp_path / "shipped/interpreter.json", INTERPRETER, [entry(block_rows=4), entry((2, 16, 512), block_h=512)]
    )
    with fused_ops.use_config("ada_layer_norm_forward", block_rows=8):
        assert chosen() == ("override", 8)
    assert [chosen(width=width)[0] for width in (64, 512, 4096)] == ["user", "shipped", "heuristic"]


def test_nearest_valid_entry(table):
    tuned_tables.merge(table, INTERPRETER, [entry((2, 4096, 64), block_rows=32)])
    assert [chosen(3, 20), chosen(1, 3000), chosen(width=60)] == [("user", 2), ("user", 32), ("user", 2)]
    assert chosen(width=72)[0] == "heuristic"  # the entry's tile would not hold the row


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_editors(table, encoding):
    table.write_bytes(table.read_text().replace("\n", "\r\n").encode(encoding))
    assert chosen() == ("user", 2)


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:50], "corrupt"),
        (lambda text: "[]", r"corrupt: it holds \[\]; expected an object"),
        (lambda text: "{}", "corrupt: it has no format_version"),
        (lambda text: '{"format_version": 1}', "corrupt: it has no entries"),
        (edited(entries={}), "corrupt: its entries is {}; expected a list"),
        (edited(format_version=1.0), r"corrupt: its format_version is 1\.0; expected an integer"),
        (edited(format_version="1"), 'corrupt: its format_version is "1"'),
        (edited(format_version=True), "corrupt: its format_version is true"),
        (edited(format_version=0), "corrupt: its format_version is 0"),
        (edited(format_version=2), "newer"),
        (lambda text: text + " " * 2**24, "larger than the limit of 16 MiB"),
        (edited(entries=[entry()] * 20_001), "more than the limit of 20,000"),
        (edited(note=json.loads("[" * 16 + "]" * 16)), "nested deeper than the limit of 16"),
        (lambda text: "[" * 100_000, "nested deeper than the limit of 16"),
        (edited(device="other"), "for the device"),
        (edited(entries=[entry(block_rows=0), 7]), "block_rows is 0"),
        (edited(entries=[entry(block_rows=4096, block_h=2**20)]), "more than"),
        (edited(entries=[entry(block_h="64")]), "block_h is '64'"),
        (edited(entries=[entry() | {"config": {"block_h": 64}}]), "lacks"),
        (edited(entries=[entry((0, 1, 64))]), "shape"),
    ],
)
def test_a_bad_table_warns_once_and_the_next_source_is_used(table, damage, cause):
    table.write_text(damage(table.read_text()))
    with pytest.warns(UserWarning, match=cause) as caught:
        sources = {chosen(seq=seq)[0] for seq in (16, 17)}
    assert sources == {"heuristic"}
    assert [str(table) in str(warning.message) for warning in caught] == [True]


def test_writing_keeps_what_it_cannot_use(table):
    newer = edited(format_version=2)(table.read_text())
    table.write_text(newer)
    with pytest.warns(UserWarning, match="newer"):
        assert not tuned_tables.merge(table, INTERPRETER, [entry()])
    assert table.read_text() == newer
    table.write_text("broken")
    assert tuned_tables.merge(table, INTERPRETER, [entry()])
    assert table.with_suffix(".json.bak").read_text() == "broken"


def test_a_read_only_table_is_read_but_not_written(table):
    table.chmod(0o444)
    with pytest.warns(UserWarning, match="read-only"):
        assert not tuned_tables.merge(table, INTERPRETER, [entry(block_rows=8)])
    assert chosen() == ("user", 2)


def test_a_linked_table_stays_a_link(table, tmp_path):
    shared = table.rename(tmp_path / "shared.json")
    shared.chmod(0o664)
    table.symlink_to(shared)
    assert tuned_tables.merge(table, INTERPRETER, [entry(block_rows=8)])
    assert (table.is_symlink(), shared.stat().st_mode & 0o777, chosen()) == (True, 0o664, ("user", 8))
    shared.write_text("broken")
    assert tuned_tables.merge(table, INTERPRETER, [entry()])
    assert (table.is_symlink(), shared.with_suffix(".json.bak").read_text()) == (True, "broken")


def test_a_pipe_or_an_unknown_home_costs_a_warning(table, monkeypatch):
    table.unlink()
    os.mkfifo(table)
    with pytest.warns(UserWarning, match="not a regular file"):
        assert chosen()[0] == "heuristic"
    monkeypatch.setenv("FUSED_OPS_CONFIG_DIR", "~no-such-user/tables")
    with pytest.warns(UserWarning, match="no user has that name"):
        assert chosen()[0] == "heuristic"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Returns a table as the first release wrote it."""
    monkeypatch.setenv("FUSED_OPS_BACKEND", "interpreter")
    (tmp_path / "configs").mkdir()
    return shutil.copyfile(ROOT / "tests/fixtures/table-1.json", tmp_path / "configs/interpreter.json")


@pytest.mark.filterwarnings("error:fused_ops")
def test_a_released_table_is_used_and_info_suggests_tuning(released, capsys):
    document = json.loads(released.read_text())
    with fused_ops.record_launches() as launches:
        for case in shape_files.read(ROOT / "tests/fixtures/shapes-1.json"):
            assert all(verdict.passed for verdict in build(case, torch.device("cpu")).verdicts())
    used = {launch.kernel: launch.config for launch in launches if launch.config_source == "user"}
    assert used == {one["kernel"]: one["config"] for one in document["entries"]}
    print_info()
    assert "4 entries" in (output := unwrapped(capsys.readouterr().out))
    assert "tuning again may help" in output


def test_released_entries_outlive_a_merge_and_stay_marked_until_tuned(released):
    old = json.loads(released.read_text())["entries"]
    for new in ([entry()], [old[0] | {"revision": KERNELS[old[0]["kernel"]].revision}]):
        assert tuned_tables.merge(released, INTERPRETER, new)
    kept = {tuned_tables.key(one): one["config"] for one in tuned_tables.load(released, INTERPRETER)}
    assert kept == {tuned_tables.key(one): one["config"] for one in (*old, entry())}
    assert tuned_tables.outdated(released, INTERPRETER) == set(map(tuned_tables.key, old[1:]))


def test_only_an_entry_that_cannot_work_is_dropped_from_an_old_table(released):
    old = json.loads(released.read_text())["entries"]
    released.write_text(edited(triton="2.0.0", entries=[*old, entry() | {"kernel": "gone"}])(released.read_text()))
    with pytest.warns(UserWarning, match="1 impossible entries.*entry 5: no kernel of that name"):
        assert tuned_tables.load(released, INTERPRETER) == old


@pytest.mark.filterwarnings("error:fused_ops")
def test_a_gpu_table_without_the_newer_parameters_is_used(tmp_path):
    """The first release's had no `max_registers` and no `sum_by_thread`. It was timed without either."""
    h100, (case, *_) = CHIPS["sm_90"], workloads.select("ada_layer_norm", "flux1")
    ((plan, _),) = jobs_of(case, h100)
    stored = CONFIG | {"block_h": 4096, "num_warps": 8, "num_stages": 1, "evict_first": False}
    old = entry(case.shapes[0]) | {"variant": plan.problem.variant, "config": stored}
    del old["revision"]
    assert tuned_tables.merge(tuned_tables.path_in(tmp_path / "configs", h100), h100, [old])
    scope.forget_plans()
    ((plan, _),) = jobs_of(case, h100)
    assert plan.report.config_source == "user"
    assert plan.report.config == stored | {"max_registers": 0, "sum_by_thread": False}


def test_concurrent_writers_merge(table):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seq: tuned_tables.merge(table, INTERPRETER, [entry((1, seq, 64))]), range(1, 21)))
    assert len(tuned_tables.load(table, INTERPRETER)) == 21


@pytest.mark.filterwarnings("error:fused_ops")
@pytest.mark.parametrize("target", [t for t in CHIPS.values() if t.backend == "ascend"], ids=lambda t: t.name)
def test_shipped_tables_are_fresh_and_used(target):
    """If this fails after a kernel's revision was raised, run `make tables`."""
    tuned_tables.forget()
    scope.forget_plans()
    ((plan, _),) = jobs_of(workloads.select("foreach_addcmul", "dit-xl")[0], target)
    assert plan.report.config_source == "shipped"
    table = lookup.tables_for(plan.context)["shipped"]
    assert not tuned_tables.outdated(*table)
    assert {one["method"] for one in tuned_tables.load(*table)} == {"fitted, not timed"}


def test_the_h100s_table_is_fresh_and_used():
    """If this fails after a kernel's revision was raised, tune it again on an H100, or delete its entries."""
    tuned_tables.forget()
    scope.forget_plans()
    ((plan, _),) = jobs_of(workloads.select("foreach_addcmul", "dit-xl")[0], CHIPS["sm_90"])
    assert plan.report.config_source == "shipped"
    table = lookup.tables_for(plan.context)["shipped"]
    assert not tuned_tables.outdated(*table)
    assert {one["method"] for one in tuned_tables.load(*table)} == {"timed"}


def test_a_chips_own_shipped_table_comes_before_the_one_that_it_shares(tmp_path, monkeypatch):
    ((plan, _),) = jobs_of(workloads.select("foreach_addcmul", "dit-xl")[0], CHIPS["Ascend910B4"])
    monkeypatch.setattr(tuned_tables, "SHIPPED_DIR", tmp_path)
    assert lookup.tables_for(plan.context)["shipped"].path == tmp_path / "ascend910b2.json"
    own = shutil.copyfile(ROOT / "tests/fixtures/table-1-ascend910b4.json", tmp_path / "ascend910b4.json")
    assert lookup.tables_for(plan.context)["shipped"] == (own, plan.context.target)
