"""Arithmetic, logic and comparisons of integers and predicates."""

import numpy as np
from emulation.errors import Fault

from ptx.executor.bits import dtype_of, join, split, width_of
from ptx.executor.instructions.registry import INTEGER, handles, one_of

OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@handles(rf"{one_of(OPERATIONS)}({INTEGER}|\.pred)")
def operate(blocks, instruction):
    blocks.set_result(instruction, OPERATIONS[instruction.opcode](*blocks.sources(instruction)))


@handles(r"add\.[su]16x2")
def add_pairs(blocks, instruction):
    """Each half wraps by itself."""
    left, right = (split(source, 2) for source in blocks.sources(instruction))
    blocks.set_result(instruction, join([one + other for one, other in zip(left, right, strict=True)]))


@handles(rf"(div|rem){INTEGER}")
def divide(blocks, instruction):
    """Rounds toward zero."""
    dividend, divisor = blocks.sources(instruction)
    if not blocks.gather(divisor).all():
        raise Fault("integer division by zero")
    remainder = np.fmod(dividend, divisor)
    blocks.set_result(instruction, remainder if instruction.opcode == "rem" else (dividend - remainder) // divisor)


@handles(rf"(mul|mad)\.lo{INTEGER}")
@handles(r"(mul|mad)\.(hi|wide)\.[su](16|32)")
def multiply(blocks, instruction):
    part, kind = instruction.modifiers
    product_kind = kind if part == "lo" else f"{kind[0]}{2 * width_of(kind)}"
    kinds = [kind, kind]
    if instruction.opcode == "mad":
        kinds.append(product_kind if part == "wide" else kind)
    left, right, *addends = blocks.sources(instruction, kinds)
    product = left.astype(dtype_of(product_kind), copy=False) * right
    if part == "hi":
        product = product >> width_of(kind)
    blocks.set_result(instruction, sum(addends, start=product))


@handles(rf"(shl|shr){INTEGER}")
def shift(blocks, instruction):
    value, amount = blocks.sources(instruction, [instruction.kind, "u32"])
    amount = np.minimum(amount, 64).astype(value.dtype)  # numpy saturates long shifts, as PTX does
    blocks.set_result(instruction, value << amount if instruction.opcode == "shl" else value >> amount)


@handles(rf"setp\.{one_of(COMPARISONS)}{INTEGER}")
def compare(blocks, instruction):
    comparison, _ = instruction.modifiers
    blocks.set_result(instruction, COMPARISONS[comparison](*blocks.sources(instruction)))
