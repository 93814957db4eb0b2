"""What the command prints can be read in 80 columns, and leads with the result."""

import json

import pytest
import torch
from fused_ops_autotune.cli import app
from fused_ops_autotune.terminal import print_table, say
from support import DEVICE, ROOT
from typer.testing import CliRunner

import fused_ops


@pytest.fixture(autouse=True)
def _narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def output_of(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_version():
    assert output_of("--version") == f"fused-ops {fused_ops.__version__}\n"
    assert f"\n## {fused_ops.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        "info",
        "check --op gated_residual_ada_layer_norm --verbose",
        "bench --op gated_residual_ada_layer_norm --shape 2x8x64 --no-compile",
        "bench --help",
        "tune --op gated_residual --shape 2x8x64 --verbose",
        "audit --target sm_90 --op gated_residual_ada_layer_norm --workload flux1 --verbose",
    ],
)
def test_only_a_path_is_wider_than_the_terminal(arguments, capsys):
    assert not app(arguments.split(), standalone_mode=False)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) > 5
    assert [line for line in lines if len(line) > 80 and len(line.split()) > 1] == []


def test_check_has_one_line_for_an_operator_unless_verbose():
    short, verbose = (output_of("check", "--op", "modulate", *options) for options in ([], ["--verbose"]))
    assert "cases meet the accuracy standard" in short.splitlines()[0]
    assert (short.count("modulate"), "eager" in short, "eager" in verbose) == (1, False, True)


def test_a_wide_table_keeps_every_word_and_figure_whole(capsys):
    figures = [f"{number},234,567.8" for number in range(1, 10)]
    print_table(
        "title", ["operator", "empty", *"abcdefghi"], [["gated_residual_ada_layer_norm backward", None, *figures]]
    )
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= 80
    assert set(output.split()) >= {"gated_residual_ada_layer_norm", "backward", *figures}
    assert "empty" not in output


def test_a_sentence_is_wrapped_and_a_path_stays_whole(capsys):
    path = "/a-folder" * 12
    say("word " * 40 + path)
    *sentence, last = capsys.readouterr().out.splitlines()
    assert (max(map(len, sentence)), last) == (79, path)


def test_a_cell_is_not_taken_for_markup(capsys):
    print_table("title", ["shape", "name"], [["[bold]", ":x:"]])
    assert capsys.readouterr().out.split()[-2:] == ["[bold]", ":x:"]


def test_bench_times_recorded_calls(tmp_path, monkeypatch):
    with monkeypatch.context() as recording:
        recording.setenv("FUSED_OPS_RECORD", str(tmp_path / "shapes.json"))
        fused_ops.modulate(torch.ones(3, 7, 96, device=DEVICE), torch.ones(3, 96, device=DEVICE))
    output_of("bench", "--shapes", tmp_path / "shapes.json", "--no-compile", "--json", tmp_path / "run.json")
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert [(one["name"], one["shape"]) for one in results] == [
        ("modulate", [3, 7, 96]),
        ("modulate backward", [3, 7, 96]),
    ]
