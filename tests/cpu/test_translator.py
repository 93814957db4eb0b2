"""The translator, on little kernels, against the interpreter."""

import little_kernels
import pytest
import torch
from little_kernels import CALLS, KERNELS, Call
from toolchains import runner

from fused_ops.backends import interpreting
from fused_ops.backends.cpu import working_launcher
from fused_ops.backends.cpu.parse import UnsupportedKernel


@pytest.mark.parametrize(
    "call", [*CALLS, *(Call(kernel, width, n) for kernel in KERNELS for width, n in [(8, 6), (128, -3)])], ids=str
)
def test_as_the_interpreter(call):
    call.assert_as_interpreted(runner(working_launcher()))


@pytest.mark.parametrize("stochastic", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_its_own_rounding_helpers_give_the_shared_ones_bits(dtype, stochastic):
    x, results = little_kernels.around_ties(dtype), []
    for run in (runner(working_launcher()), interpreting.run):
        results.append(torch.empty_like(x, dtype=dtype))
        run(little_kernels.own_rounding, (len(x) // 2**16,), [x, results[-1]], {"stochastic": stochastic, "W": 2**16})
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("fault", "operation"),
    [
        ("gather", "tt.load with addresses"),
        ("odd mask", "tt.load with a mask"),
        ("other", "tt.load of a tile, with `other`"),
        ("sine", "math.sin"),
        ("minimum", "tt.reduce"),
        ("narrow reshape", "tt.reshape"),
        ("sum of pairs", "a last axis of 2"),
        ("split of integers", "tt.split or tt.join on i32"),
        ("error function", "math.erf"),
        ("scan", "tt.scan"),
        ("float64", r"arith\.\w+ of the type tensor<16xf64>"),
        ("float16", "arith.mulf on f16"),
        ("division", "arith.divsi"),
        ("unsigned", "arith.cmpi ult"),
        ("atomic", "tt.atomic_rmw"),
        ("second axis", "tt.get_program_id"),
        ("while", "scf.while"),
    ],
)
def test_what_it_does_not_understand_is_named(fault, operation):
    tensors = [torch.ones(256), torch.zeros(256)]
    with pytest.raises(UnsupportedKernel, match=f"cannot translate {operation}"):
        runner(working_launcher())(little_kernels.untranslatable, (1,), tensors, {"n": 3, "FAULT": fault})
    assert not tensors[1].any()


def test_a_pointer_of_another_dtype_is_named():
    tensors = [torch.ones(8).to(torch.float8_e4m3fn), torch.zeros(8)]
    with pytest.raises(UnsupportedKernel, match="cannot translate a pointer to float8_e4m3fn"):
        runner(working_launcher())(little_kernels.convert, (1,), tensors, {"W": 8})


def test_the_exponential_is_within_two_roundings_over_all_its_range():
    x = torch.linspace(-110, 95, 2**16)
    x[:5] = torch.tensor([float("nan"), float("inf"), -float("inf"), 3e38, -3e38])
    y = torch.empty_like(x)
    runner(working_launcher())(little_kernels.exponential, (64,), [x, y], {"W": 1024})
    torch.testing.assert_close(y, x.double().exp().float(), rtol=2**-22, atol=2**-149, equal_nan=True)
