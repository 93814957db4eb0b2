"""The C for each operation that works lane by lane, on scalars and on vectors. `vectors.h` has the helpers.

A true mask is 1 as a scalar, and all ones in a vector. 16-bit floats are held as their bits.
"""

import struct

import torch

from fused_ops.backends.cpu.parse import (
    ASSIGN,
    CARRY,
    COPY,
    JOIN,
    SPLIT,
    SWAP,
    Function,
    Operation,
    UnsupportedKernel,
    Value,
    walk,
)

_HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}
_ANY_LANES = {
    COPY: "{0}",
    "arith.addf": "{0} + {1}",
    "arith.addi": "{0} + {1}",
    "arith.subf": "{0} - {1}",
    "arith.subi": "{0} - {1}",
    "arith.mulf": "{0} * {1}",
    "arith.muli": "{0} * {1}",
    "arith.divf": "{0} / {1}",
    "tt.precise_divf": "{0} / {1}",
    "arith.negf": "-{0}",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shli": "{0} << {1}",
    "arith.shrsi": "{0} >> {1}",
}
_CASTS = ("arith.extsi", "arith.trunci", "arith.sitofp", "arith.fptosi")
_SCALAR = _ANY_LANES | {
    **dict.fromkeys(_CASTS, "({type}){0}"),
    "arith.shrui": "(u{type}){0} >> {1}",
    "arith.divsi": "{0} / {1}",
    "arith.remsi": "{0} % {1}",
    "arith.select": "{0} ? {1} : {2}",
    "arith.extf": "widen_{source}(splat_{source}({0}))[0]",
    "arith.truncf": "narrow_{type}(splat_f32({0}))[0]",
    "math.absf": "__builtin_fabsf({0})",
    "math.sqrt": "__builtin_sqrtf({0})",
    "tt.precise_sqrt": "__builtin_sqrtf({0})",
    "math.rsqrt": "1 / __builtin_sqrtf({0})",
    "math.exp": "__builtin_expf({0})",
    "math.log": "__builtin_logf({0})",
    "tt.addptr": "{0} + {1}",
    "tt.int_to_ptr": "({type}){0}",
    "tt.bitcast": "(union {{ {source} from; {type} to; }}){{{0}}}.to",
    "tt.get_program_id": "program",
    "tt.get_num_programs": "programs",
}
_VECTOR = _ANY_LANES | {
    **dict.fromkeys(_CASTS, "CONVERT({0}, v{type})"),
    "arith.select": "where_{type}({0}, {1}, {2})",
    "arith.extf": "widen_{source}({0})",
    "arith.truncf": "narrow_{type}({0})",
    "math.absf": "(vf32)((vi32){0} & 0x7FFFFFFF)",
    "math.sqrt": "square_root({0})",
    "tt.precise_sqrt": "square_root({0})",
    "math.rsqrt": "1 / square_root({0})",
    "math.exp": "exponential({0})",
    "math.log": "EACH_LANE(__builtin_logf, {0})",
    "tt.bitcast": "(v{type}){0}",
    SWAP: "swap_pairs({0})",
}
# When each of these gives its first operand, and not its second.
_FIRST_WINS = {
    "arith.minsi": "{0} < {1}",
    "arith.maxsi": "{0} > {1}",
    "arith.minnumf": "({0} < {1}) | ({1} != {1})",
    "arith.maxnumf": "({0} > {1}) | ({1} != {1})",
    "arith.minimumf": "({0} < {1}) | ({0} != {0})",
    "arith.maximumf": "({0} > {1}) | ({0} != {0})",
}
_ON_FLOAT_VECTORS = {
    "arith.select": "blend({0}, {1}, {2})",
    "arith.minnumf": "minimum({0}, {1})",
    "arith.maxnumf": "maximum({0}, {1})",
    "arith.minimumf": "minimum_or_nan({0}, {1})",
    "arith.maximumf": "maximum_or_nan({0}, {1})",
}
_PREDICATES = {
    "arith.cmpi": {"eq": "==", "ne": "!=", "slt": "<", "sle": "<=", "sgt": ">", "sge": ">="},
    "arith.cmpf": {"oeq": "==", "une": "!=", "olt": "<", "ole": "<=", "ogt": ">", "oge": ">="},
}
_ON_MASKS = (COPY, "arith.select", "arith.andi", "arith.ori", "arith.xori", "arith.extui", "arith.uitofp")
_ON_HALVES = (COPY, "arith.select", "arith.extf", "arith.truncf", "tt.bitcast")
_SHAPING = ("tt.make_range", "tt.splat", "tt.broadcast", "tt.reshape", "tt.reduce", SPLIT, JOIN, SWAP)
_STRUCTURAL = ("arith.constant", "tt.load", "tt.store", *_SHAPING)
_CONTROL = ("scf.for", "scf.if", ASSIGN, CARRY)
_KNOWN = {*_SCALAR, *_FIRST_WINS, *_PREDICATES, *_ON_MASKS, *_STRUCTURAL, *_CONTROL}


def check_known(function: Function) -> None:
    """Call this before planning, which would drop an operation whose result is unused, whatever else it does."""
    for operation in walk(function.body):
        if operation.name not in _KNOWN:
            raise UnsupportedKernel(operation.name)
        if operation.name in (SPLIT, JOIN, SWAP) and operation.result.element != "f32":
            raise UnsupportedKernel("tt.split or tt.join", f"on {operation.result.element}")


def _bits(constant: Operation) -> int:
    """Returns the bits of a float32 or an int32. TTIR writes infinity and NaN in hexadecimal."""
    if constant.result.element == "i32" or "x" in constant.literal:
        return int(constant.literal, 0)
    return int.from_bytes(struct.pack("<f", float(constant.literal)), "little")


def constant(operation: Operation) -> str:
    """Returns the constant as a scalar in C."""
    element, text = operation.result.element, operation.literal
    if element in _HALVES:
        return text if "x" in text else str(torch.tensor(float(text), dtype=_HALVES[element]).view(torch.uint16).item())
    if element == "f32":
        return f"float_of({_bits(operation):#x}u /* {text} */)"
    return {"true": "1", "false": "0"}.get(text, text)


def uniform(value: Value) -> Value | None:
    """Returns the scalar that fills all the value's lanes, if there is one."""
    if value.source is not None and value.source.name == "tt.splat":
        return value.source.operands[0]
    return None if value.shape else value


def _fits_bfloat16(value: Value) -> bool:
    """Returns whether its low 16 bits are known to be zero, as after a kernel's own rounding."""
    source = value.source
    if source is None or value.element not in ("f32", "i32"):
        return False
    if source.name == "arith.constant":
        return _bits(source) % 2**16 == 0
    if source.name == "arith.select":
        return all(map(_fits_bfloat16, source.operands[1:]))
    return source.name in ("tt.bitcast", "arith.andi") and any(map(_fits_bfloat16, source.operands))


def _second_is(value: Value, name: str, bits: int) -> Value | None:
    """Returns the first operand, if the value is that operation on int32 with that constant."""
    source = value.source
    if source is None or source.name != name or value.element != "i32":
        return None
    second = source.operands[1].source
    is_that_constant = second is not None and second.name == "arith.constant" and _bits(second) == bits
    return source.operands[0] if is_that_constant else None


def shortcut(value: Value) -> tuple[str, Value] | None:
    """Returns C that gives a vector from an earlier one in fewer instructions, and that earlier one."""
    source = value.source
    if (shifted := _second_is(value, "arith.andi", 0xFFFF)) and (bits := _second_is(shifted, "arith.shrsi", 16)):
        return "(vi32)((vui32){0} >> 16)", bits
    if source is not None and source.name == "arith.truncf" and value.element == "bf16":
        cast = source.operands[0].source
        if cast and cast.name == "tt.bitcast" and (bits := _second_is(cast.operands[0], "arith.andi", -0x10000)):
            return "upper_halves({0})", bits
    return None


def _template(operation: Operation, on_vectors: bool) -> str | None:
    name = operation.name
    elements = {value.element for value in (*operation.operands, operation.result)}
    if name == "arith.sitofp" and on_vectors and "i8" in elements and elements & _HALVES.keys():
        return "narrow_{type}(CONVERT(widen_i8({0}), vf32))"  # Triton has folded a cast through float32
    if name not in _ON_HALVES and elements & _HALVES.keys():
        return None
    if name == "arith.truncf" and on_vectors and "bf16" in elements and _fits_bfloat16(operation.operands[0]):
        return "upper_halves((vi32){0})"
    if name in _CASTS and on_vectors and operation.operands[0].element == "i8":
        return "CONVERT(widen_i8({0}), v{type})"
    if name in _CASTS and on_vectors and operation.result.element == "i8":
        return "narrow_i8(CONVERT({0}, vi32))"
    if name in _PREDICATES and operation.operands[0].element != "i1":
        sign = _PREDICATES[name].get(operation.literal)
        return sign and (f"CONVERT({{0}} {sign} {{1}}, vi1)" if on_vectors else f"{{0}} {sign} {{1}}")
    if name not in _ON_MASKS and "i1" in elements:
        return None
    if name in ("arith.extui", "arith.uitofp") and "i1" in elements:
        return "CONVERT(-{0}, v{type})" if on_vectors else "{0}"
    if on_vectors and operation.result.element == "f32" and name in _ON_FLOAT_VECTORS:
        return _ON_FLOAT_VECTORS[name]
    if name in _FIRST_WINS:
        condition = _FIRST_WINS[name]
        return (
            f"where_{{type}}(CONVERT({condition}, vi1), {{0}}, {{1}})" if on_vectors else f"{condition} ? {{0}} : {{1}}"
        )
    return (_VECTOR if on_vectors else _SCALAR).get(name)


def formula(operation: Operation, operands: list[str]) -> str:
    """`operands` are the names of C variables."""
    result = operation.result
    source = operation.operands[-1].element if operation.operands else result.element
    template = _template(operation, on_vectors=bool(result.shape))
    if template is None:
        raise UnsupportedKernel(f"{operation.name} {operation.literal}".strip(), f"on {source}")
    return template.format(*operands, type=result.element, source=source)
