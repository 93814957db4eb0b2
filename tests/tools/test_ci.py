"""CI leaves no case out for good, and runs the same targets wherever it runs."""

import json
import os
import re
import runpy
import shutil
import subprocess
import types

import pytest
from support import ROOT, python

CASES = [
    "file.py::test_alone",
    *(f"file.py::test_{name}[{case}]" for name in range(60) for case in range(1 + name % 5)),
]


@pytest.fixture
def dealt(request):
    conftest = request.config.pluginmanager.get_plugin(str(ROOT / "tests/conftest.py"))
    items = [
        types.SimpleNamespace(
            nodeid=name, get_closest_marker=lambda _: None, **{"callspec": None} if "[" in name else {}
        )
        for name in CASES
    ]
    return lambda number, parts, turn: [item.nodeid for item in conftest._part_of(items, [number], parts, turn)]


def test_the_parts_of_a_turn_have_each_case_once_and_so_have_the_turns_of_a_part(dealt):
    assert sorted(name for number in range(1, 7) for name in dealt(number, 6, 40)) == sorted(CASES)
    assert sorted(name for turn in range(40, 46) for name in dealt(3, 6, turn)) == sorted(CASES)


def test_a_range_of_parts(request):
    conftest = request.config.pluginmanager.get_plugin(str(ROOT / "tests/conftest.py"))

    def parsed(part):
        return conftest._part(types.SimpleNamespace(getoption=lambda _: part))

    assert (parsed("2-6/6"), parsed("1/6")) == ((range(2, 7), 6), (range(1, 2), 6))
    for bad in ("0/6", "3-2/6", "2-7/6", "2"):
        with pytest.raises(pytest.UsageError, match="expected K/N"):
            parsed(bad)


def test_every_part_gets_tests_with_few_cases(dealt):
    assert min(len(dealt(number, 6, 0)) for number in range(1, 7)) > len(CASES) / 12


def test_a_part_says_how_to_repeat_it():
    def collected(*options, **environment):
        arguments = ["-m", "pytest", "-q", "--collect-only", ROOT / "tests/runtime/test_tables.py", *options]
        output = python(*arguments, **environment).stdout
        return re.findall(r"::test_.*", output), re.search(r"give pytest `(.*?)`", output)[1].split()

    first, options = collected("--part=2/3", "--turn=8", PYTHONHASHSEED="1")
    assert first
    assert collected(*options, PYTHONHASHSEED="2") == (first, ["--part", "2/3", "--turn", "8"])


@pytest.fixture
def make(tmp_path):
    """Runs a copy of the Makefile that is in no checkout, as that of a source distribution is."""
    for name in ("Makefile", "pyproject.toml", "requirements-dev.txt", "requirements-newest.txt"):
        shutil.copy(ROOT / name, tmp_path)
    environment = {"PATH": os.environ["PATH"], "GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}

    def run(*arguments):
        done = subprocess.run(["make", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_turn_follows_the_commit(make, tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, check=True, capture_output=True)

    def turns(*settings):
        return {int(turn) for turn in re.findall(r"(?:--turn |TURN=)(\d+)", make("-n", "ci", *settings))}

    assert turns() == {0}
    git("init")
    git("commit", "--allow-empty", "-m", "First")
    assert turns() == {int(git("rev-parse", "HEAD").stdout[:7], 16)}
    assert turns("TURN=5") == {5}


@pytest.fixture(scope="module")
def audit():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / ".ci/audit.py")))


@pytest.mark.parametrize(("vendor", "compilers"), [("GPUS", 1), ("CPUS", 2), ("NPUS", 4)])
def test_each_target_and_compiler_of_the_audit_meets_every_share(audit, vendor, compilers):
    targets = getattr(audit, vendor)
    parts, seen = 4 * len(targets), set()
    for turn in range(parts * compilers):
        shares = [share for share in audit.shares_of_a_turn(turn, every=4) if share.target in targets]
        assert len({share.part for share in shares}) == len(targets)
        seen |= set(shares)
    assert {share.part for share in seen} == {f"{number}/{parts}" for number in range(1, parts + 1)}
    assert len(seen) == len(targets) * compilers * parts


def audit_compilers(commands):
    """Returns the compilers that these commands give to .ci/audit.py."""
    commands = commands.replace("\\\n", "")
    older = re.search(r"for version in ([^;]*);.*\.ci/audit\.py .* npu-ir-\$version;", commands)[1].split()
    return {*re.findall(r"\.ci/audit\.py .* ([\w-]+)(?<!done)$", commands, re.M), *(f"npu-ir-{one}" for one in older)}


def test_make_runs_every_share_of_the_audit(audit, make):
    assert audit_compilers(make("-n", "audit", "FULL=1")) == {share.compiler for share in audit.full_shares()}
    for turn, older in zip((26, 27, 54), audit.NPU_IRS, strict=True):
        waiting = set(audit.NPU_IRS) - {older}
        dealt = {share.compiler for share in audit.shares_of_a_turn(turn, every=4)}
        assert audit_compilers(make("-n", "audit", f"TURN={turn}")) == dealt - waiting


def test_github_runs_the_commands_of_make_ci(make):
    def commands(*arguments):
        lines = make("-n", "--no-print-directory", *arguments).splitlines()
        return {line for line in lines if not line.startswith(("make ", "echo ", ".ci/times.sh "))}

    targets = json.loads(make("-s", "ci/list"))
    assert commands("IN_CI=1", "WORKERS=0", "SHARE_EVERY=2", "AUDIT_EVERY=4", *targets) == commands("ci")
    parts = set(re.findall(r"^(test|ci/[\w.-]+):", (ROOT / "Makefile").read_text(), re.M))
    assert parts - set(targets) == {"ci/list", "ci/slow"}
    workflow = (ROOT / ".github/workflows/ci.yml").read_text()
    assert re.findall(r"\bmake ([^)\n]*)", workflow) == ["-s ci/list", "${{ matrix.target }}"]
    assert "target: ${{ fromJSON(needs.list.outputs.targets) }}" in workflow


def test_every_path_that_make_gives_pytest_exists():
    """pytest accepts a `--deselect` of a file that is gone."""
    paths = set(re.findall(r"\b(?:tests|bench)/[\w/]+(?:\.py)?(?=\s)", (ROOT / "Makefile").read_text()))
    assert "tests/ptx/test_launch.py" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("fails", [False, True])
def test_make_ci_runs_every_part_and_prints_its_time(make, tmp_path, fails):
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    with (tmp_path / "Makefile").open("a") as makefile:
        makefile.write(f"first:\n\t@echo one >&2; exit {int(fails)}\nsecond:\n\t@echo two\n")
    (tmp_path / ".venvs/pip").mkdir(parents=True)
    (tmp_path / ".venvs/pip/ready").touch()
    command = ["make", "ci", "CI_PARTS=first second", "ALL_READY=.venvs/pip/ready"]
    done = subprocess.run(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert (done.returncode != 0) == fails
    assert ("one" in done.stderr.split(), "two" in done.stdout.split()) == (True, True)
    rows = re.findall(r"^ +\d+ +\d+  (.*)$", done.stdout, re.M)
    assert sorted(rows) == ["first FAILED" if fails else "first", "second"]
