"""Step 2: TTIR text becomes a graph of operations.

Three things are made simpler on the way. Axes of size 1 are dropped, so a value is a scalar, a row of lanes, or rows of
lanes. A last axis of pairs, which only `tl.split` and `tl.join` may use, stays part of the lanes. And
what a loop or a branch hands on becomes a variable, which the operations ASSIGN and CARRY write.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

ASSIGN = "assign"  # sets a variable that nothing has read yet
CARRY = "carry"  # replaces a variable's value for the loop's next turn
COPY = "copy"
SPLIT = "tt.split"  # takes every second lane, from the one that its literal names
JOIN = "tt.join"  # interleaves the lanes of two tiles
SWAP = "swap"  # exchanges each lane with the other of its pair
SUM, MAXIMUM = "arith.addf", "arith.maxnumf"  # what a reduction combines with

_LOCATION = re.compile(r' loc\((?:"[^"]*"|[^()"]|\([^()]*\))*\)')
_HINTS = re.compile(r" \{tt\.[^}]*\}")
_OPERATION = re.compile(
    r'(?:(?P<result>%[\w.$-]+)(?::\d+|, (?P<second>%[\w.$-]+))? = )?"?(?P<name>[\w.]+)"?(?P<rest>.*)'
)
_NAME = re.compile(r"%[\w.$#-]+")
_TYPE = re.compile(r"(?:tensor<(?P<sizes>(?:\d+x)+))?(?P<pointer>!tt\.ptr<)?(?P<element>bf16|f16|f32|i\d+)>*")


class UnsupportedKernel(NotImplementedError):
    def __init__(self, operation: str, detail: str = "") -> None:
        super().__init__(f"the cpu backend cannot translate {operation} {detail}".strip())


@dataclasses.dataclass(eq=False)
class Value:
    name: str  # in C
    element: str  # such as "f32", or "f32*" for a pointer
    shape: tuple[int, ...]
    source: "Operation | None" = None  # None for parameters, loop counters and variables

    @property
    def is_pointer(self) -> bool:
        return self.element.endswith("*")


@dataclasses.dataclass(eq=False)
class Operation:
    name: str
    operands: list[Value]
    result: Value  # for a store, its address. For a loop, its counter. For a branch, its condition
    literal: str = ""  # a constant's value, a comparison's predicate, a range's start, or a reduction's kind
    axis: int = 0  # that a reduction removes, or that a broadcast's operand runs along
    blocks: list[list["Operation"]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Function:
    parameters: list[Value]
    variables: list[Value]
    body: list[Operation]


def walk(block: list[Operation]) -> Iterator[Operation]:
    for operation in block:
        yield operation
        for inner in operation.blocks:
            yield from walk(inner)


def _drop_unused_splits(block: list[Operation]) -> None:
    """The splits of a swap are left over, and each would cost an array."""
    used = {operand for operation in walk(block) for operand in operation.operands}
    for inner in [block, *(inner for operation in walk(block) for inner in operation.blocks)]:
        inner[:] = [operation for operation in inner if operation.name != SPLIT or operation.result in used]


def _parse_type(operation: str, text: str) -> tuple[str, tuple[int, ...]]:
    """Returns the element type, and the sizes as they are written."""
    found = _TYPE.fullmatch(text.strip())
    sizes = tuple(int(size) for size in re.findall(r"\d+", found["sizes"] or "")) if found else ()
    if found is None or len(_squeezed(sizes)) > 2:
        raise UnsupportedKernel(operation, f"of the type {text.strip()}")
    return found["element"] + ("*" if found["pointer"] else ""), sizes


def _written_sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"(\d+)x", text)))


def _squeezed(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in sizes if size > 1)


def _field(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else ""


class _Parser:
    def __init__(self, ttir: str) -> None:
        lines = (_HINTS.sub("", _LOCATION.sub("", line)).strip() for line in ttir.splitlines())
        self._lines = (line for line in lines if line and not line.startswith(("#", "module")))
        self._values: dict[str, Value] = {}
        self._pairs: dict[str, Value] = {}  # tiles whose last axis has 2 lanes, as they are without that axis
        self._numbers = itertools.count()
        self._variables: list[Value] = []

    def function(self) -> Function:
        parameters = []
        for name, text in re.findall(r"(%[\w.$-]+): ([!\w.<>]+)", next(self._lines)):
            parameters.append(self._new_value(name, *_parse_type("a parameter", text)))
        body, _ = self._block([], ASSIGN)
        _drop_unused_splits(body)
        return Function(parameters, self._variables, body)

    def _new_value(self, name: str, element: str, sizes: tuple[int, ...]) -> Value:
        readable = re.sub(r"[^a-zA-Z]+", "_", name).strip("_") or "v"
        self._values[name] = Value(f"{readable}_{next(self._numbers)}", element, _squeezed(sizes))
        return self._values[name]

    def _block(self, variables: list[Value], hand_on: str) -> tuple[list[Operation], str]:
        """Returns the operations up to a closing brace, and the line with that brace."""
        block: list[Operation] = []
        while not (line := next(self._lines)).startswith("}"):
            found = _OPERATION.fullmatch(line)
            if found is None:
                raise UnsupportedKernel(_field(r"([a-z]+\.\w+)", line) or "control flow other than `for` and `if`")
            result, name, rest = found["result"], found["name"], found["rest"]
            if name in ("scf.for", "scf.if"):
                block += self._control(result, name, rest)
            elif name == "scf.yield":
                block += self._assignments(hand_on, variables, self._operands(rest))
            elif name == "tt.reduce":
                block += self._reduction(result, rest)
            elif name == SPLIT:
                block += self._split([result, found["second"]], rest)
            elif name == JOIN:
                block += self._join(result, rest)
            elif name == "tt.reshape" and self._regroups_pairs(result, rest):
                continue
            elif name == "tt.store":
                operands = self._operands(rest)
                block.append(Operation(name, operands, operands[0]))
            elif result is not None and " = %" not in rest and not rest.endswith("{"):
                block += self._simple(result, name, rest)
            elif name not in ("tt.return", "gpu.barrier", "ttg.barrier"):  # a program is one thread
                raise UnsupportedKernel(name)
        return block, line

    def _operands(self, text: str) -> list[Value]:
        names = _NAME.findall(text)
        if any(name not in self._values for name in names):
            raise UnsupportedKernel("a last axis of 2", "outside tt.split and tt.join")
        return [self._values[name] for name in names]

    def _regroups_pairs(self, result: str, rest: str) -> bool:
        """Notes a reshape that only makes or removes a last axis of pairs, and says whether it is one."""
        (operand,) = _NAME.findall(rest)
        before, after = (_written_sizes(text) for text in rest.rpartition(" : ")[2].split(" -> "))
        if operand in self._pairs and _squeezed(after) == self._pairs[operand].shape:
            self._values[result] = self._pairs[operand]
        elif len(after) > 1 and after[-1] == 2 and _squeezed((*after[:-2], 2 * after[-2])) == _squeezed(before):
            self._pairs[result] = self._operands(operand)[0]
            self._values.pop(result, None)
        else:
            return False
        return True

    def _split(self, results: Sequence[str], rest: str) -> list[Operation]:
        (operand,) = _NAME.findall(rest)
        if operand not in self._pairs:
            raise UnsupportedKernel(SPLIT, "of anything but a row that was reshaped into pairs")
        whole, operations = self._pairs[operand], []
        for position, result in enumerate(results):
            half = self._new_value(result, whole.element, (*whole.shape[:-1], whole.shape[-1] // 2))
            half.source = Operation(SPLIT, [whole], half, str(position))
            operations.append(half.source)
        return operations

    def _join(self, result: str, rest: str) -> list[Operation]:
        first, second = self._operands(rest)
        if not first.shape:
            raise UnsupportedKernel(JOIN, "of scalars")
        whole = self._pairs[result] = self._new_value(result, first.element, (*first.shape[:-1], 2 * first.shape[-1]))
        del self._values[result]
        whole.source = Operation(JOIN, [first, second], whole)
        halves = [half.source for half in (first, second) if half.source is not None and half.source.name == SPLIT]
        if [half.literal for half in halves] == ["1", "0"] and halves[0].operands == halves[1].operands:
            whole.source = Operation(SWAP, halves[0].operands, whole)
        return [whole.source]

    def _assignments(self, name: str, variables: list[Value], values: list[Value]) -> list[Operation]:
        copies, assignments = [], []
        for variable, value in zip(variables, values, strict=True):
            if value in variables:  # variables may swap, so all are read before any is written
                copy = self._new_value("%copy", value.element, value.shape)
                copy.source = Operation(COPY, [value], copy)
                copies.append(copy.source)
                value = copy
            assignments.append(Operation(name, [value], variable))
        return copies + assignments

    def _control(self, result: str | None, name: str, rest: str) -> list[Operation]:
        operands = self._operands(re.sub(r"%[\w.$-]+ = ", "", rest))
        types = [_parse_type(name, text) for text in _field(r"-> \((.*)\)", rest).split(",") if text]
        variables = [self._new_value(f"{result}#{index}", *kind) for index, kind in enumerate(types)]
        if any(variable.is_pointer for variable in variables):
            raise UnsupportedKernel(name, "that changes a pointer")
        self._variables += variables
        if name == "scf.for":
            counter, *carried = re.findall(r"(%[\w.$-]+) = ", rest)
            self._values.update(zip(carried, variables, strict=True))
            before = self._assignments(ASSIGN, variables, operands[3:])
            operation = Operation(name, operands[:3], self._new_value(counter, operands[0].element, ()))
            operation.blocks.append(self._block(variables, CARRY)[0])
        else:
            before, operation = [], Operation(name, operands, operands[0])
            block, closing = self._block(variables, ASSIGN)
            operation.blocks.append(block)
            if "else" in closing:
                operation.blocks.append(self._block(variables, ASSIGN)[0])
        for index, variable in enumerate(variables):  # the block may have used these names for its own values
            self._values[f"{result}#{index}" if len(variables) > 1 else f"{result}"] = variable
        return [*before, operation]

    def _reduction(self, result: str, rest: str) -> list[Operation]:
        _, combine, returned, closing = itertools.islice(self._lines, 4)
        operands = self._operands(rest)
        kind = _field(r"= ([\w.]+)", combine)
        if not (kind in (SUM, MAXIMUM) and combine.endswith("f32") and returned.startswith("tt.reduce.return")):
            raise UnsupportedKernel("tt.reduce", "other than a sum or a maximum of float32")
        _, sizes = _parse_type("tt.reduce", _field(r": \((.*)\) ->", closing))
        axis = int(_field(r"axis = (\d+)", rest))
        if sizes[axis] == 1:
            self._values[result] = operands[0]
            return []
        total = self._new_value(result, "f32", sizes[:axis] + sizes[axis + 1 :])
        total.source = Operation("tt.reduce", operands, total, kind, axis=len(_squeezed(sizes[:axis])))
        return [total.source]

    def _simple(self, result: str, name: str, rest: str) -> list[Operation]:
        """Parses an operation with one result and no block."""
        operands = self._operands(rest)
        arguments, _, types = rest.rpartition(" : ") if " : " in rest else (rest, "", "i1")
        result_type = re.split(r" -> | to ", types)[-1].split(",")[-1 if name == "arith.select" else 0]
        element, sizes = _parse_type(name, result_type)
        literal, axis = "", 0
        only_shapes = name in ("tt.expand_dims", "tt.splat", "tt.broadcast", "tt.reshape")
        if only_shapes and operands[0].shape == _squeezed(sizes):
            self._values[result] = operands[0]
            return []
        if name == "tt.broadcast" and not operands[0].shape:
            name = "tt.splat"
        elif name == "tt.broadcast":
            _, before = _parse_type(name, types.partition(" -> ")[0])
            axis = len(_squeezed(sizes[: before.index(operands[0].shape[0])]))
        elif name == "tt.load":
            element = element.removesuffix("*")
        elif name in ("arith.cmpi", "arith.cmpf"):
            element, literal = "i1", arguments.split(",")[0].strip()
        elif name == "tt.make_range":
            literal = _field(r"start = (-?\d+)", rest)
            name = name if _squeezed(sizes) else "arith.constant"
        elif name == "arith.constant":
            literal = arguments.strip().removeprefix("dense<").removesuffix(">")
        elif name in ("tt.get_program_id", "tt.get_num_programs") and arguments.strip() != "x":
            raise UnsupportedKernel(name, "along any axis but the first")
        value = self._new_value(result, element, sizes)
        value.source = Operation(name, operands, value, literal, axis)
        return [value.source]


def parse(ttir: str) -> Function:
    return _Parser(ttir).function()
