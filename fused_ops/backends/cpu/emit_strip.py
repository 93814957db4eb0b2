"""Writes what a loop does to one strip of lanes, as vector code."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from fused_ops.backends.cpu import formulas
from fused_ops.backends.cpu.addresses import Bound, Term, access_bounds, add, address_of, affine, bounds_of, multiply
from fused_ops.backends.cpu.parse import JOIN, MAXIMUM, SPLIT, SUM, SWAP, Operation, UnsupportedKernel, Value
from fused_ops.backends.cpu.plan import Loop

STRIP = 32  # as in vectors.h

Indices = tuple[str, ...]  # for each axis of a tile, "row" or "lane"


class _Reduction(NamedTuple):
    """Spells a reduction in C, with the helpers of vectors.h."""

    start: str  # declares the accumulator
    include: str
    finish: str
    pair: str  # combines two vectors
    neutral: str


REDUCTIONS = {
    SUM: _Reduction("Sums {} = {{0}};", include="add_to", finish="total_of", pair="{} + {}", neutral="-0.0f"),
    MAXIMUM: _Reduction(
        "vf32 {} = splat_f32(LOWEST);", include="raise_to", finish="largest_of", pair="larger({}, {})", neutral="LOWEST"
    ),
}


def pitch(value: Value) -> int:
    """Returns the length of a row of the tile's array, which is never less than a strip."""
    return max(value.shape[-1], STRIP)


def least(counts: list[Term]) -> str:
    first, *others = dict.fromkeys(counts)
    return f"least({first}, {least(others)})" if others else str(first)


def _offset(value: Value, indices: Indices) -> str:
    return f"{indices[0]} * {pitch(value)} + {indices[1]}" if len(indices) == 2 else indices[0]


def cell_of(value: Value, indices: Indices) -> str:
    return f"scratch->{value.name}[{_offset(value, indices)}]"


def row_start(access: Operation) -> str:
    address = address_of(access)
    if address.strides[-1] != 1:
        raise UnsupportedKernel(access.name, "whose lanes are not neighbours in memory")
    return str(add(address.base, multiply("row", address.strides[0])) if len(address.strides) == 2 else address.base)


class Live(enum.Enum):
    """Describes the lanes of a vector for which the masks hold."""

    ALL = enum.auto()
    SOME = enum.auto()
    NONE = enum.auto()


class Body:
    """Writes what is done to one strip of lanes."""

    def __init__(self, loop: Loop, arrays: Mapping[Value, Loop | None], live: Live) -> None:
        self._loop, self._arrays, self._live = loop, arrays, live
        self._indices = ("row", "lane")[-len(loop.shape) :]
        self._vectors: dict[tuple[Value, Indices], str] = {}
        self._declarations: list[str] = []
        self._statements: list[str] = []
        self.counts: dict[str, str] = {}  # C expression -> name, for the live lanes of a mask in this row
        self.pointers: dict[str, str] = {}  # C expression -> name, for where an access starts in this row
        self.row_constants: dict[str, str] = {}  # C expression -> name
        for effect in loop.effects:
            self._effect(effect)

    def for_strip(self, start: str) -> list[str]:
        """Each statement is done for all the strip's vectors before the next, unless a mask ends in the strip.

        A processor looks only so far ahead. So it overlaps long chains of arithmetic only if their steps take turns.
        """
        if self._live is Live.SOME:
            return [f"ROLLED FOR_LANES_OF({start}) {{", *self._declarations, *self._statements, "}"]
        loops = [f"UNROLLED FOR_LANES_OF({start}) {statement}" for statement in self._statements]
        return ["{", *self._declarations, *loops, "}"]

    def _count(self, bounds: list[Bound], indices: Indices) -> str:
        counts: list[Term] = [self._loop.shape[-1]]
        for bound in bounds:
            is_lanes = indices[bound.axis] == "lane"
            counts.append(bound.limit if is_lanes else f"(row < {bound.limit} ? {counts[0]} : 0)")
        return self.counts.setdefault(least(counts), f"count{len(self.counts)}")

    def _access(self, access: Operation) -> tuple[str, str]:
        """Returns where the access's row starts, and the number of lanes that it touches."""
        pointer = self.pointers.setdefault(row_start(access), f"pointer{len(self.pointers)}")
        return pointer, self._count(access_bounds(access), self._indices)

    def _expression(self, value: Value, indices: Indices) -> str:
        source, element = value.source, value.element
        if element == "i64" or value.is_pointer:
            raise UnsupportedKernel(source.name if source else "scf.for", f"on a tile of {element}")
        if not value.shape:
            return f"splat_{element}({value.name})"
        if source is None or self._arrays.get(value, self._loop) is not self._loop:
            cell = cell_of(value, indices)
            if indices[-1] == "lane":
                return f"load_{element}(&{cell})"
            # Read once for the row, since the compiler must assume that any store changes it.
            return self.row_constants.setdefault(f"repeat_{element}({cell})", f"constant{len(self.row_constants)}")
        if source.name == "tt.load":
            pointer, count = self._access(source)
            return {
                Live.ALL: f"load_{element}({pointer} + lane)",
                Live.SOME: f"load_some_{element}({pointer} + lane, {count} - lane)",
                Live.NONE: f"splat_{element}(0)",
            }[self._live]
        if source.name == "arith.constant":
            return f"splat_{element}({formulas.constant(source)})"
        if source.name == "tt.splat":
            return self._vector(source.operands[0], ())
        if source.name == "tt.broadcast":
            return self._vector(source.operands[0], (indices[source.axis],))
        if source.name == "tt.reshape":
            return self._reshaped(value, source.operands[0], indices)
        if source.name in (SPLIT, JOIN, SWAP) and indices[-1] != "lane":
            raise UnsupportedKernel("tt.split or tt.join", "across rows")
        if source.name == SPLIT:
            return f"every_second(&{cell_of(source.operands[0], (*indices[:-1], '2 * lane'))}, {source.literal})"
        if source.name == JOIN:
            first, second = (cell_of(operand, (*indices[:-1], "lane / 2")) for operand in source.operands)
            return f"interleaved(&{first}, &{second})"
        if source.name == "tt.make_range":
            return f"splat_i32({source.literal} + {indices[0]})" + (" + LANE_NUMBERS" if indices[0] == "lane" else "")
        if element == "i1" and (bounds := bounds_of(value)):
            count = self._count(bounds, indices)
            return (
                f"first_lanes({count} - lane)"
                if self._live is Live.SOME
                else f"splat_i1({int(self._live is Live.ALL)})"
            )
        if source.name == "arith.select" and (condition := formulas.uniform(source.operands[0])):
            first, second = (self._vector(operand, indices) for operand in source.operands[1:])
            return f"{condition.name} ? {first} : {second}"
        if source.name == "arith.muli" and element == "i32" and indices == ("lane",) and (line := affine(value)):
            (step,) = line.strides
            return f"splat_i32((i32)({line.base} + lane * {step})) + LANE_NUMBERS * (i32){step}"
        if (found := formulas.shortcut(value)) and self._is_in_registers(value, found[1]):
            return found[0].format(self._vector(found[1], indices))
        return formulas.formula(source, [self._vector(operand, indices) for operand in source.operands])

    def _is_in_registers(self, value: Value, earlier: Value) -> bool:
        """Returns whether this loop computes all the way from the earlier value, with no read from an array."""
        while value is not earlier and value.source is not None:
            if self._arrays.get(value, self._loop) is not self._loop:
                return False
            value = value.source.operands[0]
        return True

    def _reshaped(self, value: Value, original: Value, indices: Indices) -> str:
        """Whole strips are laid out alike in any shape, so a reshape reads the original's array."""
        if min(value.shape[-1], original.shape[-1]) < STRIP or indices[-1] != "lane":
            raise UnsupportedKernel("tt.reshape", f"with fewer than {STRIP} lanes, or across them")
        return f"load_{value.element}(&scratch->{original.name}[{_offset(value, indices)}])"

    def _vector(self, value: Value, indices: Indices) -> str:
        if (value, indices) not in self._vectors:
            expression = self._expression(value, indices)
            name = declared = f"{value.name}_{len(self._vectors)}"
            if self._live is not Live.SOME:
                name, declared = f"{name}[vector]", f"{name}[STRIP / LANES]"
            self._declarations.append(f"v{value.element} {declared};")
            self._statements.append(f"{name} = {expression};")
            self._vectors[value, indices] = name
        return self._vectors[value, indices]

    def _effect(self, effect: Operation) -> None:
        if effect.name == "tt.load":
            self._vector(effect.result, self._indices)
            return
        value = effect.operands[1 if effect.name == "tt.store" else 0]
        vector = self._vector(value, self._indices)
        if effect.name == "tt.store":
            pointer, count = self._access(effect)
            if self._live is Live.SOME:
                self._statements.append(f"store_some_{value.element}({pointer} + lane, {vector}, {count} - lane);")
            elif self._live is Live.ALL:
                self._statements.append(f"output_{value.element}({pointer} + lane, {vector});")
        elif reduces_lanes(effect):
            how = REDUCTIONS[effect.literal]
            if self._loop.shape[-1] < STRIP:
                vector = f"where_f32(first_lanes({self._loop.shape[-1]} - lane), {vector}, splat_f32({how.neutral}))"
            self._statements.append(f"{how.include}(&{effect.result.name}_so_far, {vector});")
        elif effect.name == "tt.reduce":
            cell = cell_of(effect.result, ("lane",))
            how = REDUCTIONS[effect.literal]
            so_far = f"(row == 0 ? splat_f32({how.neutral}) : load_f32(&{cell}))"
            self._statements.append(f"store_f32(&{cell}, {how.pair.format(so_far, vector)});")
        else:
            self._statements.append(f"store_{value.element}(&{cell_of(effect.result, self._indices)}, {vector});")


def reduces_lanes(effect: Operation) -> bool:
    return effect.name == "tt.reduce" and effect.axis == len(effect.operands[0].shape) - 1
