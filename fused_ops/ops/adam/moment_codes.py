"""8-bit moments in plain PyTorch, for the `torch` backend and for checkpoints. `abi.moment_codes` has the format."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fused_ops.abi import moment_codes as layout
from fused_ops.abi.moment_codes import SHARED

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
        blocks = slice(start // SHARED, -(-stop // SHARED))
        codes = [codes.view(-1)[start:stop] for codes in (self.m_codes, self.v_codes)]
        return Coded(*codes, *[scales.view(-1)[blocks] for scales in (self.units, self.tops, self.spacings)])


def _by_block(values: Tensor, padding: float = 0) -> Tensor:
    return pad(values.reshape(-1), (0, -values.numel() % SHARED), value=padding).view(-1, SHARED)


def _root_bits(v_bits: Tensor) -> Tensor:
    return ((v_bits >> 1) + layout.HALF_THE_BIAS) & layout.EXPONENT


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

    top = v.amax(1, keepdim=True).clamp(min=layout.LEAST_SECOND_MOMENT)
    floor = (top * layout.FLOOR_UNDER_TOP).clamp(max=eps * eps * layout.FLOOR_UNDER_EPS_SQUARED)
    v = torch.where(v < 0, top, v.maximum(floor.clamp(min=layout.LEAST_SECOND_MOMENT)))
    depth = (top.view(torch.int32) - v.view(torch.int32)).float()
    spacing = (depth.amax(1, keepdim=True) * (1 / layout.MOST_SPACINGS)).int() + 1
    spacings_down = ((depth * (2**16 / spacing.float())).int() + v_noise) >> 16

    v_bits = top.view(torch.int32) - spacings_down * spacing
    ratio = m * (layout.TWICE_THE_BIAS - _root_bits(v_bits)).view(torch.float32)
    unit = (ratio.abs().amax(1, keepdim=True) * (1 / layout.LARGEST_CODE**2)).clamp(min=layout.LEAST_UNIT)
    size = ratio.abs() * (1 / unit)
    below = size.sqrt().clamp(max=layout.LARGEST_CODE - 1).floor()
    goes_up = size > below * below + m_noise * ((2 * below + 1) / 2**16)
    return Coded(
        m_codes=((below + goes_up) * ratio.sign()).to(torch.int8).view(-1)[:count],
        v_codes=(spacings_down - 128).to(torch.int8).view(-1)[:count],
        units=unit.view(-1),
        tops=top.view(-1),
        spacings=spacing.float().view(-1),
    )
