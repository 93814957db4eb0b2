"""The cache on disk, and machines with no usable compiler."""

import ctypes
import dataclasses
import functools
import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fused_ops_autotune.cli import app
from support import python
from typer.testing import CliRunner

import fused_ops
from fused_ops.backends import cpu
from fused_ops.backends.cpu import binaries, launcher, working_launcher
from fused_ops.backends.cpu.toolchain import CompilerError, Options
from fused_ops.errors import warn_once


@pytest.fixture
def cache(tmp_path, monkeypatch):
    working_launcher()  # this process's own is built elsewhere, whichever test comes first
    monkeypatch.setenv("FUSED_OPS_CACHE_DIR", str(folder := tmp_path / "a cache; $HOME"))
    return folder


def compiles(answer=42, identity=None, contract=False, **changes):
    """Loads a library, and says whether that took a compilation."""
    written = []

    def source():
        written.append(True)
        return f"int answer = {answer};"

    toolchain = dataclasses.replace(working_launcher().toolchain, **changes)
    library = binaries.load(toolchain, "answer", identity or str(answer), source, Options(contract))
    assert ctypes.c_int.in_dll(library, "answer").value == answer
    return bool(written)


def test_the_key_has_source_flags_compiler_and_instruction_set(cache, monkeypatch):
    assert [compiles(), compiles()] == [True, False]
    assert compiles(43)
    assert compiles(contract=True)
    assert compiles(version="a later one")
    assert compiles(instruction_set="another")
    monkeypatch.setattr(binaries, "_translator_digest", lambda: "edited")
    assert compiles()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:4000], lambda data: data[:600] + bytes(64) + data[664:]],
    ids=["empty", "cut short", "overwritten"],
)
def test_a_damaged_file_is_built_again(cache, damage):
    compiles()
    (path,) = cache.glob("answer-*")
    content = path.read_bytes()
    path.unlink()  # this process has the old one mapped
    path.write_bytes(damage(content))
    assert [compiles(), compiles()] == [True, False]


def test_a_cache_that_cannot_be_written_costs_only_compilations(cache):
    cache.write_text("a file, where even root can make no folder")
    assert [compiles(), compiles()] == [True, True]


def test_a_kernel_that_fails_to_compile_is_an_error(cache):
    with pytest.raises(CompilerError, match=r"failed.*undeclared"):
        compiles("undeclared")


RANK = """
import torch, fused_ops
with fused_ops.use_backend("cpu"):
    assert fused_ops.modulate(torch.ones(4, 64), torch.ones(64)).eq(2).all()
"""


@pytest.mark.integration
def test_ranks_compile_at_once_and_a_warm_start_compiles_nothing(cache, tmp_path):
    log, compiler = tmp_path / "calls", tmp_path / "my cc"
    real = shlex.join(working_launcher().toolchain.command)
    compiler.write_text(f'#!/bin/sh\necho "$*" >> {shlex.quote(str(log))}\nexec {real} "$@"\n')
    compiler.chmod(0o755)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: python("-c", RANK, CC=str(compiler)), range(2)))
    assert "-shared" in log.read_text()
    assert [name.partition("-")[0] for name in sorted(os.listdir(cache))] == ["launcher", "on_chip_forward"]
    log.unlink()
    python("-c", RANK, CC=str(compiler))
    assert log.read_text() == "--version\n"


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("PATH", "", "none of cc, gcc and clang"),
        ("CC", "no-such-compiler", "no-such-compiler cannot be run"),
        ("CC", "false", "false failed"),
        ("CC", "true", "what true builds cannot be loaded"),
        ("CC", "gcc '", "No closing quotation"),
    ],
)
@pytest.mark.parametrize(("has_accelerator", "next_backend"), [(False, "interpreter"), (True, "torch")])
def test_with_no_usable_compiler(cache, monkeypatch, variable, value, cause, has_accelerator, next_backend):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(cpu, "find_launcher", functools.cache(launcher.find_launcher.__wrapped__))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: has_accelerator)
    monkeypatch.setattr(fused_ops.backends, "accelerator", lambda: None)
    warn_once.cache_clear()

    def backend_of_a_call(rows):
        with fused_ops.use_config("modulate_forward", rows_per_program=rows), fused_ops.record_launches() as launches:
            assert fused_ops.modulate(torch.ones(rows, 8), torch.ones(8)).eq(2).all()
        return launches[0].backend

    with pytest.warns(UserWarning, match=f"{cause}.*Install gcc or clang") as caught:
        assert [backend_of_a_call(2), backend_of_a_call(3)] == [next_backend] * 2
    assert len(caught) == 1
    assert cause in " ".join(CliRunner().invoke(app, ["info"]).output.split())
    with pytest.raises(RuntimeError, match=cause), fused_ops.use_backend("cpu"):
        fused_ops.modulate(torch.ones(2, 8))


@pytest.mark.parametrize(("setting", "advised"), [("", True), ("0", False)])
def test_huge_pages_are_asked_for_inside_large_outputs_only(monkeypatch, setting, advised):
    ranges = []
    monkeypatch.setenv("FUSED_OPS_HUGE_PAGES", setting)
    monkeypatch.setattr(cpu.huge_pages, "_madvise", lambda: lambda start, size, _: ranges.append((start, start + size)))
    fused_ops.modulate(torch.ones(4, 1024))
    out = fused_ops.modulate(torch.ones(1500, 1024))
    assert [out.data_ptr() <= start < end <= out.data_ptr() + out.nbytes for start, end in ranges] == [True] * advised
