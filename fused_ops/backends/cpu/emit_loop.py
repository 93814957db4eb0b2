"""Writes one loop over lanes as vector code.

Each row is covered in strips, by three loops: over the strips in which every mask holds, then those in which some lane
is live, and then the padding. Only the second tests any mask. A very wide row with no sum or array begins with a
fourth, which covers its two halves together.

In a tile of several rows, those that no mask cuts come first, and have the first loop alone. They are often so short
that the other two would cost a tenth of their time.
"""

from collections.abc import Mapping, Sequence

from fused_ops.backends.cpu.addresses import address_of, multiply
from fused_ops.backends.cpu.emit_strip import REDUCTIONS, STRIP, Body, Live, cell_of, least, reduces_lanes, row_start
from fused_ops.backends.cpu.parse import Operation, Value
from fused_ops.backends.cpu.plan import Loop

_HALVED_WIDTH = 2**15  # `_both_halves` gains nothing on fewer lanes, and can halve their speed
LOOP_MARK = "fused_ops lanes"  # a comment in the assembly, by which the audit finds the loop
_PREFETCHES = {"tt.load": "PREFETCH", "tt.store": "PREFETCH_OUTPUT"}


def _run_to_fetch(access: Operation) -> str:
    """Returns the start of what a row of the loop prefetches. For a transposed tile, that is its share of a column."""
    address = address_of(access)
    if address.strides[-1] == 1:
        return row_start(access)
    (rows, width), (_, lane_stride) = access.result.shape, address.strides
    fetched = f"(ui32)row * {width}"  # unsigned, so that dividing it is a shift
    return f"({address.base} + (i64)({fetched} / {rows}) * {lane_stride} + {fetched} % {rows})"


def _guessed_step(access: Operation) -> str:
    """A transposed tile is taken to move along its lanes. The hardware would not fetch that one by itself."""
    address = address_of(access)
    if address.strides[-1] == 1:
        return "0"
    return f"{multiply(access.result.shape[-1], address.strides[-1])} * (i64)sizeof *{address.base}"


def streams_of(loop: Loop) -> dict[str, Operation]:
    """Returns what a loop prefetches, by the name of the Stream that follows it. A load and a store may share one."""
    return {f"{access.operands[0].name}_stream": access for access in loop.prefetched}


def _strips(condition: str, body: Body, before: Sequence[str] = ()) -> list[str]:
    return [f"ROLLED for (; {condition}; strip += STRIP) {{", *before, *body.for_strip("strip"), "}"]


def _both_halves(lanes: str, body: Body, mark: str) -> list[str]:
    """The hardware fetches only so far ahead of each run of addresses, so two runs keep memory busier than one."""
    return [
        f"const i64 half = {lanes} < {_HALVED_WIDTH} ? 0 : staggered_half({lanes});",
        "ROLLED for (; strip < half; strip += STRIP) {",
        mark,
        *body.for_strip("strip"),
        *body.for_strip("half + strip"),
        "}",
        "strip += half;",
    ]


class _Row:
    """Writes what is done to one row of a loop's tile."""

    def __init__(self, loop: Loop, arrays: Mapping[Value, Loop | None]) -> None:
        self._loop, self._width = loop, loop.shape[-1]
        self._whole, self._partial, self._padding = (Body(loop, arrays, live) for live in Live)
        self.counts = self._whole.counts
        self.totals = {effect.result: REDUCTIONS[effect.literal] for effect in loop.effects if reduces_lanes(effect)}
        self._only_accesses = all(effect.name in ("tt.load", "tt.store") for effect in loop.effects)

    def unmasked(self) -> list[str]:
        """Returns the code for a row in which every mask holds."""
        return [*self._whole_strips(str(self._width)), *self._finish()]

    def masked(self) -> list[str]:
        names = list(self.counts.values())
        lines = [f"const i64 {name} = {count};" for count, name in self.counts.items()]
        lines += self._whole_strips(least([self._width, *names]))
        if names:
            lines += _strips(" || ".join(f"strip < {name}" for name in names), self._partial)
        if not self._only_accesses:  # arrays and sums have no masks
            lines += _strips(f"strip < {self._width}", self._padding)
        return [*lines, *self._finish()]

    def _whole_strips(self, lanes: str) -> list[str]:
        """Starts the row, and covers the strips among its first `lanes`, for which every mask holds."""
        loop, body, streams = self._loop, self._whole, streams_of(self._loop)
        lines = [f"const __auto_type {name} = {start};" for start, name in (body.pointers | body.row_constants).items()]
        for name, access in streams.items():
            lines.append(f"const __auto_type {name}_row = AHEAD_OF({name}, {_run_to_fetch(access)});")
        lines += [how.start.format(f"{total.name}_so_far") for total, how in self.totals.items()]
        lines.append(f"i64 strip = 0, fetched = {loop.pass_number} * {lanes} / {loop.passes};")

        share = -(-STRIP // loop.passes)
        prefetches = [f"{_PREFETCHES[access.name]}({name}_row + fetched, {share});" for name, access in streams.items()]
        prefetches.append(f"fetched += {share};")
        mark = f'MARK("{LOOP_MARK} {self._width}");'
        if self._only_accesses and self._width >= _HALVED_WIDTH:
            lines += _both_halves(lanes, body, mark)
        return lines + _strips(f"strip + STRIP <= {lanes}", body, [mark, *prefetches])

    def _finish(self) -> list[str]:
        return [
            f"{cell_of(total, ('row',)) if total.shape else total.name} = {how.finish}({total.name}_so_far);"
            for total, how in self.totals.items()
        ]


def emit_loop(loop: Loop, arrays: Mapping[Value, Loop | None]) -> list[str]:
    row = _Row(loop, arrays)
    rows, width = loop.shape if len(loop.shape) == 2 else (1, *loop.shape)
    lines = [f"f32 {total.name};" for total in row.totals if not total.shape]
    if loop.pass_number == 0:
        for name, access in streams_of(loop).items():
            lines.append(f"follow(&{name}, {address_of(access).base}, {rows * width}, {_guessed_step(access)});")
    lines += ["{", "i64 row = 0;"]
    if rows > 1 and row.counts and width >= STRIP:
        lines += [f"for (; row < {rows} && {least(list(row.counts))} == {width}; row++) {{", *row.unmasked(), "}"]
    return [*lines, f"for (; row < {rows}; row++) {{", *row.masked(), "}", "}"]
