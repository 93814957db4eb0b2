"""Writes one loop over lanes as vector code.

Each row is covered in strips. The first loop takes the strips in which every mask holds, and so tests none. The second
takes the rest.
"""

from collections.abc import Mapping

from fused_ops.backends.cpu import formulas
from fused_ops.backends.cpu.addresses import Bound, Term, access_bounds, add, address_of, bounds_of, multiply
from fused_ops.backends.cpu.parse import Operation, UnsupportedKernel, Value
from fused_ops.backends.cpu.plan import Loop

STRIP = 32  # as in vectors.h
LOOP_MARK = "fused_ops lanes"  # a comment in the assembly, by which the audit finds the loop

Indices = tuple[str, ...]  # for each axis of a tile, "row" or "lane"


def pitch(value: Value) -> int:
    """The length of a row of its array: never less than a strip."""
    return max(value.shape[-1], STRIP)


def least(counts: list[Term]) -> str:
    first, *others = dict.fromkeys(counts)
    return f"least({first}, {least(others)})" if others else str(first)


def _cell(value: Value, indices: Indices) -> str:
    offset = f"{indices[0]} * {pitch(value)} + {indices[1]}" if len(indices) == 2 else indices[0]
    return f"scratch->{value.name}[{offset}]"


class _Body:
    """What is done to one vector of lanes."""

    def __init__(self, loop: Loop, arrays: Mapping[Value, Loop | None], masked: bool) -> None:
        self._loop, self._arrays, self._masked = loop, arrays, masked
        self._indices = ("row", "lane")[-len(loop.shape) :]
        self._vectors: dict[tuple[Value, Indices], str] = {}
        self.lines: list[str] = []
        self.counts: dict[str, str] = {}  # C expression -> name, for the live lanes of a mask in this row
        self.pointers: dict[str, str] = {}  # C expression -> name, for where an access starts in this row
        self.stored: list[Term] = []  # the counts of the stores
        for effect in loop.effects:
            self._effect(effect)

    def _count(self, bounds: list[Bound], indices: Indices) -> str:
        counts: list[Term] = [self._loop.shape[-1]]
        for bound in bounds:
            is_lanes = indices[bound.axis] == "lane"
            counts.append(bound.limit if is_lanes else f"(row < {bound.limit} ? {counts[0]} : 0)")
        return self.counts.setdefault(least(counts), f"count{len(self.counts)}")

    def _access(self, access: Operation) -> tuple[str, str]:
        """Where its row starts, and the number of lanes that it touches."""
        address = address_of(access)
        if address.strides[-1] != 1:
            raise UnsupportedKernel(access.name, "whose lanes are not neighbours in memory")
        start = add(address.base, multiply("row", address.strides[0])) if len(self._indices) == 2 else address.base
        pointer = self.pointers.setdefault(str(start), f"pointer{len(self.pointers)}")
        return pointer, self._count(access_bounds(access), self._indices)

    def _expression(self, value: Value, indices: Indices) -> str:
        source, element = value.source, value.element
        if element == "i64" or value.is_pointer:
            raise UnsupportedKernel(source.name if source else "scf.for", f"on a tile of {element}")
        if not value.shape:
            return f"splat_{element}({value.name})"
        if source is None or self._arrays.get(value, self._loop) is not self._loop:
            cell = _cell(value, indices)
            return f"load_{element}(&{cell})" if indices[-1] == "lane" else f"repeat_{element}({cell})"
        if source.name == "tt.load":
            pointer, count = self._access(source)
            if self._masked:
                return f"load_some_{element}({pointer} + lane, {count} - lane)"
            return f"load_{element}({pointer} + lane)"
        if source.name == "arith.constant":
            return f"splat_{element}({formulas.constant(source)})"
        if source.name == "tt.splat":
            return self._vector(source.operands[0], ())
        if source.name == "tt.broadcast":
            return self._vector(source.operands[0], (indices[source.axis],))
        if source.name == "tt.make_range":
            return f"splat_i32({source.literal} + {indices[0]})" + (" + LANE_NUMBERS" if indices[0] == "lane" else "")
        if element == "i1" and (bounds := bounds_of(value)):
            count = self._count(bounds, indices)
            return f"first_lanes({count} - lane)" if self._masked else "splat_i1(1)"
        return formulas.formula(source, [self._vector(operand, indices) for operand in source.operands])

    def _vector(self, value: Value, indices: Indices) -> str:
        if (value, indices) not in self._vectors:
            expression = self._expression(value, indices)
            self._vectors[value, indices] = name = f"{value.name}_{len(self._vectors)}"
            self.lines.append(f"v{value.element} {name} = {expression};")
        return self._vectors[value, indices]

    def _effect(self, effect: Operation) -> None:
        if effect.name == "tt.load":
            self._vector(effect.result, self._indices)
            return
        value = effect.operands[1 if effect.name == "tt.store" else 0]
        vector = self._vector(value, self._indices)
        if effect.name == "tt.store":
            pointer, count = self._access(effect)
            self.stored.append(count)
            if self._masked:
                self.lines.append(f"store_some_{value.element}({pointer} + lane, {vector}, {count} - lane);")
            else:
                self.lines.append(f"store_{value.element}({pointer} + lane, {vector});")
        elif _sums_lanes(effect):
            if self._loop.shape[-1] < STRIP:
                vector = f"where_f32(first_lanes({self._loop.shape[-1]} - lane), {vector}, splat_f32(0))"
            self.lines.append(f"add_to(&{effect.result.name}_sums, {vector});")
        elif effect.name == "tt.reduce":
            cell = _cell(effect.result, ("lane",))
            self.lines.append(f"store_f32(&{cell}, row == 0 ? {vector} : load_f32(&{cell}) + {vector});")
        else:
            self.lines.append(f"store_{value.element}(&{_cell(effect.result, self._indices)}, {vector});")


def _sums_lanes(effect: Operation) -> bool:
    return effect.name == "tt.reduce" and effect.axis == len(effect.operands[0].shape) - 1


def emit_loop(loop: Loop, arrays: Mapping[Value, Loop | None]) -> list[str]:
    plain, masked = _Body(loop, arrays, masked=False), _Body(loop, arrays, masked=True)
    rows, width = loop.shape if len(loop.shape) == 2 else (1, *loop.shape)
    sums = [effect.result for effect in loop.effects if _sums_lanes(effect)]
    # Lanes that no store reaches can be left out, unless an array or a sum needs them.
    only_accesses = all(effect.name in ("tt.load", "tt.store") for effect in loop.effects)
    unfinished = " || ".join(f"strip < {count}" for count in dict.fromkeys(plain.stored if only_accesses else [width]))

    lines = [f"f32 {total.name};" for total in sums if not total.shape]
    lines.append(f"for (i64 row = 0; row < {rows}; row++) {{")
    lines += [f"const i64 {name} = {count};" for count, name in plain.counts.items()]
    lines += [f"const __auto_type {name} = {start};" for start, name in plain.pointers.items()]
    lines += [f"Sums {total.name}_sums = {{0}};" for total in sums]
    lines += [
        "i64 strip = 0;",
        f"ROLLED for (; strip + STRIP <= {least([width, *plain.counts.values()])}; strip += STRIP) {{",
        f'MARK("{LOOP_MARK} {width}");',
        *(f"PREFETCH({name} + strip);" for name in plain.pointers.values()),
        "UNROLLED FOR_LANES_OF(strip) {",
        *plain.lines,
        "}",
        "}",
        f"ROLLED for (; {unfinished or 0}; strip += STRIP) {{",
        "ROLLED FOR_LANES_OF(strip) {",
        *masked.lines,
        "}",
        "}",
    ]
    for total in sums:
        lines.append(f"{_cell(total, ('row',)) if total.shape else total.name} = total_of({total.name}_sums);")
    return [*lines, "}"]
