"""Instructions that move, select and rearrange bits."""

import numpy as np

from ptx.executor.bits import join, split, width_of
from ptx.executor.instructions.registry import ANY, handles


@handles(rf"mov({ANY}|\.pred)")
@handles(r"cvta(\.to)?\.global\.u64")
def move(blocks, instruction):
    """Either side may be a vector of narrower registers."""
    targets, sources = instruction.operands
    kind = instruction.kind
    if len(sources) > 1:
        kind = f"b{width_of(kind) // len(sources)}"
    value = join([blocks.get(name, kind) for name in sources])
    for name, piece in zip(targets, split(value, len(targets)), strict=True):
        blocks.set(name, piece)


@handles(rf"selp{ANY}")
def select(blocks, instruction):
    if_true, if_false, condition = blocks.sources(instruction, [instruction.kind, instruction.kind, "pred"])
    blocks.set_result(instruction, np.where(condition, if_true, if_false))


@handles(r"prmt\.b32")
def permute_bytes(blocks, instruction):
    """Each of the selector's four digits picks one of eight bytes, or that byte's sign."""
    low, high, selector = blocks.sources(instruction)
    pool, picked = join([low, high]), []
    for index in range(4):
        digit = (selector >> (4 * index)) & 15
        byte = (pool >> (8 * (digit & 7))).astype(np.uint8)
        picked.append(np.where(digit & 8, (byte >> 7) * 255, byte))
    blocks.set_result(instruction, join(picked))


@handles(r"bfe\.[su](32|64)")
def extract_field(blocks, instruction):
    value, start, length = blocks.sources(instruction, [instruction.kind, "u8", "u8"])
    width = width_of(instruction.kind)
    spare = (width - np.minimum(length, width)).astype(value.dtype)
    at_the_top = (value >> start.astype(value.dtype)) << spare
    blocks.set_result(instruction, np.where(length > 0, at_the_top >> spare, 0))


@handles(r"bfi\.b(32|64)")
def insert_field(blocks, instruction):
    field, base, start, length = blocks.sources(instruction, [instruction.kind, instruction.kind, "u8", "u8"])
    place = ~(~np.zeros_like(base) << length) << start
    blocks.set_result(instruction, (base & ~place) | ((field << start) & place))


@handles(r"shf\.[lr]\.(wrap|clamp)\.b32")
def funnel_shift(blocks, instruction):
    direction, mode, _ = instruction.modifiers
    low, high, amount = blocks.sources(instruction)
    amount = amount % 32 if mode == "wrap" else np.minimum(amount, 32)
    both = join([low, high])
    blocks.set_result(instruction, (both << amount) >> 32 if direction == "l" else both >> amount)
