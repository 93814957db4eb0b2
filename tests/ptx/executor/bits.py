"""How values are held. A kind is one of PTX's types, such as "s32", "f16x2" or "pred". Floats are held as bits."""

import functools

import numpy as np
from emulation.errors import Unsupported


def is_float(kind):
    return kind.startswith(("f", "bf"))


def is_pair(kind):
    return kind.endswith("x2")


@functools.cache
def dtype_of(kind):
    if kind == "pred":
        return np.dtype(bool)
    if is_pair(kind):
        return np.dtype(np.uint32)
    width = int(kind.lstrip("bfsu"))
    return np.dtype(f"int{width}" if kind.startswith("s") else f"uint{width}")


def width_of(kind):
    """Returns the width in bits."""
    return 8 * dtype_of(kind).itemsize


@functools.cache
def constant(text, kind):
    if text == "global_smem":  # Triton's one array in shared memory
        value = 0
    elif text.startswith(("0f", "0d")):  # a float's bits
        value = int(text[2:], 16)
    elif text.lstrip("-")[0].isdigit():
        value = int(text.rstrip("U"), 0)
    else:
        raise Unsupported(f"unknown operand {text}")
    return np.array([[value % 2**64]], np.uint64).astype(dtype_of(kind))


def split(value, count):
    """Splits into equal pieces, the lowest first."""
    if count == 1:
        return [value]
    width = 8 * value.itemsize // count
    return [(value >> (width * index)).astype(f"uint{width}") for index in range(count)]


def join(pieces):
    if len(pieces) == 1:
        return pieces[0]
    width = 8 * pieces[0].itemsize
    placed = [piece.astype(f"uint{width * len(pieces)}") << (width * index) for index, piece in enumerate(pieces)]
    return functools.reduce(np.bitwise_or, placed)
