"""`bench --sweep` has every public function, calls each through the interface that it names, and checks the result."""

import inspect
import json
import sys

import pytest
from fused_ops_autotune.benchmarking.sweep import command as sweep
from fused_ops_autotune.benchmarking.sweep.matchups import INTERFACES, SIZES
from fused_ops_autotune.cli import app
from support import DEVICE, unwrapped
from typer.testing import CliRunner

import fused_ops
from fused_ops import ArgumentError

COMPUTE_NOTHING = {
    *("Adapter", "ArgumentError", "optim.SharedOptions", "optim.load_planner"),
    *("record_fusions", "record_launches", "register_backends", "unpatch", "use_backend", "use_config"),
}
PACKAGES = {"": fused_ops, "aclnn.": fused_ops.aclnn, "nn.": fused_ops.nn, "optim.": fused_ops.optim}
NAMED = {prefix + name: getattr(package, name) for prefix, package in PACKAGES.items() for name in package.__all__}
PUBLIC = {name: value for name, value in NAMED.items() if callable(value) and name not in COMPUTE_NOTHING}
MATCHUPS = sweep.all_matchups()


def first(function, size, *interfaces):
    return next(one for one in MATCHUPS if (one.function, one.size) == (function, size) and one.interface in interfaces)


def command(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_every_public_function_has_every_size():
    sizes = {name: {one.size for one in MATCHUPS if one.function == name} for name in PUBLIC}
    assert {one.function for one in MATCHUPS} == set(PUBLIC)
    assert {name for name in PUBLIC if sizes[name] != set(SIZES)} == {"patch"}
    assert {one.interface for one in MATCHUPS} == set(INTERFACES)
    assert len({(one.name, one.interface, one.size) for one in MATCHUPS}) == len(MATCHUPS)


def reaches(call, public):
    """Returns whether the call runs that function, or a method of an instance of just that class."""
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    try:
        call()
    finally:
        sys.setprofile(None)
    if isinstance(public, type):
        return any(type(frame.f_locals.get("self")) is public for frame in frames)
    return any(frame.f_code is inspect.unwrap(public).__code__ for frame in frames)


@pytest.mark.parametrize("name", [name for name in PUBLIC if name != "patch"])
def test_a_matchup_calls_the_function_that_it_names(name):
    sides = first(name, "tiny", "eager", "aclnn", "nn").set_up(DEVICE)
    assert sides.is_accurate
    assert reaches(sides.ours, PUBLIC[name])
    assert sides.peers
    for set_up in sides.peers.values():
        assert not reaches(set_up(), PUBLIC[name])


@pytest.mark.parametrize("name", ["modulate", "dequantize", "foreach_add", "optim.AdamW8bit", "optim.Lion"])
def test_a_transposed_input_is_checked_too(name):
    with fused_ops.use_backend("torch"):
        assert first(name, "transposed", "eager").set_up(DEVICE).is_accurate


def test_the_worst_come_first_in_80_columns_and_are_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    ops = "gated_residual_ada_layer_norm,Adafactor"
    result = command(
        "--sweep", "--op", ops, "--size", "tiny", "--no-compile", "--worst", 4, "--json", tmp_path / "s.json"
    )
    lines = json.loads((tmp_path / "s.json").read_text())["results"]
    ratios = [line["peers"][line["fastest_peer"]]["wall_seconds"] / line["wall_seconds"] for line in lines]
    assert result.exit_code == 0
    assert [line["speedup"] for line in lines] == ratios == sorted(ratios)
    assert sorted(line["interface"] for line in lines if line["launches"]) == ["eager"] * 3 + ["patched"] * 2
    assert max(map(len, result.output.splitlines())) <= 80
    printed = [line.split()[-1] for line in result.output.splitlines() if " tiny " in line and "through" not in line]
    assert printed == [f"{ratio:.2f}" for ratio in ratios[:4]]


@pytest.mark.parametrize(("name", "factor"), [("modulate", 1.001), ("linear", 1.02)])
def test_a_wrong_result_fails_the_sweep(monkeypatch, name, factor):
    """On some machines `linear` runs in bfloat16, in which a factor of 1.001 would change nothing."""
    right = getattr(fused_ops, name)
    monkeypatch.setattr(fused_ops, name, lambda **arguments: right(**arguments) * factor)
    result = command("--sweep", "--op", name, "--size", "tiny", "--interface", "eager")
    assert (result.exit_code, unwrapped(result.output).count("INACCURATE")) == (1, 2)


def test_a_compiled_matchup_has_a_compiled_peer():
    sides = first("foreach_mul_", "tiny", "compiled").set_up(DEVICE)
    assert (sides.is_accurate, list(sides.peers)) == (True, ["compile"])


def test_a_budget_ends_the_sweep():
    assert "were not timed" in unwrapped(command("--sweep", "--budget", 0).output)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--sweep --op modulate,softmax", "'softmax'; expected"),
        ("--sweep --size huge", "'huge'; expected"),
        ("--sweep --interface nn --op lion", "no call"),
        ("--sweep --quick", "goes only with"),
        ("--size tiny", "need --sweep"),
    ],
)
def test_bad_options(arguments, cause):
    with pytest.raises(ArgumentError, match=cause):
        command(*arguments.split())
