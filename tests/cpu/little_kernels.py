"""Kernels that each try one thing that the translator must get right. Every one reads x and fills y."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fused_ops.backends import interpreting
from fused_ops.kernels.math import one_plus_exp
from fused_ops.kernels.rounding import narrow, nearest, rounded, scramble, upper_noise


@triton.jit
def arithmetic(x, y, n, W: tl.constexpr):
    lanes = tl.program_id(0) * W + tl.arange(0, W)
    a = tl.load(x + lanes, lanes < n, other=0.0)
    b = tl.div_rn(-a * 3.0, tl.sqrt_rn(tl.abs(a) + 1.0)) - tl.minimum(a, 0.5) + tl.maximum(a, -2.0)
    bits = ((a.to(tl.int32) << 3) >> 1) ^ (lanes * 0x7FEB352D & 255) | (a > 1.0).to(tl.int32)
    tl.store(y + lanes, tl.where((a != 2.0) & (bits >= 7), b, tl.minimum(bits, 99).to(tl.float32)), lanes < n)


@triton.jit
def not_a_number(x, y, n, W: tl.constexpr):
    lanes = tl.arange(0, W)
    a = tl.load(x + lanes)
    a = tl.where(a < 0, float("nan"), a)
    tl.store(y + lanes, tl.maximum(a, 1.0, propagate_nan=tl.PropagateNan.ALL))
    tl.store(y + W + lanes, tl.minimum(1.0, a, propagate_nan=tl.PropagateNan.ALL))
    b = tl.load(x + W + lanes)
    b = tl.where(b < -4, float("nan"), b)
    tl.store(y + 2 * W + lanes, tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL))
    tl.store(y + 3 * W + lanes, tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def sums(x, y, n, W: tl.constexpr):
    """Sums along each axis, with masks on both, and with padding that is not zero by the time that it is summed."""
    rows, lanes = tl.arange(0, 4), tl.arange(0, W)
    tile = tl.load(x + rows[:, None] * W + lanes[None, :], (rows[:, None] < 3) & (lanes[None, :] < n), other=0.0) + 1.0
    by_row, by_lane = tl.sum(tile, 1), tl.sum(tile, 0)
    tl.store(y + rows[:, None] * W + lanes[None, :], tile * by_row[:, None] - by_lane[None, :] + tl.sum(by_row, 0))


@triton.jit
def maxima(x, y, n, W: tl.constexpr):
    """Takes maxima along each axis, of values that are all below the zero that a careless start or padding would bring
    in.
    """
    rows, lanes = tl.arange(0, 4), tl.arange(0, W)
    tile = tl.load(x + rows[:, None] * W + lanes[None, :], lanes[None, :] < n, other=0.0) * (rows[:, None] + 1) - 40.0
    by_row, by_lane = tl.max(tile, 1), tl.max(tile, 0)
    tl.store(y + rows[:, None] * W + lanes[None, :], tile * by_row[:, None] - by_lane[None, :] + tl.max(by_row, 0))


@triton.jit
def reshaped(x, y, n, W: tl.constexpr):
    """Views a flat tile as rows of 128, and flat again."""
    lanes = tl.arange(0, 512)
    rows = tl.reshape(tl.load(x + lanes, lanes < 3 * W + n, other=0.0) + lanes, (4, 128))
    tl.store(y + lanes, tl.reshape(rows - tl.max(rows, 1)[:, None], (512,)), lanes < 4 * W)


@triton.jit
def float_mask(x, y, n, W: tl.constexpr):
    lanes = tl.arange(0, W)
    tl.store(y + lanes, tl.where(lanes.to(tl.float32) < tl.cast(n, tl.float32) - 0.5, tl.load(x + lanes), -1.0))
    tl.store(y + W + lanes, tl.where(lanes.to(tl.float32) < 5.0, 1.0, -1.0), n > 1)


@triton.jit
def strided(x, y, n, W: tl.constexpr):
    rows, lanes = tl.arange(0, 16), tl.arange(0, W)
    inside = (rows[:, None] < 11) & (lanes[None, :] < n)
    transposed = tl.load(x + rows[:, None] + lanes[None, :] * 16, inside, other=0.0)
    tl.store(y + rows[:, None] * W + lanes[None, :], transposed + tl.load(x + 3 * lanes)[None, :])


@triton.jit
def scattered(x, y, n, W: tl.constexpr):
    """Makes a strided store, which a later load must see."""
    lanes = tl.arange(0, W)
    tl.store(y + 3 * lanes, tl.load(x + lanes) * 2, lanes < n)
    tl.debug_barrier()
    tl.store(y + 4 * W + lanes, tl.load(y + 3 * lanes, lanes < n, other=0.0) + 1)


@triton.jit
def narrow_rows(x, y, n, W: tl.constexpr):
    """Has a tile that the translator transposes, with sums and broadcasts along each axis, and a hoisted broadcast."""
    rows, lanes = tl.arange(0, 128)[:, None], tl.arange(0, 8)[None, :]
    factors = tl.load(x + rows, rows < n, other=0.0)
    for column in range(0, 15, 8):
        offsets, inside = rows * 15 + column + lanes, (rows < n) & (lanes < 15 - column)
        tile = tl.load(x + offsets, inside, other=0.0) + 1.0
        tl.store(y + offsets, tile * factors + tl.sum(tile, 1)[:, None] - tl.sum(tile, 0)[None, :] + offsets, inside)


@triton.jit
def narrow_copy(x, y, height, width, stride):
    rows, lanes = tl.arange(0, 128)[:, None], tl.arange(0, 16)[None, :]
    inside = (rows < height) & (lanes < width)
    tl.store(y + rows * stride + lanes, tl.load(x + rows * width + lanes, inside), inside)


@triton.jit
def carried(x, y, n, W: tl.constexpr):
    """Carries variables that swap, that accumulate, and whose old value is needed after a sum."""
    lanes = tl.arange(0, W)
    a, b, total, lagging = tl.load(x + lanes), tl.load(x + W + lanes), tl.zeros((W,), tl.float32), lanes
    first, second = 1, 2
    for turn in range(n % 4 + 1):
        a, b = b, a
        lagging = lanes + first
        first, second = second, first + second
        total += tl.load(x + turn * W + lanes)
        grown = a + 1.0
        tl.store(y + (3 + turn) * W + lanes, a * tl.sum(grown, 0))
        a = grown
    tl.store(y + lanes, a - 2.0 * b)
    tl.store(y + W + lanes, total + lagging.to(tl.float32) + second)


@triton.jit
def branches(x, y, n, W: tl.constexpr):
    lanes = tl.arange(0, W)
    tile, factor = tl.load(x + lanes), 1.0
    if tl.program_id(0) == 1:
        tile, factor = tile + 2.0, tl.load(x + 1, n > 1, other=7.0)
    elif tl.program_id(0) + 1 == tl.num_programs(0):
        tile = -tile
    tl.store(y + tl.program_id(0) * W + lanes, tile * factor)


@triton.jit
def bytes_and_back(x, y, n, W: tl.constexpr):
    lanes = tl.arange(0, W)
    codes = (tl.load(x + lanes).to(tl.int32) * 37 + lanes).to(tl.int8)
    tl.store(y + lanes, codes.to(tl.float32))
    tl.store(y + W + lanes, (codes.to(tl.int32) * n).to(tl.float32))


@triton.jit
def own_writes(x, y, n, W: tl.constexpr):
    """Loads that must see, or must not see, the kernel's stores at other lanes."""
    lanes = tl.arange(0, W)
    tl.store(y + lanes, tl.load(x + lanes))
    before = tl.load(y + 1 + lanes)
    tl.store(y + 2 + lanes, before * 2.0)
    tl.store(y + 4, tl.load(y + 3) + 1.0)
    tl.store(y + 2 * W + lanes, before + tl.load(y + lanes) * tl.sum(before, 0))


@triton.jit
def pairs(x, y, n, W: tl.constexpr):
    """Splits pairs, and joins them in the other order and with something else, in rows and in a lone row."""
    rows, lanes = tl.arange(0, 4)[:, None], tl.arange(0, W)
    even, odd = tl.split(
        tl.reshape(tl.load(x + rows * W + lanes[None, :], lanes[None, :] < n, other=0.0), (4, W // 2, 2))
    )
    swapped, mixed = tl.reshape(tl.join(odd, even), (4, W)), tl.reshape(tl.join(even * 3.0, odd + even), (4, W))
    first, _ = tl.split(tl.reshape(tl.load(x + lanes), (W // 2, 2)))
    tl.store(y + rows * W + lanes[None, :], swapped * 100.0 + mixed + tl.reshape(tl.join(first, -first), (W,))[None, :])


@triton.jit
def exponential(x, y, W: tl.constexpr):
    lanes = tl.program_id(0) * W + tl.arange(0, W)
    tl.store(y + lanes, tl.exp(tl.load(x + lanes)))


@triton.jit
def exponential_and_one(x, y, W: tl.constexpr):
    lanes = tl.program_id(0) * W + tl.arange(0, W)
    tl.store(y + lanes, one_plus_exp(tl.load(x + lanes)))


@triton.jit
def convert(x, y, W: tl.constexpr):
    lanes = tl.program_id(0) * W + tl.arange(0, W)
    tl.store(y + lanes, tl.load(x + lanes).to(y.dtype.element_ty))


@triton.jit
def own_rounding(x, y, stochastic, W: tl.constexpr):
    """Calls the helpers that the cpu backend has its own forms of."""
    lanes = tl.program_id(0) * W + tl.arange(0, W)
    value = tl.load(x + lanes)
    value = rounded(value, upper_noise(scramble(lanes), value), stochastic, y.dtype.element_ty)
    tl.store(y + lanes, narrow(nearest(value, y.dtype.element_ty), y.dtype.element_ty))


@triton.jit
def untranslatable(x, y, n, FAULT: tl.constexpr):
    lanes = tl.arange(0, 16)
    value = tl.load(x + lanes)
    if FAULT == "gather":
        value = tl.load(x + lanes * lanes)
    if FAULT == "odd mask":
        value = tl.load(x + lanes, (lanes & 1) == 0)
    if FAULT == "other":
        value = tl.load(x + lanes, lanes < n, other=1.0)
    if FAULT == "sine":
        value = tl.sin(value)
    if FAULT == "minimum":
        value -= tl.min(value, 0)
    if FAULT == "narrow reshape":
        value = tl.reshape(tl.reshape(value, (4, 4)) * tl.arange(0, 4)[:, None], (16,))
    if FAULT == "sum of pairs":
        tl.store(y + tl.arange(0, 8), tl.sum(tl.reshape(value, (8, 2)), 1))
    if FAULT == "split of integers":
        even, odd = tl.split(tl.reshape(lanes * n, (8, 2)))
        tl.store(y + tl.arange(0, 8), (even + odd).to(tl.float32))
    if FAULT == "error function":
        value = tl.erf(value)
    if FAULT == "scan":
        value = tl.cumsum(value, 0)
    if FAULT == "float64":
        value = (value.to(tl.float64) + 0.1).to(tl.float32)
    if FAULT == "float16":
        value = (value.to(tl.float16) * value.to(tl.float16)).to(tl.float32)
    if FAULT == "division":
        value = (lanes // n).to(tl.float32)
    if FAULT == "unsigned":
        value = tl.where(lanes.to(tl.uint32) < n.to(tl.uint32), value, 0.0)
    if FAULT == "atomic":
        tl.atomic_add(y + lanes, value)
    if FAULT == "second axis":
        value += tl.program_id(1)
    if FAULT == "while":
        while n > 0:
            value, n = value * 2.0, n - 1
    tl.store(y + lanes, value)


class Call(NamedTuple):
    kernel: Any
    width: int
    n: int

    def __str__(self):
        return f"{self.kernel.fn.__name__}-{self.width}-{self.n}"

    def result(self, run):
        """`run` has the interpreter's signature. The values are small integers, so no order of a sum rounds."""
        x = torch.randint(-8, 9, (16 * self.width,), generator=torch.Generator().manual_seed(0)).float()
        y = torch.full_like(x, -77.0)
        programs = 3 if self.kernel in (arithmetic, branches) else 1
        run(self.kernel, (programs,), [x, y], {"n": self.n, "W": self.width})
        return y

    def assert_as_interpreted(self, run):
        torch.testing.assert_close(self.result(run), self.result(interpreting.run), rtol=0, atol=0, equal_nan=True)


KERNELS = [
    *(arithmetic, not_a_number, sums, maxima, reshaped, float_mask),
    *(strided, scattered, narrow_rows, carried, branches, bytes_and_back, own_writes, pairs),
]
# Whole strips, whole vectors and part of one, in each tile.
CALLS = [Call(kernel, 128, 93) for kernel in KERNELS]


def around_ties(dtype):
    """Returns float32 numbers at and beside every value of the dtype, and every tie between two."""
    dropped = 16 if dtype == torch.bfloat16 else 13
    leading = torch.arange(-(2 ** (31 - dropped)), 2 ** (31 - dropped), dtype=torch.int32) << dropped
    endings = torch.tensor([0, 1, 2 ** (dropped - 1) - 1, 2 ** (dropped - 1), 2 ** (dropped - 1) + 1, 2**dropped - 1])
    return (leading[:, None] + endings.int()).flatten().view(torch.float32)


def assert_conversions_are_exact(run, dtype):
    """torch is the oracle, since the interpreter's casts truncate."""
    halves, floats = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype), around_ties(dtype)
    for given, wanted in [(halves, torch.float32), (floats, dtype)]:
        got, expected = torch.empty_like(given, dtype=wanted), given.to(wanted)
        run(convert, (len(given) // 1024,), [given, got], {"W": 1024})
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got[got == 0].signbit(), expected[expected == 0].signbit())


def assert_narrow_tiles_are_copied(run):
    """Each width takes its own mix of transposes, and none may write to the gaps between the rows."""
    for dtype in (torch.int16, torch.int32):
        for width in range(2, 17):
            x, y = torch.arange(125 * width, dtype=dtype).view(125, width), torch.full((128, 19), -1, dtype=dtype)
            expected = y.clone()
            expected[:125, :width] = x
            run(narrow_copy, (1,), [x, y], {"height": 125, "width": width, "stride": 19})
            assert torch.equal(y, expected)


def assert_one_plus_exp_is_within_two_roundings(run):
    x = torch.linspace(-110, 95, 2**16)
    x[:5] = torch.tensor([float("nan"), float("inf"), -float("inf"), 3e38, -3e38])
    y = torch.empty_like(x)
    run(exponential_and_one, (64,), [x, y], {"W": 1024})
    torch.testing.assert_close(y, (1 + x.double().exp()).float(), rtol=2**-22, atol=0, equal_nan=True)
