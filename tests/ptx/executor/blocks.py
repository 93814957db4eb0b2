"""The state of thread blocks that run in lock step. A register is an array that broadcasts to [blocks, threads]."""

import copy
import dataclasses

import numpy as np
from emulation.errors import Unsupported

from ptx.executor.bits import constant, dtype_of
from ptx.executor.global_memory import GlobalMemory
from ptx.executor.parse import Kernel
from ptx.executor.shared_memory import WARP


@dataclasses.dataclass
class Counts:
    bytes_read: int = 0  # of global memory, as threads ask for them: a value that all of them load counts each time
    bytes_written: int = 0
    barriers: int = 0  # those for a whole block, summed over the blocks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int  # of a block
    shared_bytes: int  # of a block
    parameters: dict[str, int]  # their bits
    memory: GlobalMemory
    approx_ulps: int  # how far from zero the results of approximate instructions are moved
    counts: Counts


def _special_registers(launch, block_numbers):
    threads = np.arange(launch.threads)[None, :]
    values = {"%tid.x": threads, "%tid.y": 0, "%tid.z": 0, "%ntid.x": launch.threads, "%laneid": threads % WARP}
    indices = np.unravel_index(block_numbers, launch.grid, order="F")
    for axis, size, index in zip("xyz", launch.grid, indices, strict=True):
        values[f"%ctaid.{axis}"] = index.reshape(-1, 1)
        values[f"%nctaid.{axis}"] = size
    return {name: np.atleast_2d(value).astype(np.uint32) for name, value in values.items()}


class Blocks:
    """Holds blocks that have taken the same branches so far."""

    def __init__(self, launch, block_numbers, shared):
        self.launch, self.shared = launch, shared
        self.slots = np.arange(block_numbers.size)  # their places in `shared`
        self.registers = _special_registers(launch, block_numbers)
        self.position = 0  # of the next instruction
        self.active = None  # the threads that are at `position`; None if all are
        self.parked = {}  # the other threads, by their position
        self.mask = None  # the active threads that pass the present instruction's guard; None if all threads do

    @property
    def shape(self):
        return self.slots.size, self.launch.threads

    def subset(self, chosen):
        """Returns some of the blocks, none of which has parked threads."""
        other = copy.copy(self)
        other.slots, other.shared, other.parked = self.slots[chosen], self.shared.fork(), {}
        other.registers = {name: value[chosen] if len(value) > 1 else value for name, value in self.registers.items()}
        return other

    def get(self, name, kind):
        """Reads a register or a constant."""
        value = self.registers.get(name)
        if value is not None:
            dtype = dtype_of(kind)
            return value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)
        if name.startswith("!"):
            return ~self.get(name[1:], kind)
        if name in self.launch.kernel.register_kinds:
            return constant("-1", kind)  # not yet written, so NaN
        return constant(name, kind)

    def set(self, name, value):
        if name == "_":
            return
        kind = self.launch.kernel.register_kinds[name]
        value = value.astype(dtype_of(kind), copy=False)
        if self.mask is not None:
            value = np.where(self.mask, value, self.get(name, kind))
        self.registers[name] = value

    def sources(self, instruction, kinds=None):
        """Returns the operands after the first. By default, all are of the instruction's own kind."""
        operands = instruction.operands[1:]
        kinds = kinds or [instruction.kind] * len(operands)
        return [self.get(name, kind) for (name,), kind in zip(operands, kinds, strict=True)]

    def set_result(self, instruction, value):
        (name,) = instruction.operands[0]
        self.set(name, value)

    def gather(self, value):
        """Returns a flat array, with an item for each thread that executes the present instruction."""
        value = np.broadcast_to(value, self.shape)
        if self.mask is None:
            return value.ravel()
        return value[np.broadcast_to(self.mask, self.shape)]

    def scatter(self, items):
        """Undoes `gather`."""
        if self.mask is None:
            return items.reshape(self.shape)
        value = np.zeros(self.shape, items.dtype)
        value[np.broadcast_to(self.mask, self.shape)] = items
        return value

    def from_lanes(self, value, lanes):
        """Returns, for each thread, the value that the given lane of its own warp holds."""
        first_of_warp = self.get("%tid.x", "s32") // WARP * WARP
        threads = np.broadcast_to(first_of_warp + lanes, self.shape)
        return np.take_along_axis(np.broadcast_to(value, self.shape), threads, axis=1)

    def require_all_threads(self):
        if self.mask is not None:
            raise Unsupported("only some threads take part")
