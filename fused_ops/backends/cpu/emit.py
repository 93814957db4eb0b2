"""Step 4: writes a planned kernel as C. The source is the same for every instruction set."""

import math
from collections.abc import Iterator

from fused_ops.backends.cpu import formulas
from fused_ops.backends.cpu.addresses import access_bounds, address_of, mask_of
from fused_ops.backends.cpu.emit_loop import emit_loop, streams_of
from fused_ops.backends.cpu.emit_strip import least, pitch
from fused_ops.backends.cpu.parse import ASSIGN, CARRY, Function, Operation, UnsupportedKernel
from fused_ops.backends.cpu.plan import Control, Loop, Plan, Step


def _gather(load: Operation) -> str:
    """A tile whose lanes are strided in memory is first copied to its array."""
    tile, address, bounds = load.result, address_of(load), access_bounds(load)
    shape, strides = list(tile.shape), list(address.strides)
    counts = [least([size, *(b.limit for b in bounds if b.axis == axis)]) for axis, size in enumerate(shape)]
    if len(shape) == 1:
        shape, strides, counts = [1, *shape], [0, *strides], ["1", *counts]
    layout = ", ".join(map(str, [shape[0], pitch(tile), *strides, *counts]))
    return f"gather((char *)scratch->{tile.name}, (char *){address.base}, sizeof({tile.element}), {layout});"


def _scatter(store: Operation) -> str:
    """A row whose lanes are strided in memory is copied there from its array."""
    tile, address = store.operands[1], address_of(store)
    if len(tile.shape) > 1:
        raise UnsupportedKernel(store.name, "of rows whose lanes are not neighbours in memory")
    count = least([tile.shape[0], *(bound.limit for bound in access_bounds(store))])
    place = f"{address.base}[lane * {address.strides[0]}]"
    return f"for (i64 lane = 0; lane < {count}; lane++) {place} = scratch->{tile.name}[lane];"


def _bare(operation: Operation) -> str:
    if not operation.result.shape:
        return _scalar(operation)
    return _scatter(operation) if operation.name == "tt.store" else _gather(operation)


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
