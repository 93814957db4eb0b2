"""Every instruction set gives the same values. `make ci/compilers` adds clang, and aarch64 under qemu."""

import os
import shutil

import pytest
import torch
from fused_ops_autotune.cases.adam import adam_case
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.cases.modulation import row_case
from little_kernels import (
    CALLS,
    assert_conversions_are_exact,
    assert_narrow_tiles_are_copied,
    assert_one_plus_exp_is_within_two_roundings,
)
from toolchains import X86_SETS, aarch64_runner, launcher_for, runner

import fused_ops
from fused_ops.backends import cpu
from fused_ops.ops.outputs import addcmul_into

CPU = torch.device("cpu")
ROW_CASES = [
    row_case("gated_residual_ada_layer_norm", "odd", (2, 9, 1100), "float16"),
    row_case("ada_rms_norm", "transposed", (2, 45, 100), "bfloat16", x="bfloat16 transposed").having("backward"),
]
SIZES = [(9000,), (0,), (7,), (1031,)]
ADAM_CASES = [
    adam_case("small", SIZES, "bfloat16", "kahan", "amsgrad", "ema", "clip", "scaled", "l2"),
    adam_case("small", SIZES, "float16", "clip", moments="float32"),
]


def is_the_default(compiler):
    """`cc` is usually gcc under another name."""
    default = shutil.which(os.environ.get("CC", "cc"))
    found = shutil.which(compiler)
    return default is not None and found is not None and os.path.samefile(default, found)


OTHER_COMPILERS = [
    pytest.param((name, compiler), id=f"{compiler}-{name}", marks=pytest.mark.compilers)
    for compiler in ("gcc", "clang")
    if not is_the_default(compiler)
    for name in X86_SETS
]


@pytest.fixture(params=[*(pytest.param((name, None), id=name) for name in X86_SETS), *OTHER_COMPILERS])
def launcher(request):
    return launcher_for(*request.param)


def test_little_kernels(launcher):
    for call in CALLS:
        call.assert_as_interpreted(runner(launcher))


def test_narrow_tiles_of_every_width(launcher):
    assert_narrow_tiles_are_copied(runner(launcher))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_conversions(launcher, dtype):
    assert_conversions_are_exact(runner(launcher), dtype)


def test_one_plus_exp(launcher):
    assert_one_plus_exp_is_within_two_roundings(runner(launcher))


@pytest.mark.parametrize("case", ROW_CASES, ids=str)
def test_rows(launcher, case, monkeypatch):
    monkeypatch.setattr(cpu, "working_launcher", lambda: launcher)
    verdicts = build(case, CPU).verdicts()
    assert all(verdict.passed for verdict in verdicts), verdicts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_streaming_stores_write_exactly_their_tensors(launcher, dtype, monkeypatch):
    """A streaming store faults unless it is aligned, so these start at every offset within a cache line."""
    monkeypatch.setattr(cpu, "working_launcher", lambda: launcher)
    places = [(row, slice(row, row + 3000)) for row in range(33)]
    sources = [torch.randint(1, 100, (3000,)).to(dtype) for _ in places]
    memory, expected = torch.zeros(2, len(places), 4096, dtype=dtype)
    for place, source in zip(places, sources, strict=True):
        expected[place] = 3 * source
    zeros, ones = [torch.zeros_like(sources[0])] * len(places), [torch.ones_like(sources[0])] * len(places)
    with fused_ops.use_config("foreach_addcmul", stream_stores=True):
        addcmul_into(zeros, sources, ones, torch.tensor([3]), [memory[place] for place in places])
    assert torch.equal(memory, expected)


def test_a_block_that_is_covered_in_halves_changes_each_element_once(launcher, monkeypatch):
    monkeypatch.setattr(cpu, "working_launcher", lambda: launcher)
    too_short_to_halve = [2047, 2048, 2049, 4095, 4127, 2**15 - 1]
    lengths = [*too_short_to_halve, 2**15, 2**15 + 1, 2**15 + 2047, 2**15 + 2079, 2**16 - 1, 2**16, 2**16 + 2050]
    memory = torch.arange(len(lengths) * 70_000, dtype=torch.int32).view(len(lengths), -1)
    expected = memory.clone()
    for row, length in zip(expected, lengths, strict=True):
        row[1 : 1 + length] *= 3
    with fused_ops.use_config("foreach_mul", block=2**16):
        fused_ops.foreach_mul_([row[1 : 1 + length] for row, length in zip(memory, lengths, strict=True)], 3)
    assert torch.equal(memory, expected)


def stepped(case):
    trial = build(case, CPU)
    for _ in range(3):
        assert all(verdict.passed for verdict in trial.verdicts())
    return trial.lists, trial.optimizer.grad_norm


@pytest.mark.parametrize("case", ADAM_CASES, ids=str)
def test_optimizer_bits_depend_on_neither_vector_width_nor_config(launcher, case, monkeypatch):
    usual = stepped(case)
    monkeypatch.setattr(cpu, "working_launcher", lambda: launcher)
    with fused_ops.use_config("adam_update", block=64, blocks_per_program=3, programs_per_core=1):
        torch.testing.assert_close(stepped(case), usual, rtol=0, atol=0)


def test_8_bit_codes_do_not_depend_on_vector_width(launcher, monkeypatch):
    case = adam_case("small", [(9000,), (33, 128)], "bfloat16", "stochastic", "clip", moments="int8")
    usual = stepped(case)
    monkeypatch.setattr(cpu, "working_launcher", lambda: launcher)
    torch.testing.assert_close(stepped(case), usual, rtol=0, atol=0)


@pytest.mark.compilers
@pytest.mark.parametrize("command", ["aarch64-linux-gnu-gcc", "clang --target=aarch64-linux-gnu"])
def test_aarch64(command, monkeypatch):
    run = aarch64_runner(command.split())
    for call in CALLS:
        call.assert_as_interpreted(run)
    for dtype in (torch.float16, torch.bfloat16):
        assert_conversions_are_exact(run, dtype)
    assert_one_plus_exp_is_within_two_roundings(run)

    monkeypatch.setattr(
        cpu.CPU, "run", lambda call, pointers: run(call.kernel, call.grid, pointers, call.triton_arguments)
    )
    case = row_case("gated_residual_ada_layer_norm", "odd", (2, 9, 1100), "float16", "float16 shared")
    for direction in (case, case.having("backward")):
        assert all(verdict.passed for verdict in build(direction, CPU).verdicts())
