"""The cache on disk, and machines with no usable compiler."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import shlex
import stat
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


def test_the_cache_is_private_whatever_the_umask(cache, monkeypatch):
    monkeypatch.setenv("FUSED_OPS_CACHE_DIR", str(cache / "inner"))
    before = os.umask(0)
    try:
        compiles()
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, *sorted(cache.rglob("*")))] == [0o700, 0o700, 0o600]


def replace_by_link(path, monkeypatch):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


def replace_by_pipe(path, monkeypatch):
    path.unlink()
    os.mkfifo(path, 0o600)


@pytest.mark.parametrize(
    "change",
    [
        lambda path, _: path.chmod(0o606),
        lambda path, _: path.chmod(0o660),
        lambda path, monkeypatch: monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1),
        replace_by_link,
        replace_by_pipe,
    ],
    ids=["anyone writes it", "the group writes it", "another owns it", "a link", "a pipe"],
)
def test_a_file_that_others_may_have_written_is_not_loaded(cache, monkeypatch, change):
    compiles(666, identity="same")
    (path,) = cache.glob("answer-*")
    change(path, monkeypatch)
    assert compiles(42, identity="same")


@pytest.mark.parametrize("is_private", [True, False])
def test_a_temporary_folder_that_runs_nothing(cache, monkeypatch, is_private):
    load = ctypes.CDLL

    def load_from_the_cache_only(path):
        if not path.startswith(str(cache)):
            raise OSError("failed to map segment")
        return load(path)

    cache.mkdir()
    cache.chmod(0o700 if is_private else 0o777)
    monkeypatch.setattr(ctypes, "CDLL", load_from_the_cache_only)
    with contextlib.nullcontext() if is_private else pytest.raises(CompilerError, match="failed to map"):
        assert [compiles(), compiles()] == [True, False]


UNUSUAL_VALUES = """
import torch, fused_ops
torch.manual_seed(0)
weights = torch.randn(300).bfloat16().requires_grad_()
weights.grad = torch.randn(300).bfloat16() * (torch.arange(300) % 2)
x = torch.randn(3, 70)
x[1, 5] = torch.inf
with fused_ops.use_backend("cpu"):
    fused_ops.optim.AdamW([weights], lr=0.1, max_grad_norm=1, seed=0).step()
    normed = fused_ops.ada_layer_norm(x, x[0], x[2])
print(weights.tolist(), normed.tolist(), torch.tensor(1e-40).mul(2).item())
"""


@pytest.mark.compilers
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_flags_in_cc_change_no_result(cache, compiler):
    """The last number is subnormal: a library that is linked with fast math flushes those in the whole process."""
    expected = python("-c", UNUSUAL_VALUES, CC=compiler).stdout
    assert "nan" in expected
    for flags in (
        "-std=c99 -ffast-math -fvisibility=hidden -funsigned-char -fpack-struct",
        "-ansi -Ofast -march=native -funsafe-math-optimizations -ffinite-math-only -ffp-contract=fast",
    ):
        assert python("-c", UNUSUAL_VALUES, CC=f"{compiler} {flags}").stdout == expected


@pytest.mark.parametrize(("flag", "cause"), [("-ffast-math", "fast math"), ("-fpack-struct", "packed")])
def test_a_wrapper_that_has_the_last_word_is_refused(cache, tmp_path, flag, cause):
    toolchain, wrapper = working_launcher().toolchain, tmp_path / "cc"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(toolchain.command)} "$@" {flag}\n')
    wrapper.chmod(0o755)
    with pytest.raises(CompilerError, match=cause):
        launcher.Launcher(dataclasses.replace(toolchain, command=(str(wrapper),)))
