"""Reads MLIR in its generic form, which has one operation on each line and the same syntax for all."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

_Value = TypeVar("_Value")
_Lines = Iterator[tuple[int, str]]  # each with its number

_HEAD = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\) ?(.*)')
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|->|>=|<=| : |[<>()\[\]{},]')


@dataclasses.dataclass
class Block:
    arguments: list[str] = dataclasses.field(default_factory=list)
    argument_types: list[str] = dataclasses.field(default_factory=list)
    ops: list["Op"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, kw_only=True)
class Op:
    name: str
    line: int
    results: list[str]
    operands: list[str]
    regions: list[Block]
    attributes: dict[str, str]  # as written
    operand_types: list[str]
    result_types: list[str]

    def integers(self, name: str) -> list[int]:
        """Reads an attribute such as `array<i64: 0, 1>` or `[0, 1]`."""
        return [int(number) for number in re.findall(r"-?\b\d+\b", self.attributes.get(name, ""))]

    def integer(self, name: str) -> int:
        return self.integers(name)[0]

    def choice(self, name: str, default: str = "") -> str:
        """Reads an attribute such as `#hivm.round_mode<rint>`."""
        return self.attributes[name].rpartition("<")[2].removesuffix(">") if name in self.attributes else default

    def segments(self, values: Sequence[_Value]) -> list[list[_Value]]:
        """Cuts the operands' values into the groups that the operation's definition names."""
        rest = iter(values)
        return [[next(rest) for _ in range(size)] for size in self.integers("operandSegmentSizes")]

    def walk(self) -> Iterator["Op"]:
        yield self
        for region in self.regions:
            for op in region.ops:
                yield from op.walk()


class MemrefType(NamedTuple):
    shape: tuple[int | None, ...]  # None where it is known only at run time
    element: str
    strides: tuple[int | None, ...] | None  # None for a dense layout
    offset: int | None
    space: str  # "gm" for global memory, or "ub" for the unified buffer


def bits_of(element: str) -> int:
    return 64 if element == "index" else int(element.lstrip("bfiu"))


def split(text: str, separator: str = ",") -> list[str]:
    """Splits at the separators that are outside all brackets."""
    parts, depth, start = [], 0, 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("<", "(", "[", "{"):
            depth += 1
        elif token[0] in (">", ")", "]", "}"):
            depth -= 1
        elif token[0] == separator and depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def _matched(pattern: str | re.Pattern[str], text: str) -> re.Match[str]:
    found = re.match(pattern, text)
    if found is None:
        raise ValueError(f"cannot read this MLIR: {text[:200]}")
    return found


def _number(text: str) -> int | None:
    return None if text.strip() == "?" else int(text)


@functools.cache
def memref_type(text: str) -> MemrefType:
    sizes, element = _matched(r"memref<((?:(?:\d+|\?)x)*)(\w+)", text).groups()
    layout = re.search(r"strided<\[([^\]]*)\](?:, offset: ([^>]+))?>", text)
    space = re.search(r"address_space<(\w+)>", text)
    return MemrefType(
        shape=tuple(map(_number, sizes.split("x")[:-1])),
        element=element,
        strides=tuple(map(_number, split(layout[1]))) if layout else None,
        offset=_number(layout[2]) if layout and layout[2] else 0,
        space=space[1] if space else "gm",
    )


def _attributes(text: str) -> dict[str, str]:
    """Reads properties, in `<{}>`, and attributes, in `{}`, together."""
    entries = text.strip().removeprefix("<").replace("}> {", ", ").removesuffix(">")[1:-1]
    pairs = (entry.partition(" = ") for entry in split(entries))
    return {name.strip('"'): value for name, _, value in pairs}


def _types(text: str) -> list[str]:
    return split(text[1:-1]) if text.startswith("(") else [text]


def _regions(lines: _Lines) -> tuple[list[Block], str]:
    """Returns an operation's regions, and what follows them on their last line."""
    regions = [Block()]
    for number, line in lines:
        if line.startswith("})"):
            return regions, line[2:]
        if line == "}, {":
            regions.append(Block())
        elif line.startswith("^"):
            for argument in split(line.partition("(")[2].rpartition("):")[0]):
                name, _, kind = argument.partition(": ")
                regions[-1].arguments.append(name)
                regions[-1].argument_types.append(kind)
        else:
            regions[-1].ops.append(_op(number, line, lines))
    raise ValueError("cannot read this MLIR: a region does not end")


def _op(number: int, line: str, lines: _Lines) -> Op:
    result, count, name, operands, rest = _matched(_HEAD, line).groups()
    results = [result] if result else []
    if count:
        results = [f"{result}#{index}" for index in range(int(count))]
    regions: list[Block] = []
    if rest.endswith("({"):
        regions, after = _regions(lines)
        rest = rest.removesuffix("({").strip() + after
    attributes, signature = split(f" {rest}", " : ")
    operand_types, result_types = map(_types, split(signature, "->"))
    return Op(
        name=name,
        line=number,
        results=results,
        operands=split(operands),
        regions=regions,
        attributes=_attributes(attributes),
        operand_types=operand_types,
        result_types=result_types,
    )


def parse_kernel(text: str) -> Op:
    """Returns a module's entry function."""
    for alias, meaning in reversed(re.findall(r"(?m)^(#\w+) = (.*)$", text)):
        text = re.sub(rf"{alias}\b(?! =)", meaning, text)
    numbered = ((number, line.strip()) for number, line in enumerate(text.splitlines(), 1))
    lines = ((number, line) for number, line in numbered if line and not line.startswith(("#", "//")))
    module = _op(*next(lines), lines)
    return next(op for op in module.walk() if op.name == "func.func" and "hacc.entry" in op.attributes)
