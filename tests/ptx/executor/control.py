"""Steps blocks through a kernel: guards, branches, and threads that part and meet again."""

import math

import numpy as np
from emulation.errors import Fault, Unsupported

from ptx.executor.blocks import Blocks
from ptx.executor.instructions import handler_for
from ptx.executor.instructions.memory import narrowest_shared_access
from ptx.executor.shared_memory import SharedMemory

_THREADS_AT_ONCE = 2**14
_BRANCHES = ("bra", "bra.uni", "ret")


def _executing_threads(blocks, instruction):
    if instruction.guard is None:
        return blocks.active
    passes = blocks.get(instruction.guard, "pred")
    if passes.all():
        return blocks.active
    return passes if blocks.active is None else passes & blocks.active


def _park(blocks, threads, position):
    blocks.parked[position] = blocks.parked.get(position, False) | threads


def _branch(blocks, instruction):
    """If whole blocks disagree, it returns two sets of them, which will each try the branch again."""
    kernel = blocks.launch.kernel
    if instruction.opcode == "ret":
        target = len(kernel.code)
    else:
        ((label,),) = instruction.operands
        target = kernel.labels[label]
    if blocks.mask is None:
        blocks.position = target
        return []
    taken = np.broadcast_to(blocks.mask, blocks.shape)
    if blocks.active is None and (taken == taken[:, :1]).all():
        blocks.position -= 1
        return [blocks.subset(taken[:, 0]), blocks.subset(~taken[:, 0])]
    _park(blocks, taken, target)
    blocks.active = ~taken if blocks.active is None else blocks.active & ~taken
    return []


def _resume_the_furthest_behind(blocks):
    """In this way, parted threads meet again at the first instruction that they have in common."""
    if blocks.active.any():
        _park(blocks, blocks.active, blocks.position)
    blocks.position = min(blocks.parked)
    threads = blocks.parked.pop(blocks.position)
    blocks.active = threads if blocks.parked else None


def _run(blocks, handlers):
    """Runs to the end, or until the blocks must be split. Returns the parts that are then left to run."""
    kernel = blocks.launch.kernel
    while blocks.position < len(kernel.code):
        instruction = kernel.code[blocks.position]
        blocks.position += 1
        blocks.mask = _executing_threads(blocks, instruction)
        if blocks.mask is None or blocks.mask.any():
            if instruction.name in _BRANCHES:
                if parts := _branch(blocks, instruction):
                    return parts
            else:
                try:
                    handlers[instruction.name](blocks, instruction)
                except (Fault, Unsupported) as error:
                    raise type(error)(f"{kernel.name}: {error}, in {instruction.where}") from None
        if blocks.active is not None:
            _resume_the_furthest_behind(blocks)
    return []


def execute(launch):
    names = {instruction.name for instruction in launch.kernel.code}.difference(_BRANCHES)
    handlers = {name: handler_for(name) for name in names}
    cell_bytes = narrowest_shared_access(launch.kernel)
    total, at_once = math.prod(launch.grid), _THREADS_AT_ONCE // launch.threads
    with np.errstate(all="ignore"):
        for first in range(0, total, at_once):
            numbers = np.arange(first, min(first + at_once, total))
            waiting = [Blocks(launch, numbers, SharedMemory(numbers.size, launch.shared_bytes, cell_bytes))]
            while waiting:
                waiting += _run(waiting.pop(), handlers)
