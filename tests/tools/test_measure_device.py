"""bench/measure_device.sh, over a stand-in for Python that notes each command and writes its files."""

import json
import os
import subprocess
import sys

import pytest
import typer
from fused_ops_autotune.cli import app
from support import ROOT

STAND_IN = """
import json, os, pathlib, signal, sys
arguments, environment = sys.argv[1:], os.environ
if arguments[0] == "-c":
    sys.exit(any(name in arguments[1] for name in environment["MISSING"].split()))
table = pathlib.Path(environment["FUSED_OPS_CONFIG_DIR"], "chip.json")
call = {"arguments": arguments, "tuned": table.exists(), "cache": environment["TRITON_CACHE_DIR"]}
with open(environment["CALLS"], "a") as file:
    print(json.dumps(call), file=file)
if "tune" in arguments:
    table.write_text('{"entries": []}')
if "bench" in arguments and not table.exists():
    print("UNTUNED: no table")
for option, value in zip(arguments, arguments[1:]):
    if option in ("--json", "--plot"):
        pathlib.Path(value).write_text("{}")
if environment["HANGS"] in arguments:
    signal.pause()
sys.exit(environment["FAILS"] in arguments)
"""


OF_PEERS = "budgets.png compile.json compile.png linear.json"


class Script:
    def __init__(self, folder):
        self.folder = folder
        for name, text in [
            ("python", f"#!{sys.executable} -S{STAND_IN}"),
            ("compute-sanitizer", '#!/bin/sh\nshift 4\nexec "$@" sanitized\n'),
        ]:
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)

    def run(self, out, *stages, **variables):
        calls = self.folder / "calls"
        calls.write_text("")
        environment = {"PATH": f"{self.folder}:{os.environ['PATH']}", "HOME": str(self.folder), "PYTHON": "python"}
        environment |= {"KEPT_TABLES": str(self.folder / "kept"), "CALLS": str(calls)}
        environment |= dict.fromkeys(("MISSING", "HANGS", "FAILS"), "") | variables
        command = [ROOT / "bench/measure_device.sh", self.folder / out, *stages]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        self.calls = [json.loads(line) for line in calls.read_text().splitlines()]
        self.commands = [call["arguments"][2:] for call in self.calls if call["arguments"][1] == "fused_ops_autotune"]
        self.files = sorted(path.name for path in (self.folder / out).glob("*"))
        return done


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.mark.parametrize(
    ("stages", "results"),
    [
        ("", f"{OF_PEERS} dit-xl-budgets.json dit-xl.json operators.json operators.png"),
        ("tests training sanitizer tune rows lists models", "dit-xl.json lists.json lists.png rows.json rows.png"),
    ],
    ids=["default", "released"],
)
def test_stages_call_commands_that_exist_and_time_the_tuned_configs(script, stages, results):
    done = script.run("out", *stages.split())
    assert (done.returncode, "WARNING" in done.stdout) == (0, False), done.stdout + done.stderr
    assert script.files == sorted(["chip.json", "log.txt", *results.split()])
    assert [command[0] for command in script.commands] == ["info", "tune", *["bench"] * results.count(".json")]
    assert all(call["tuned"] for call in script.calls if "bench" in call["arguments"])
    assert {call["cache"] for call in script.calls} == {str(script.folder / ".triton/cache")}
    assert any("sanitized" in call["arguments"] for call in script.calls)
    for name, *options in script.commands:
        parsed = typer.main.get_command(app).commands[name].make_context(name, options).params
        assert parsed.get("budget") is None or 0 < parsed["budget"] < 500
    paths = [word for call in script.calls for word in call["arguments"] if word.startswith("tests/")]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_a_later_command_gets_the_table_back_or_warns(script):
    assert "WARNING: some results are of untuned configs" in script.run("first", "rows").stdout
    script.run("second", "speed")
    done = script.run("third", "peers", MISSING="diffusers")
    assert ("an earlier run tuned" in done.stdout, "WARNING" in done.stdout) == (True, False)
    assert script.files == sorted(f"{OF_PEERS} chip.json dit-blocks-budgets.json dit-blocks.json log.txt".split())


def test_a_failure_is_reported_and_costs_no_other_step(script):
    done = script.run("out", FAILS="sanitized")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Failed stages: check")
    assert len(script.commands) == 7


def test_a_step_that_hangs_is_stopped(script):
    done = script.run("out", "tune", HANGS="tune", STAGE_SECONDS="3", REHEARSE="1")
    assert (done.returncode, "CUT SHORT" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    ("stages", "variables", "words"),
    [
        (["check", "sped"], {}, "unknown stage sped"),
        ([], {"STAGE_SECONDS": "9m"}, "expected a whole number"),
        ([], {"MISSING": "torch"}, "no accelerator"),
    ],
)
def test_nothing_runs_if_it_cannot_all_run(script, stages, variables, words):
    done = script.run("out", *stages, **variables)
    assert (done.returncode, words in done.stderr, script.calls) == (2, True, [])
