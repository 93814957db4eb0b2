"""Arithmetic and comparisons of floats."""

import numpy as np

from ptx.executor import floats
from ptx.executor.bits import is_pair, join, split
from ptx.executor.instructions.integers import COMPARISONS
from ptx.executor.instructions.registry import FLOAT, FLOAT_PAIR, handles, one_of

_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": floats.fma,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "min": np.fmin,
    "max": np.fmax,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "ex2": np.exp2,
    "lg2": np.log2,
}
_PROPAGATING_NAN = {"min": np.minimum, "max": np.maximum}


def _moved_from_zero(bits, value, ulps):
    """Zeros, infinities and NaN are exact on a GPU too."""
    is_zero = (bits << 1) == 0
    return np.where(np.isfinite(value) & ~is_zero, bits + bits.dtype.type(ulps), bits)


# Not float64, whose fma cannot be computed in float64.
@handles(rf"{one_of(_OPERATIONS)}(\.(rn|approx|full))?(\.ftz)?(\.NaN)?\.f32")
@handles(rf"{one_of(_OPERATIONS)}(\.(rn|approx))?(\.NaN)?(\.f16|\.bf16|{FLOAT_PAIR})")
def operate(blocks, instruction):
    modifiers = instruction.modifiers
    operation = (_PROPAGATING_NAN if "NaN" in modifiers else _OPERATIONS)[instruction.opcode]
    kind, flush = instruction.kind.removesuffix("x2"), "ftz" in modifiers
    count = 2 if is_pair(instruction.kind) else 1
    results = []
    for operands in zip(*(split(source, count) for source in blocks.sources(instruction)), strict=True):
        value = operation(*(floats.decode(bits, kind, flush) for bits in operands))
        bits = floats.encode(value, kind, flush=flush)
        if blocks.launch.approx_ulps and ("approx" in modifiers or "full" in modifiers):
            bits = _moved_from_zero(bits, floats.decode(bits, kind), blocks.launch.approx_ulps)
        results.append(bits)
    blocks.set_result(instruction, join(results))


def _holds(comparison, left, right):
    """With a NaN, a comparison holds only if it is unordered, as "ltu" is."""
    has_nan = np.isnan(left) | np.isnan(right)
    if comparison == "nan":
        return has_nan
    if comparison == "num":
        return ~has_nan
    if comparison.endswith("u"):
        return COMPARISONS[comparison.removesuffix("u")](left, right) | has_nan
    return COMPARISONS[comparison](left, right) & ~has_nan


@handles(rf"setp\.({one_of(COMPARISONS)}u?|num|nan)(\.ftz)?({FLOAT}|{FLOAT_PAIR})")
def compare(blocks, instruction):
    """A pair sets two predicates, `p|q`, of which the first is for the low halves."""
    comparison, flush = instruction.modifiers[0], "ftz" in instruction.modifiers
    kind, count = instruction.kind.removesuffix("x2"), 2 if is_pair(instruction.kind) else 1
    lefts, rights = (split(source, count) for source in blocks.sources(instruction))
    for predicate, left, right in zip(instruction.operands[0], lefts, rights, strict=True):
        blocks.set(predicate, _holds(comparison, floats.decode(left, kind, flush), floats.decode(right, kind, flush)))
