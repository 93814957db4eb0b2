"""Counts what a kernel's HIVM does, from its text alone. These are counts, and no model of the chip's speed."""

import dataclasses
import math
from collections.abc import Iterable

from fused_ops_autotune.compilers.mlir import Block, MemrefType, Op, bits_of, memref_type

REPEAT_BYTES = 256  # of its widest operand, that a vector instruction handles at a time
_PER_ROW_VALUES = 64  # a loop this short is over a tile's rows, not its data
_COPIES = ("hivm.hir.load", "hivm.hir.store")


@dataclasses.dataclass(frozen=True)
class Work:
    """Counts what one turn of a loop does, on a whole tile."""

    repeats: int = 0
    full_barriers: int = 0
    bytes_moved: int = 0  # to and from global memory
    bursts: int = 0  # runs of neighbouring bytes

    def times(self, count: int) -> "Work":
        return Work(*(count * value for value in dataclasses.astuple(self)))


def total(works: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*map(dataclasses.astuple, works), strict=True)))


def repeats_of(shape: tuple[int, ...], bits: int) -> int:
    """Each row of an operand starts a new repeat."""
    size = math.prod(shape)
    row = shape[-1] if shape and shape[-1] > 1 else size
    return size and size // row * math.ceil(row * bits / (8 * REPEAT_BYTES))


def is_vector_op(op: Op) -> bool:
    return op.name.startswith("hivm.hir.v") or op.name == "hivm.hir.copy"


class Kernel:
    def __init__(self, function: Op) -> None:
        self._ops = list(function.walk())
        self._definitions = {result: op for op in self._ops for result in op.results}

    def _constant(self, value: str) -> int | None:
        op = self._definitions.get(value)
        return op.integer("value") if op is not None and op.name == "arith.constant" else None

    def _whole_shape(self, value: str, kind: str) -> tuple[int, ...]:
        """A view whose sizes come at run time is a part of a tile, so this is the shape of that tile."""
        shape = memref_type(kind).shape
        op = self._definitions.get(value)
        if None not in shape or op is None or not op.operand_types[0].startswith("memref"):
            return tuple(size or 1 for size in shape)
        outer = self._whole_shape(op.operands[0], op.operand_types[0])
        if len(outer) != len(shape):
            return outer
        return tuple(size or whole for size, whole in zip(shape, outer, strict=True))

    def _buffer_operands(self, op: Op) -> list[tuple[tuple[int, ...], int]]:
        """Returns the shape and the element's bits of each operand that is in the unified buffer."""
        return [
            (self._whole_shape(value, kind), bits_of(memref_type(kind).element))
            for value, kind in zip(op.operands, op.operand_types, strict=True)
            if kind.startswith("memref") and memref_type(kind).space == "ub"
        ]

    def _work_of(self, op: Op) -> Work:
        if op.name == "scf.for":
            begin, end, step = map(self._constant, op.operands[:3])
            turns = 1 if begin is None or end is None or step is None else len(range(begin, end, step))
            return self._work_in(op.regions[0]).times(turns)
        if op.name == "scf.if":
            # A branch that only fills a tile is the padding of a last, partial one.
            only_fills = all(inner.name == "hivm.hir.vbrc" for inner in op.walk() if is_vector_op(inner))
            costlier = max(map(self._work_in, op.regions), key=dataclasses.astuple)
            return dataclasses.replace(costlier, repeats=0) if only_fills else costlier
        if op.name in _COPIES:
            shape, bits = self._buffer_operands(op)[0]
            size = math.prod(shape)
            return Work(bytes_moved=size * bits // 8, bursts=size // shape[-1] if shape and shape[-1] > 1 else 1)
        if is_vector_op(op):
            widest = max(self._buffer_operands(op), key=lambda operand: math.prod(operand[0]) * operand[1])
            return Work(repeats=repeats_of(*widest))
        return Work(full_barriers=int(op.name == "hivm.hir.pipe_barrier" and op.choice("pipe") == "PIPE_ALL"))

    def _work_in(self, block: Block) -> Work:
        return total(map(self._work_of, block.ops))

    def main_loops(self) -> list[Work]:
        """Returns the work of each innermost loop that loads from global memory."""
        loading = [
            op for op in self._ops if op.name == "scf.for" and any(inner.name == "hivm.hir.load" for inner in op.walk())
        ]
        innermost = [loop for loop in loading if not any(inner in loading for inner in list(loop.walk())[1:])]
        return [self._work_in(loop.regions[0]) for loop in innermost]

    def _allocations(self) -> list[tuple[Op, MemrefType]]:
        casts = [(op, memref_type(op.result_types[0])) for op in self._ops if op.name == "hivm.hir.pointer_cast"]
        return [(op, kind) for op, kind in casts if kind.space == "ub"]

    def buffer_bytes(self) -> int:
        """Returns the end of the highest allocation in the unified buffer."""
        ends = [
            (self._constant(address) or 0) + math.prod(size or 1 for size in kind.shape) * bits_of(kind.element) // 8
            for op, kind in self._allocations()
            for address in op.operands
        ]
        return max(ends, default=0)

    def is_double_buffered(self) -> bool:
        """The code then selects between two buffers in each turn."""
        return any(op.name == "arith.select" and op.result_types[0].startswith("memref") for op in self._ops)

    def has_scalar_loop(self) -> bool:
        """Returns whether a long loop's counter indexes single elements."""
        for loop in self._ops:
            if loop.name != "scf.for" or (self._constant(loop.operands[1]) or math.inf) <= _PER_ROW_VALUES:
                continue
            counters, body = {loop.regions[0].arguments[0]}, list(loop.walk())
            counters |= {op.results[0] for op in body if op.name == "arith.index_cast" and op.operands[0] in counters}
            for op in body:
                indices = {"memref.load": op.operands[1:], "memref.store": op.operands[2:]}.get(op.name, ())
                if not counters.isdisjoint(indices):
                    return True
        return False
