"""`cvt`, between any two kinds."""

import numpy as np

from ptx.executor import floats
from ptx.executor.bits import dtype_of, is_float, join
from ptx.executor.instructions.registry import FLOAT, FLOAT_PAIR, INTEGER, handles


def _direction(instruction):
    """Returns a rounding such as "rn". It ends in "i" if it rounds to a whole number."""
    first = instruction.modifiers[0]
    return first if first.startswith("r") else "rn"


def _float_source(bits, instruction):
    value = floats.decode(bits, instruction.kind, "ftz" in instruction.modifiers)
    direction = _direction(instruction)
    if direction.endswith("i"):
        return floats.TO_INTEGER[direction.removesuffix("i")](value)
    return value


@handles(rf"cvt{INTEGER}{INTEGER}")
def integer_to_integer(blocks, instruction):
    target, _ = instruction.modifiers
    (value,) = blocks.sources(instruction)
    blocks.set_result(instruction, value.astype(dtype_of(target), copy=False))


@handles(rf"cvt\.r[nzmp]i(\.ftz)?(\.sat)?{INTEGER}{FLOAT}")
def float_to_integer(blocks, instruction):
    """It saturates, and NaN gives zero."""
    (bits,) = blocks.sources(instruction)
    value, limits = _float_source(bits, instruction), np.iinfo(dtype_of(instruction.modifiers[-2]))
    # Not `clip`: the greatest 64-bit integer is no float64.
    whole = np.maximum(np.nan_to_num(value), limits.min).astype(limits.dtype)
    blocks.set_result(instruction, np.where(value >= limits.max, limits.dtype.type(limits.max), whole))


@handles(rf"cvt(\.r[nzmp]i?)?(\.ftz)?(\.sat)?({FLOAT}|{FLOAT_PAIR})({INTEGER}|{FLOAT})")
def to_float(blocks, instruction):
    target = instruction.modifiers[-2].removesuffix("x2")
    direction = _direction(instruction).removesuffix("i")
    flush = "ftz" in instruction.modifiers and target == "f32"
    results = []
    for source in reversed(blocks.sources(instruction)):  # of a pair, the first is the upper half
        if is_float(instruction.kind):
            value = _float_source(source, instruction)
        elif target == "f32" and direction == "rn":
            value = source.astype(np.float32).astype(np.float64)  # 64 bits would be rounded twice through float64
        else:
            value = source.astype(np.float64)
        if "sat" in instruction.modifiers:
            value = np.clip(np.nan_to_num(value), 0, 1)
        results.append(floats.encode(value, target, direction, flush))
    blocks.set_result(instruction, join(results))
