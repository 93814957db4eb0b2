"""Reads and writes a tile of 8-bit moments. `optim.adam.moment_codes` describes the format.

Both are rounded stochastically: m without bias, and v without bias in its bits. Rounded to nearest, a moment that
decays by less than half a code in a step would never decay. A tile is a whole number of blocks.
"""

import triton
import triton.language as tl

from fused_ops.optim.adam import moment_codes as layout

BLOCK_SIZE = tl.constexpr(layout.BLOCK_SIZE)
_MOST_SPACINGS = tl.constexpr(layout.MOST_SPACINGS)
_LARGEST_CODE = tl.constexpr(layout.LARGEST_CODE)
_FLOOR_UNDER_TOP = tl.constexpr(layout.FLOOR_UNDER_TOP)
_FLOOR_UNDER_EPS_SQUARED = tl.constexpr(layout.FLOOR_UNDER_EPS_SQUARED)
_LEAST_SECOND_MOMENT = tl.constexpr(layout.LEAST_SECOND_MOMENT)
_LEAST_UNIT = tl.constexpr(layout.LEAST_UNIT)
_HALF_THE_BIAS = tl.constexpr(layout.HALF_THE_BIAS)
_EXPONENT = tl.constexpr(layout.EXPONENT)
_TWICE_THE_BIAS = tl.constexpr(layout.TWICE_THE_BIAS)


@triton.jit
def _by_block(tile):
    return tl.reshape(tile, (tile.numel // BLOCK_SIZE, BLOCK_SIZE))


@triton.jit
def _flat(blocks):
    return tl.reshape(blocks, (blocks.numel,))


@triton.jit
def _bits(value):
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _root_bits(v_bits):
    return ((v_bits >> 1) + _HALF_THE_BIAS) & _EXPONENT


@triton.jit
def decode(m_codes, v_codes, units, tops, spacings, offset, end):
    """Returns the two moments of the tile that starts at `offset`. The tensor's part ends at `end`."""
    blocks = tl.arange(0, m_codes.numel // BLOCK_SIZE) + offset // BLOCK_SIZE
    live = blocks < (end + (BLOCK_SIZE - 1)) // BLOCK_SIZE
    unit = tl.load(units + blocks, live, other=0)[:, None]
    top = tl.load(tops + blocks, live, other=0)[:, None]
    spacing = tl.load(spacings + blocks, live, other=0)[:, None]
    v_bits = _bits(top) - (_by_block(v_codes).to(tl.int32) + 128) * spacing.to(tl.int32)
    code = _by_block(m_codes).to(tl.float32)
    return _flat(code * tl.abs(code) * unit * _float(_root_bits(v_bits))), _flat(_float(v_bits))


@triton.jit
def _encode_second(v, noise, eps):
    """Returns v's codes, the bits that they stand for, and the blocks' scales.

    A negative v is one that does not count.
    """
    top = tl.maximum(tl.max(v, 1), _LEAST_SECOND_MOMENT)[:, None]
    floor = tl.minimum(top * _FLOOR_UNDER_TOP, eps * eps * _FLOOR_UNDER_EPS_SQUARED)
    v = tl.where(v < 0, top, tl.maximum(v, tl.maximum(floor, _LEAST_SECOND_MOMENT)))
    depth = (_bits(top) - _bits(v)).to(tl.float32)
    spacing = (tl.max(depth, 1)[:, None] * (1.0 / _MOST_SPACINGS)).to(tl.int32) + 1
    # With 16 bits after the point, to which the noise is added.
    spacings_down = ((depth * (65536.0 / spacing.to(tl.float32))).to(tl.int32) + noise) >> 16
    return spacings_down - 128, _bits(top) - spacings_down * spacing, top, spacing.to(tl.float32)


@triton.jit
def _encode_first(m, v_bits, noise):
    ratio = m * _float(-_root_bits(v_bits) + _TWICE_THE_BIAS)
    unit = tl.maximum(tl.max(tl.abs(ratio), 1) * (1.0 / (_LARGEST_CODE * _LARGEST_CODE)), _LEAST_UNIT)[:, None]
    size = tl.abs(ratio) * (1.0 / unit)
    below = tl.minimum(tl.sqrt(size), _LARGEST_CODE - 1.0).to(tl.int32).to(tl.float32)
    goes_up = size > below * below + noise.to(tl.float32) * ((below + 0.5) * (2.0 / 65536))
    code = tl.where(goes_up, below + 1.0, below)
    return tl.where(ratio < 0, -code, code), unit


@triton.jit
def encode(m, v, m_noise, v_noise, eps, units, tops, spacings, offset, end, WHOLE: tl.constexpr):
    """Stores the scales, and returns the codes of m and v. WHOLE says that `end` is the end of a block."""
    # Padding must not set a scale, and nor must a NaN or an infinity, which would spoil its whole block.
    counts = v < float("inf")
    if not WHOLE:
        counts = counts & (tl.arange(0, m.numel).to(tl.float32) < tl.cast(end - offset, tl.float32))
    m, v = _by_block(tl.where(counts, m, 0.0)), _by_block(tl.where(counts, v, -1.0))
    v_codes, v_bits, top, spacing = _encode_second(v, _by_block(v_noise), eps)
    m_codes, unit = _encode_first(m, v_bits, _by_block(m_noise))

    blocks = (tl.arange(0, m.shape[0]) + offset // BLOCK_SIZE)[:, None]
    live = blocks < (end + (BLOCK_SIZE - 1)) // BLOCK_SIZE
    tl.store(units + blocks, unit, live)
    tl.store(tops + blocks, top, live)
    tl.store(spacings + blocks, spacing, live)
    return _flat(m_codes.to(tl.int32).to(tl.int8)), _flat(v_codes.to(tl.int8))
