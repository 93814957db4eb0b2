"""PTX text to a list of instructions."""

import dataclasses
import re

from emulation.errors import Unsupported

from ptx.executor.bits import width_of

_FILE = re.compile(r'\.file\s+(?P<number>\d+)\s+"(?:[^"]*/)?(?P<name>[^"/]*)"')
_ENTRY = re.compile(
    r"\.entry\s+(?P<name>\w+)\((?P<parameters>.*?)\).*?^\{(?P<body>.*?)(?:^\$L__func_end0:|\Z)", re.S | re.M
)
# Braces outside a statement are scopes of inline assembly, which need no names of their own.
_TOKEN = re.compile(r"\.loc\s+(?P<file>\d+)\s+(?P<line>\d+).*|(?P<label>[$\w]+):(?!:)|(?P<statement>[@.\w][^;]*);")
_INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+) )?(?P<name>[\w.:]+) ?(?P<operands>.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")
_OPERAND_ITEM = re.compile(r"[^][{},+|\s]+")
_DECLARATION = re.compile(r"\.reg ?\.(?P<kind>\w+) (?P<names>.*)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Instruction:
    name: str  # "ld.global.v4.b32"
    opcode: str  # "ld"
    modifiers: tuple[str, ...]  # ("global", "v4", "b32")
    operands: tuple[tuple[str, ...], ...]  # {a, b} and [a + b] have two items, and a plain operand has one
    guard: str | None  # "%p1" or "!%p1"
    where: str  # its text and source line, for messages

    @property
    def kind(self):
        return self.modifiers[-1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    parameters: tuple[str, ...]
    register_kinds: dict[str, str]  # "pred", or "b" and a width
    labels: dict[str, int]  # positions in `code`
    code: tuple[Instruction, ...]


def _declared_registers(statement):
    declaration = _DECLARATION.fullmatch(statement)
    kind = "pred" if declaration["kind"] == "pred" else f"b{width_of(declaration['kind'])}"
    names = []
    for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", declaration["names"]):
        if count:  # %r<3> declares %r0, %r1 and %r2
            names += [f"{name}{index}" for index in range(int(count))]
        else:
            names.append(name)
    return dict.fromkeys(names, kind)


def _instruction(statement, source_line):
    found = _INSTRUCTION.fullmatch(statement)
    if found is None:
        raise Unsupported(f"cannot parse `{statement}`")
    opcode, *modifiers = found["name"].split(".")
    return Instruction(
        name=found["name"],
        opcode=opcode,
        modifiers=tuple(modifiers),
        operands=tuple(tuple(_OPERAND_ITEM.findall(operand)) for operand in _OPERAND.findall(found["operands"])),
        guard=found["guard"],
        where=f"`{statement}` ({source_line})",
    )


def parse(text):
    files = {found["number"]: found["name"] for found in _FILE.finditer(text)}
    text = re.sub(r"//.*", "", text)
    entry = _ENTRY.search(text)
    if entry is None or re.search(r"\.func\b", text):
        raise Unsupported("expected one entry, and no functions")
    register_kinds, labels, code = {}, {}, []
    source_line = "no source line"
    for token in _TOKEN.finditer(entry["body"]):
        statement = " ".join((token["statement"] or "").split())
        if token["file"]:
            source_line = f"{files.get(token['file'])}:{token['line']}"
        elif token["label"]:
            labels[token["label"]] = len(code)
        elif statement.startswith(".reg"):
            register_kinds |= _declared_registers(statement)
        elif not statement.startswith(".pragma"):
            code.append(_instruction(statement, source_line))
    declarations = [declaration for declaration in entry["parameters"].split(",") if declaration.strip()]
    return Kernel(
        name=entry["name"],
        parameters=tuple(declaration.split()[-1] for declaration in declarations),
        register_kinds=register_kinds,
        labels=labels,
        code=tuple(code),
    )
