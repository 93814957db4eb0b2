"""Scalar arithmetic and control flow: the arith, math and scf dialects."""

import functools
import operator

import numpy as np
from emulation.errors import Fault

from hivm.executor.core import rule
from hivm.executor.elements import DTYPES, bits_of, is_float, narrow, unsigned, widen, wrapped


def _quotient(a: int, b: int) -> int:
    if b == 0:
        raise Fault("an integer is divided by zero")
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _remainder(a: int, b: int) -> int:
    return a - _quotient(a, b) * b


_SIGNED = {
    "arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul, "arith.divsi": _quotient,
    "arith.remsi": _remainder, "arith.minsi": min, "arith.maxsi": max,
    "arith.andi": operator.and_, "arith.ori": operator.or_, "arith.xori": operator.xor,
    "arith.shli": operator.lshift, "arith.shrsi": operator.rshift,
    "arith.trunci": int, "arith.index_cast": int,
}  # fmt: skip
_UNSIGNED = {
    "arith.divui": _quotient, "arith.remui": _remainder, "arith.shrui": operator.rshift,
    "arith.extui": int, "arith.index_castui": int,
}  # fmt: skip
_FLOAT = {
    "arith.addf": np.add, "arith.subf": np.subtract, "arith.mulf": np.multiply, "arith.divf": np.divide,
    "arith.maximumf": np.maximum, "arith.minimumf": np.minimum, "math.sqrt": np.sqrt, "math.absf": np.abs,
    "arith.maxnumf": np.fmax, "arith.minnumf": np.fmin,
}  # fmt: skip
_ORDERS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_INTEGER_PREDICATES = ["seq", "sne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]
_FLOAT_PREDICATES = [
    "false",
    "oeq",
    "ogt",
    "oge",
    "olt",
    "ole",
    "one",
    "ord",
    "ueq",
    "ugt",
    "uge",
    "ult",
    "ule",
    "une",
    "uno",
    "true",
]


@functools.cache
def _constant(text: str):
    if text in ("true", "false"):
        return int(text == "true")
    number, element = text.split(" : ")
    if not is_float(element):
        return wrapped(int(number, 0), element)
    if number.startswith("0x"):
        return np.frombuffer(int(number, 16).to_bytes(bits_of(element) // 8, "little"), DTYPES[element])[0]
    return narrow(float(number), element)


@rule("arith.constant")
def constant(core, op):
    return _constant(op.attributes["value"])


@rule(*_SIGNED)
def signed_arithmetic(core, op, *operands):
    return wrapped(_SIGNED[op.name](*operands), op.result_types[0])


@rule(*_UNSIGNED)
def unsigned_arithmetic(core, op, *operands):
    return wrapped(_UNSIGNED[op.name](*(unsigned(one, op.operand_types[0]) for one in operands)), op.result_types[0])


@rule(*_FLOAT)
def float_arithmetic(core, op, *operands):
    element = op.result_types[0]
    return narrow(_FLOAT[op.name](*(widen(one, element) for one in operands)), element)


@rule("arith.extsi")
def extend(core, op, value):
    return -value if op.operand_types[0] == "i1" else value


@rule("arith.extf", "arith.truncf", "arith.sitofp")
def to_float(core, op, value):
    return narrow(widen(value, op.operand_types[0]), op.result_types[0])


@rule("arith.fptosi")
def to_integer(core, op, value):
    return wrapped(int(widen(value, op.operand_types[0])), op.result_types[0])


@rule("arith.bitcast")
def bitcast(core, op, value):
    result = np.asarray(value, DTYPES[op.operand_types[0]]).view(DTYPES[op.result_types[0]])[()]
    return result if is_float(op.result_types[0]) else int(result)


@rule("arith.cmpi")
def compare_integers(core, op, a, b):
    predicate = _INTEGER_PREDICATES[op.integer("predicate")]
    if predicate[0] == "u":
        a, b = unsigned(a, op.operand_types[0]), unsigned(b, op.operand_types[0])
    return int(_ORDERS[predicate[1:]](a, b))


@rule("arith.cmpf")
def compare_floats(core, op, *operands):
    predicate = _FLOAT_PREDICATES[op.integer("predicate")]
    a, b = (widen(one, op.operand_types[0]) for one in operands)
    if np.isnan(a) or np.isnan(b):
        return int(predicate[0] == "u")
    return int(predicate == "ord" if predicate in ("ord", "uno") else _ORDERS[predicate[1:]](a, b))


@rule("arith.select")
def select(core, op, condition, first, second):
    return first if condition else second


@rule("scf.for")
def loop(core, op, begin, end, step, *carried):
    for counter in range(begin, end, step):
        carried = core.run(op.regions[0], [counter, *carried])
    return list(carried)


@rule("scf.if")
def branch(core, op, condition):
    return core.run(op.regions[0 if condition else 1], [])
