"""The format of 8-bit moments, and its formulas in PyTorch. Checkpoints hold the format, so it can never change.

A block is `BLOCK_SIZE` neighbouring elements. It has three float32 scales, and each element two int8 codes.

The second moment is coded by its float32 bits, which are nearly linear in its logarithm:

    bits(v) = bits(top) - (code + 128) * spacing

The first is coded relative to the second. That ratio is about the step's size, so it is alike across a block even where
the gradients are not. `root` is the largest power of two whose square is at most v, or 2^-64 for a v of zero:

    m = code * abs(code) * unit * root
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK_SIZE = 128
MOST_SPACINGS = 254.999  # from a block's top to its least value: 255, less room for rounding errors
LARGEST_CODE = 127  # of the first moment

# v is raised to a floor, so that one element with no gradient cannot spread its block's codes thin. The floor is far
# below both the block's top and eps squared, so it changes no step by as much as a hundredth.
FLOOR_UNDER_TOP = 2.0**-40
FLOOR_UNDER_EPS_SQUARED = 2.0**-14
# These keep subnormal numbers out of the arithmetic. A GPU's approximate root takes them for zero.
LEAST_SECOND_MOMENT = 2.0**-120
LEAST_UNIT = 2.0**-100

# Of float32: halving the bits and adding this halves the exponent.
HALF_THE_BIAS = 0x1FC00000
EXPONENT = 0x7F800000
TWICE_THE_BIAS = 0x7F000000

# The step's list -> its key in an optimizer's state, in the order of `Coded`
STATE_KEYS = {
    "exp_avgs": "exp_avg_codes",
    "exp_avg_sqs": "exp_avg_sq_codes",
    "units": "exp_avg_units",
    "tops": "exp_avg_sq_tops",
    "spacings": "exp_avg_sq_spacings",
}
SCALE_LISTS = ("units", "tops", "spacings")


class Coded(NamedTuple):
    """Holds a tensor's moments. Each is contiguous, and its shape does not matter."""

    m_codes: Tensor
    v_codes: Tensor
    units: Tensor
    tops: Tensor
    spacings: Tensor

    def part(self, start: int, stop: int) -> "Coded":
        """Returns views of those elements, which must start a block."""
        blocks = slice(start // BLOCK_SIZE, -(-stop // BLOCK_SIZE))
        codes = [codes.view(-1)[start:stop] for codes in (self.m_codes, self.v_codes)]
        return Coded(*codes, *[scales.view(-1)[blocks] for scales in (self.units, self.tops, self.spacings)])


def _by_block(values: Tensor, padding: float = 0) -> Tensor:
    return pad(values.reshape(-1), (0, -values.numel() % BLOCK_SIZE), value=padding).view(-1, BLOCK_SIZE)


def _root_bits(v_bits: Tensor) -> Tensor:
    return ((v_bits >> 1) + HALF_THE_BIAS) & EXPONENT


def decode(coded: Coded) -> tuple[Tensor, Tensor]:
    """Returns m and v in float32, with the codes' shape."""
    unit, top, spacing = (scales.reshape(-1, 1) for scales in (coded.units, coded.tops, coded.spacings))
    v_bits = top.view(torch.int32) - (_by_block(coded.v_codes).int() + 128) * spacing.int()
    code = _by_block(coded.m_codes).float()
    m, v = code * code.abs() * unit * _root_bits(v_bits).view(torch.float32), v_bits.view(torch.float32)
    count, shape = coded.m_codes.numel(), coded.m_codes.shape
    return m.view(-1)[:count].view(shape), v.view(-1)[:count].view(shape)


def encode(m: Tensor, v: Tensor, m_noise: Tensor, v_noise: Tensor, eps: float | Tensor) -> Coded:
    """Codes float32 moments, with 16 random bits for each value. The results are flat."""
    count, counts = m.numel(), m.isfinite() & v.isfinite()
    m, v = _by_block(torch.where(counts, m, 0)), _by_block(torch.where(counts, v, -1), padding=-1)
    m_noise, v_noise = _by_block(m_noise & 0xFFFF), _by_block(v_noise & 0xFFFF)

    top = v.amax(1, keepdim=True).clamp(min=LEAST_SECOND_MOMENT)
    floor = (top * FLOOR_UNDER_TOP).clamp(max=eps * eps * FLOOR_UNDER_EPS_SQUARED)
    v = torch.where(v < 0, top, v.maximum(floor.clamp(min=LEAST_SECOND_MOMENT)))
    depth = (top.view(torch.int32) - v.view(torch.int32)).float()
    spacing = (depth.amax(1, keepdim=True) * (1 / MOST_SPACINGS)).int() + 1
    spacings_down = ((depth * (2**16 / spacing.float())).int() + v_noise) >> 16

    v_bits = top.view(torch.int32) - spacings_down * spacing
    ratio = m * (TWICE_THE_BIAS - _root_bits(v_bits)).view(torch.float32)
    unit = (ratio.abs().amax(1, keepdim=True) * (1 / LARGEST_CODE**2)).clamp(min=LEAST_UNIT)
    size = ratio.abs() * (1 / unit)
    below = size.sqrt().clamp(max=LARGEST_CODE - 1).floor()
    goes_up = size > below * below + m_noise * ((2 * below + 1) / 2**16)
    return Coded(
        m_codes=((below + goes_up) * ratio.sign()).to(torch.int8).view(-1)[:count],
        v_codes=(spacings_down - 128).to(torch.int8).view(-1)[:count],
        units=unit.view(-1),
        tops=top.view(-1),
        spacings=spacing.float().view(-1),
    )
