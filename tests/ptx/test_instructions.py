"""The executor's results, against PyTorch's."""

import fractions

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from ptx.executor import floats

SIZE = 1024


@triton.jit
def elementwise(x, y, out, FORMULA: tl.constexpr):
    lanes = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + lanes, FORMULA(tl.load(x + lanes), tl.load(y + lanes)))


def applied(formula, x, y, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    elementwise[(x.numel() // SIZE,)](x, y, out, formula)
    return out


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def first(x, y):
    return x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_and_counts(driver, dtype):
    x = (torch.arange(2**20) << 12).int().view(torch.float32)  # every exponent, and every tie
    assert_same(applied(first, x, x, dtype), x.to(dtype))
    (launch,) = driver.launches
    assert (launch.counts.bytes_read, launch.counts.bytes_written) == (x.nbytes, x.nbytes // 2)


def test_fma_rounds_once():
    """Rounded to float64 first, this sum would land on a tie between two float32 values, and then go down."""
    left, right, addend = 1 + 2.0**-23, 2.0**-24 - 2.0**-47, 1 + 2.0**-23
    assert fractions.Fraction(left) * fractions.Fraction(right) < 2.0**-24
    result = floats.fma(*(np.array([value]) for value in (left, right, addend)))
    assert floats.decode(floats.encode(result, "f32"), "f32") == addend != np.float32(left * right + addend)


@triton.jit
def integer_mix(x, y):
    rotated = (x << 7) | (x.to(tl.uint32) >> 25).to(tl.int32)
    field = (x & ~0xFF0) | ((y & 0xFF) << 4)
    return (x // y) ^ (x % y) ^ (x >> 3) ^ (x * y) ^ tl.maximum(x, y) ^ rotated ^ field


def test_integers(driver):
    x, y = torch.randint(-(2**31), 2**31, (2, SIZE)).int()
    y = (y >> 16) | 1
    rotated = (x << 7) | ((x >> 25) & 127)
    field = (x & ~0xFF0) | ((y & 0xFF) << 4)
    division = x.div(y, rounding_mode="trunc") ^ x.fmod(y)
    assert_same(applied(integer_mix, x, y), division ^ (x >> 3) ^ (x * y) ^ x.maximum(y) ^ rotated ^ field)


@triton.jit
def ordering(x, y):
    return tl.where(x < y, tl.minimum(x, y), tl.maximum(x, y, tl.PropagateNan.ALL)) + (x != y)


def test_comparisons_with_nan(driver):
    x, y = torch.tensor([-1.0, 2.0, float("nan"), float("inf")])[torch.randint(4, (2, SIZE))]
    assert_same(applied(ordering, x, y), torch.where(x < y, x.fmin(y), x.maximum(y)) + (x != y))


@triton.jit
def sign_of_difference(x, y):
    return tl.where(x < y, -1.0, 1.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_comparisons_of_pairs(driver, dtype):
    x, y = torch.tensor([-1.0, 2.0, float("nan"), float("inf")], dtype=dtype)[torch.randint(4, (2, SIZE))]
    assert_same(applied(sign_of_difference, x, y, torch.float32), torch.where(x < y, -1.0, 1.0))


@triton.jit
def exact_root(x, y):
    return tl.sqrt_rn(x)


@triton.jit
def approximate_root(x, y):
    return tl.sqrt(x)


def test_only_approximate_instructions_are_moved(driver):
    driver.approx_ulps = 2
    x = torch.rand(SIZE) + 1
    root = x.double().sqrt().float()
    assert_same(applied(exact_root, x, x), root)
    assert_same(applied(approximate_root, x, x).view(torch.int32), root.view(torch.int32) + 2)


@triton.jit
def quantise(x, codes, decoded, extremes):
    """Turns blocks of 128 into 8-bit codes that are linear in the logarithm."""
    blocks = tl.arange(0, 16)
    lanes = blocks[:, None] * 128 + tl.arange(0, 128)[None, :]
    logs = tl.log2(tl.load(x + lanes))
    least, greatest = tl.min(logs, 1)[:, None], tl.max(logs, 1)[:, None]
    step = (greatest - least) / 255
    code = (tl.floor((logs - least) / step + 0.5) - 128).to(tl.int8)
    tl.store(codes + lanes, code)
    tl.store(decoded + lanes, tl.exp2((code.to(tl.float32) + 128) * step + least))
    tl.store(extremes, tl.max(code.to(tl.int32)) - tl.min(code.to(tl.int32)))


def test_logarithms_extremes_and_bytes(driver):
    exponents = torch.randint(256, (16, 128))
    exponents[:, :2] = torch.tensor([0, 255])
    x = (exponents.double() / 8 - 20).exp2().float()
    codes, decoded, extremes = torch.empty_like(x, dtype=torch.int8), torch.empty_like(x), torch.zeros(1).int()
    quantise[(1,)](x, codes, decoded, extremes)
    assert torch.equal(codes, (exponents - 128).to(torch.int8))
    torch.testing.assert_close(decoded, x, rtol=1e-5, atol=0)
    assert extremes.item() == 255


@triton.jit
def transpose(source, target):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    tl.store(target + columns * 64 + rows, tl.load(source + rows * 64 + columns))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=str)
def test_a_transpose_through_shared_memory(driver, dtype):
    x, out = torch.randint(-128, 128, (2, 64, 64)).to(dtype)
    transpose[(1,)](x, out)
    assert torch.equal(out, x.T)
    assert driver.launches[0].counts.barriers >= 1


@triton.jit
def triangular(out):
    total = 0
    for term in range(tl.program_id(0)):
        total = total * 3 + term
    tl.store(out + tl.program_id(0), total)


def test_blocks_that_loop_for_different_lengths(driver):
    out = torch.zeros(9, dtype=torch.int32)
    triangular[(9,)](out)
    assert out.tolist() == [sum(term * 3 ** (count - 1 - term) for term in range(count)) for count in range(9)]
