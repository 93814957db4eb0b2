"""Writes one loop over lanes as vector code.

Each row is covered in strips, by three loops: over the strips in which every mask holds, then those in which some lane
is live, and then the padding. Only the second tests any mask. A very wide row with no sum or array begins with a
fourth, which covers its two halves together.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fused_ops.backends.cpu import formulas
from fused_ops.backends.cpu.addresses import Bound, Term, access_bounds, add, address_of, affine, bounds_of, multiply
from fused_ops.backends.cpu.parse import JOIN, MAXIMUM, SPLIT, SUM, SWAP, Operation, UnsupportedKernel, Value
from fused_ops.backends.cpu.plan import Loop

STRIP = 32  # as in vectors.h
_HALVED_WIDTH = 2**15  # narrower rows gain nothing from `_both_halves`
LOOP_MARK = "fused_ops lanes"  # a comment in the assembly, by which the audit finds the loop
_PREFETCHES = {"tt.load": "PREFETCH", "tt.store": "PREFETCH_OUTPUT"}

Indices = tuple[str, ...]  # for each axis of a tile, "row" or "lane"


class _Reduction(NamedTuple):
    """Spells a reduction in C, with the helpers of vectors.h."""

    start: str  # declares the accumulator
    include: str
    finish: str
    pair: str  # combines two vectors
    neutral: str


_REDUCTIONS = {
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


def _cell(value: Value, indices: Indices) -> str:
    return f"scratch->{value.name}[{_offset(value, indices)}]"


def _row_start(access: Operation) -> str:
    address = address_of(access)
    if address.strides[-1] != 1:
        raise UnsupportedKernel(access.name, "whose lanes are not neighbours in memory")
    return str(add(address.base, multiply("row", address.strides[0])) if len(address.strides) == 2 else address.base)


def _run_to_fetch(access: Operation) -> str:
    """Returns the start of what a row of the loop prefetches. For a transposed tile, that is its share of a column."""
    address = address_of(access)
    if address.strides[-1] == 1:
        return _row_start(access)
    (rows, width), (_, lane_stride) = access.result.shape, address.strides
    return f"({address.base} + row * {width} / {rows} * {lane_stride} + row * {width} % {rows})"


def streams_of(loop: Loop) -> dict[str, Operation]:
    """Returns what a loop prefetches, by the name of the Stream that follows it. A load and a store may share one."""
    return {f"{access.operands[0].name}_stream": access for access in loop.prefetched}


class _Live(enum.Enum):
    """Describes the lanes of a vector for which the masks hold."""

    ALL = enum.auto()
    SOME = enum.auto()
    NONE = enum.auto()


class _Body:
    """Writes what is done to one strip of lanes."""

    def __init__(self, loop: Loop, arrays: Mapping[Value, Loop | None], live: _Live) -> None:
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
        if self._live is _Live.SOME:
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
        pointer = self.pointers.setdefault(_row_start(access), f"pointer{len(self.pointers)}")
        return pointer, self._count(access_bounds(access), self._indices)

    def _expression(self, value: Value, indices: Indices) -> str:
        source, element = value.source, value.element
        if element == "i64" or value.is_pointer:
            raise UnsupportedKernel(source.name if source else "scf.for", f"on a tile of {element}")
        if not value.shape:
            return f"splat_{element}({value.name})"
        if source is None or self._arrays.get(value, self._loop) is not self._loop:
            cell = _cell(value, indices)
            if indices[-1] == "lane":
                return f"load_{element}(&{cell})"
            # Read once for the row, since the compiler must assume that any store changes it.
            return self.row_constants.setdefault(f"repeat_{element}({cell})", f"constant{len(self.row_constants)}")
        if source.name == "tt.load":
            pointer, count = self._access(source)
            return {
                _Live.ALL: f"load_{element}({pointer} + lane)",
                _Live.SOME: f"load_some_{element}({pointer} + lane, {count} - lane)",
                _Live.NONE: f"splat_{element}(0)",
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
            return f"every_second(&{_cell(source.operands[0], (*indices[:-1], '2 * lane'))}, {source.literal})"
        if source.name == JOIN:
            first, second = (_cell(operand, (*indices[:-1], "lane / 2")) for operand in source.operands)
            return f"interleaved(&{first}, &{second})"
        if source.name == "tt.make_range":
            return f"splat_i32({source.literal} + {indices[0]})" + (" + LANE_NUMBERS" if indices[0] == "lane" else "")
        if element == "i1" and (bounds := bounds_of(value)):
            count = self._count(bounds, indices)
            return (
                f"first_lanes({count} - lane)"
                if self._live is _Live.SOME
                else f"splat_i1({int(self._live is _Live.ALL)})"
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
            if self._live is not _Live.SOME:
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
            if self._live is _Live.SOME:
                self._statements.append(f"store_some_{value.element}({pointer} + lane, {vector}, {count} - lane);")
            elif self._live is _Live.ALL:
                self._statements.append(f"output_{value.element}({pointer} + lane, {vector});")
        elif _reduces_lanes(effect):
            how = _REDUCTIONS[effect.literal]
            if self._loop.shape[-1] < STRIP:
                vector = f"where_f32(first_lanes({self._loop.shape[-1]} - lane), {vector}, splat_f32({how.neutral}))"
            self._statements.append(f"{how.include}(&{effect.result.name}_so_far, {vector});")
        elif effect.name == "tt.reduce":
            cell = _cell(effect.result, ("lane",))
            how = _REDUCTIONS[effect.literal]
            so_far = f"(row == 0 ? splat_f32({how.neutral}) : load_f32(&{cell}))"
            self._statements.append(f"store_f32(&{cell}, {how.pair.format(so_far, vector)});")
        else:
            self._statements.append(f"store_{value.element}(&{_cell(effect.result, self._indices)}, {vector});")


def _reduces_lanes(effect: Operation) -> bool:
    return effect.name == "tt.reduce" and effect.axis == len(effect.operands[0].shape) - 1


def _strips(condition: str, body: _Body, before: Sequence[str] = ()) -> list[str]:
    return [f"ROLLED for (; {condition}; strip += STRIP) {{", *before, *body.for_strip("strip"), "}"]


def _both_halves(lanes: str, body: _Body, mark: str) -> list[str]:
    """The hardware fetches only so far ahead of each run of addresses, so two runs keep memory busier than one."""
    return [
        f"const i64 half = staggered_half({lanes});",
        "ROLLED for (; strip < half; strip += STRIP) {",
        mark,
        *body.for_strip("strip"),
        *body.for_strip("half + strip"),
        "}",
        "strip += half;",
    ]


def emit_loop(loop: Loop, arrays: Mapping[Value, Loop | None]) -> list[str]:
    whole, partial, padding = (_Body(loop, arrays, live) for live in _Live)
    rows, width = loop.shape if len(loop.shape) == 2 else (1, *loop.shape)
    counts, streams = list(whole.counts.values()), streams_of(loop)
    unmasked = least([width, *counts])  # the lanes of a row for which every mask holds
    totals = {effect.result: _REDUCTIONS[effect.literal] for effect in loop.effects if _reduces_lanes(effect)}

    lines = [f"f32 {total.name};" for total in totals if not total.shape]
    if loop.pass_number == 0:
        lines += [f"follow(&{name}, {address_of(access).base}, {rows * width});" for name, access in streams.items()]
    lines.append(f"for (i64 row = 0; row < {rows}; row++) {{")
    lines += [f"const i64 {name} = {count};" for count, name in whole.counts.items()]
    lines += [f"const __auto_type {name} = {start};" for start, name in (whole.pointers | whole.row_constants).items()]
    for name, access in streams.items():
        lines.append(f"const __auto_type {name}_row = AHEAD_OF({name}, {_run_to_fetch(access)});")
    lines += [how.start.format(f"{total.name}_so_far") for total, how in totals.items()]
    lines.append(f"i64 strip = 0, fetched = {loop.pass_number} * {unmasked} / {loop.passes};")

    share = -(-STRIP // loop.passes)
    prefetches = [f"{_PREFETCHES[access.name]}({name}_row + fetched, {share});" for name, access in streams.items()]
    prefetches.append(f"fetched += {share};")
    mark = f'MARK("{LOOP_MARK} {width}");'
    only_accesses = all(effect.name in ("tt.load", "tt.store") for effect in loop.effects)
    if only_accesses and width >= _HALVED_WIDTH:
        lines += _both_halves(unmasked, whole, mark)
    lines += _strips(f"strip + STRIP <= {unmasked}", whole, [mark, *prefetches])
    if counts:
        lines += _strips(" || ".join(f"strip < {count}" for count in counts), partial)
    if not only_accesses:  # arrays and sums have no masks
        lines += _strips(f"strip < {width}", padding)
    for total, how in totals.items():
        lines.append(f"{_cell(total, ('row',)) if total.shape else total.name} = {how.finish}({total.name}_so_far);")
    return [*lines, "}"]
