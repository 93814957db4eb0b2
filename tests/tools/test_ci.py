"""CI leaves no case out for good, and runs the same targets wherever it runs."""

import itertools
import json
import os
import re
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
    return lambda number, parts, turn: [item.nodeid for item in conftest._part_of(items, number, parts, turn)]


def test_the_parts_of_a_turn_have_each_case_once_and_so_have_the_turns_of_a_part(dealt):
    assert sorted(name for number in range(1, 7) for name in dealt(number, 6, 40)) == sorted(CASES)
    assert sorted(name for turn in range(40, 46) for name in dealt(3, 6, turn)) == sorted(CASES)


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


@pytest.mark.parametrize(
    ("target", "targets", "compilers"), [("audit-gpu", 7, 1), ("audit-cpu", 5, 2), ("audit-ascend", 3, 3)]
)
def test_each_target_and_compiler_of_the_audit_meets_every_share(make, target, targets, compilers):
    shares, seen = 3 * targets, set()
    for turn in range(shares * compilers):
        output = make("-n", target, "AUDIT_EVERY=3", f"TURN={turn}")
        audits = re.findall(rf"^(.*) audit --target (\S+) --part (\d+)/{shares}$", output, re.M)
        assert len({share for *_, share in audits}) == targets
        seen |= set(audits)
    assert {int(share) for *_, share in seen} == set(range(1, shares + 1))
    assert len(seen) == targets * compilers * shares


def test_github_runs_the_commands_of_make_ci(make):
    def commands(*targets):
        lines = make("-n", "--no-print-directory", "WORKERS=1", "AUDIT_EVERY=3", *targets).splitlines()
        return {line for line in lines if not line.startswith(("make ", "echo "))}

    targets = json.loads(make("-s", "ci-targets"))
    assert set(itertools.chain(*map(commands, targets))) == commands("ci")
    assert set(re.findall(r"^(test[\w.-]*):", (ROOT / "Makefile").read_text(), re.M)) - set(targets) == {"test-slow"}
    workflow = (ROOT / ".github/workflows/ci.yml").read_text()
    assert re.findall(r"\bmake ([^)\n]*)", workflow) == ["-s ci-targets", "${{ matrix.target }}"]
    assert "target: ${{ fromJSON(needs.list.outputs.targets) }}" in workflow
