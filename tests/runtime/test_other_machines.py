"""Apple's and Intel's GPUs, Windows, macOS, and machines that lack a tool."""

import importlib.metadata
import importlib.util
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers import pool, sass
from fused_ops_autotune.compilers.jobs import MissingCompiler
from packaging.requirements import Requirement
from support import ROOT, python

from fused_ops import backends

CPU = torch.device("cpu")


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["handles", "high"])
def test_a_device_whose_pointers_are_not_addresses(kind):
    done = python(Path(__file__).with_name("other_device.py"), kind, CUDA_VISIBLE_DEVICES="")
    assert len(done.stdout.split()) == 4


@pytest.mark.parametrize(("system", "expected"), [("linux", ["triton"]), ("win32", ["triton-windows"]), ("darwin", [])])
def test_the_triton_extra_names_what_each_system_has(system, expected):
    line = re.search(r"(?m)^triton = \[(.*)\]$", (ROOT / "pyproject.toml").read_text())[1]
    requirements = map(Requirement, re.findall(r'"(.*?)"', line))
    assert [one.name for one in requirements if one.marker.evaluate({"sys_platform": system})] == expected


def test_cpu_tensors_on_windows_get_plain_pytorch_and_the_true_reason(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    choice = backends.choose(CPU, None)
    assert (choice.backend, "Windows" in choice.reason, "apt" in choice.reason) == (backends.TORCH, True, False)


@pytest.mark.parametrize(("system", "advice"), [("darwin", "no build for macOS"), ("win32", "install triton-windows")])
def test_the_advice_about_triton_suits_the_system(monkeypatch, system, advice):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    choice = backends.choose(torch.device("cuda"), None)
    assert (choice.backend, advice in choice.reason) == (backends.TORCH, True)


@pytest.mark.parametrize("named", [None, "no-such-cc"])
def test_a_gpu_with_no_c_compiler_gets_plain_pytorch(monkeypatch, tmp_path, named):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", named or "")
    choice = backends.choose(torch.device("cuda"), None)
    assert (choice.backend, choice.is_slower, (named or "gcc") in choice.reason) == (backends.TORCH, True, True)


def test_a_missing_cuobjdump_is_named(monkeypatch):
    """`audit` reports this error, and `tune` goes on without the compilers."""
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(MissingCompiler, match="cuobjdump"):
        pool.require(chip("sm_89"))


def test_a_branch_with_an_operand_after_its_target():
    load, branch = sass.Instruction(0x10, "LDG", ["128"], "R0"), sass.Instruction(0x20, "BRA", [], "0x10 ?trans5")
    assert sass.main_loop([sass.Instruction(0, "MOV", [], ""), load, branch], read_bytes=16) == [load, branch]


def test_no_array_of_addresses_has_numpys_default_integer():
    """It has 32 bits in numpy 1 on Windows."""
    sources = [path.read_text() for path in (ROOT / "fused_ops/multi_tensor").glob("*.py")]
    arrays = [line for source in sources for line in source.splitlines() if "np.array(" in line]
    of_addresses = [line for line in arrays if re.search(r"address|span_bytes|starts", line)]
    assert of_addresses
    assert [line for line in of_addresses if "np.int64" not in line] == []


@pytest.mark.integration
def test_a_copy_with_no_entry_points_can_register_its_backends():
    lines = [
        "import importlib.metadata, torch, fused_ops",
        "none = importlib.metadata.EntryPoints([])",
        "importlib.metadata.entry_points = lambda **_: none",
        "assert 'fused_ops' not in torch.compiler.list_backends()",
        "fused_ops.register_backends(), fused_ops.register_backends()",
        "print(torch.compile(lambda x: x + 1, backend='fused_ops_eager')(torch.zeros(())).item())",
    ]
    assert python("-c", "\n".join(lines)).stdout.strip() == "1.0"
