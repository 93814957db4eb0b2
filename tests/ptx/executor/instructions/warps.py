"""Instructions that threads execute together: shuffles, reductions and barriers."""

import numpy as np
from emulation.errors import Unsupported

from ptx.executor.instructions.integers import OPERATIONS
from ptx.executor.instructions.registry import handles
from ptx.executor.shared_memory import WARP


def _require_whole_warps(blocks, members):
    blocks.require_all_threads()
    if (members != -1).any():
        raise Unsupported("only some lanes take part")


@handles(r"shfl\.sync\.(bfly|idx|up|down)\.b32")
def shuffle(blocks, instruction):
    _, mode, _ = instruction.modifiers
    value, operand, control, members = blocks.sources(instruction, ["b32", "s32", "s32", "s32"])
    _require_whole_warps(blocks, members)
    lane, operand = blocks.get("%laneid", "s32"), operand & 31
    segment_mask = (control >> 8) & 31
    first_lane = lane & segment_mask
    bound = first_lane | (control & 31 & ~segment_mask)
    if mode == "bfly":
        source = lane ^ operand
    elif mode == "idx":
        source = first_lane | (operand & ~segment_mask)
    elif mode == "up":
        source = lane - operand
    else:
        source = lane + operand
    is_within = source >= bound if mode == "up" else source <= bound
    blocks.set_result(instruction, blocks.from_lanes(value, np.where(is_within, source, lane)))


@handles(r"redux\.sync\.((add|min|max)\.[su]32|(and|or|xor)\.b32)")
def reduce_over_warp(blocks, instruction):
    _, operation, kind = instruction.modifiers
    value, members = blocks.sources(instruction, [kind, "s32"])
    _require_whole_warps(blocks, members)
    by_warp = np.broadcast_to(value, blocks.shape).reshape(blocks.slots.size, -1, WARP)
    blocks.set_result(instruction, np.repeat(OPERATIONS[operation].reduce(by_warp, axis=2), WARP, axis=1))


@handles(r"bar\.warp\.sync")
def warp_barrier(blocks, instruction):
    ((members,),) = instruction.operands
    _require_whole_warps(blocks, blocks.get(members, "s32"))
    blocks.shared.warp_barrier()


@handles(r"(bar|barrier)(\.cta)?\.sync(\.aligned)?")
def block_barrier(blocks, instruction):
    blocks.require_all_threads()
    if len(instruction.operands) > 1:
        raise Unsupported("a barrier for part of a block")
    blocks.shared.block_barrier()
    blocks.launch.counts.barriers += blocks.slots.size
