"""Step 4: writes a planned kernel as C. The source is the same for every instruction set."""

import math
from collections.abc import Iterator

from fused_ops.backends.cpu import formulas
from fused_ops.backends.cpu.addresses import access_bounds, address_of, mask_of
from fused_ops.backends.cpu.emit_loop import emit_loop, streams_of
from fused_ops.backends.cpu.emit_strip import least, pitch
from fused_ops.backends.cpu.parse import ASSIGN, CARRY, Function, Operation
from fused_ops.backends.cpu.plan import Control, Loop, Plan, Step


def _strided_copy(access: Operation) -> str:
    """A tile whose lanes are strided in memory is copied to its array, or from there."""
    is_store = access.name == "tt.store"
    tile = access.operands[1] if is_store else access.result
    address, bounds = address_of(access), access_bounds(access)
    shape, strides = list(tile.shape), list(address.strides)
    counts = [least([size, *(b.limit for b in bounds if b.axis == axis)]) for axis, size in enumerate(shape)]
    if len(shape) == 1:
        shape, strides, counts = [1, *shape], [0, *strides], ["1", *counts]
    places = [f"(char *)scratch->{tile.name}", f"(char *){address.base}"]
    fields = ", ".join(map(str, [*places, f"sizeof({tile.element})", pitch(tile), *strides, *counts]))
    return f"scatter((Strided){{{fields}}});" if is_store else f"gather((Strided){{{fields}}}, {shape[0]});"


def _bare(operation: Operation) -> str:
    return _strided_copy(operation) if operation.result.shape else _scalar(operation)


def _scalar(operation: Operation) -> str:
    result, operands = operation.result, [operand.name for operand in operation.operands]
    if operation.name in (ASSIGN, CARRY):
        return f"{result.name} = {operands[0]};"
    if operation.name == "tt.store":
        mask = mask_of(operation)
        return (f"if ({mask.name}) " if mask else "") + f"*{operands[0]} = {operands[1]};"
    if operation.name == "tt.load":
        mask, other = mask_of(operation), operands[2] if len(operands) == 3 else "0"
        expression = f"{mask.name} ? *{operands[0]} : {other}" if mask else f"*{operands[0]}"
    elif operation.name == "arith.constant":
        expression = formulas.constant(operation)
    else:
        expression = formulas.formula(operation, operands)
    return f"{result.element} {result.name} = {expression};"


def _control(control: Control, plan: Plan) -> list[str]:
    operation = control.operation
    if operation.name == "scf.for":
        counter = operation.result.name
        start, stop, step = (operand.name for operand in operation.operands)
        openings = [f"for ({operation.result.element} {counter} = {start}; {counter} < {stop}; {counter} += {step}) {{"]
    else:
        openings = [f"if ({operation.operands[0].name}) {{", "else {"]
    lines = []
    for opening, block in zip(openings, control.blocks, strict=False):
        lines += [opening, *_steps(block, plan), "}"]
    return lines


def _steps(steps: list[Step], plan: Plan) -> list[str]:
    lines = []
    for step in steps:
        if isinstance(step, Control):
            lines += _control(step, plan)
        elif isinstance(step, Loop):
            lines += emit_loop(step, plan.arrays)
        else:
            lines.append(_bare(step))
    return lines


def _loops(steps: list[Step]) -> Iterator[Loop]:
    for step in steps:
        if isinstance(step, Loop):
            yield step
        elif isinstance(step, Control):
            for block in step.blocks:
                yield from _loops(block)


def _indented(lines: list[str]) -> str:
    depth, text = 0, []
    for line in lines:
        depth -= line.startswith("}")
        text.append("  " * depth + line + "\n")
        depth += line.endswith("{")
    return "".join(text)


def emit(function: Function, plan: Plan) -> str:
    """Defines what `launcher.c` needs. Arrays are in a Scratch on the heap, so no tile size can overflow the stack."""
    lines = ['#include "vectors.h"', "typedef struct {"]
    lines += [f"{parameter.element} {parameter.name};" for parameter in function.parameters]
    lines += ["} Arguments;", "typedef struct {"]
    for array in plan.arrays:  # with a gap, or all would compete for the same cache sets
        lines.append(
            f"_Alignas(64) {array.element} {array.name}[{math.prod(array.shape[:-1]) * pitch(array)} + STRIP];"
        )
    lines += [
        "} Scratch;",
        "const i64 scratch_bytes = sizeof(Scratch);",
        "void run_program(const Arguments *arguments, Scratch *restrict scratch, i32 program, i32 programs) {",
    ]
    lines += [
        f"{parameter.element} {parameter.name} = arguments->{parameter.name};" for parameter in function.parameters
    ]
    lines += [f"{variable.element} {variable.name};" for variable in function.variables if not variable.shape]
    streams = [name for loop in _loops(plan.steps) for name in streams_of(loop)]
    lines += [f"Stream {name} = {{0}};" for name in dict.fromkeys(streams)]
    return _indented([*lines, *_steps(plan.steps, plan), "}"])
