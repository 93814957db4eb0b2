"""The affine dialect, which computes indices."""

import ast
import functools
import operator
import re

from fused_ops_autotune.compilers.mlir import split

from hivm.executor.core import rule

# Python's operators of the same precedence stand in for the words.
_SPELLINGS = {"floordiv": "//", "ceildiv": "/", "mod": "%"}
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: lambda dividend, divisor: -(-dividend // divisor),
    ast.Mod: operator.mod,
}


@functools.cache
def _parsed(text):
    """Returns the names of a map's inputs, and an expression for each result."""
    dimensions, symbols, results = re.fullmatch(r"affine_map<\((.*?)\)(?:\[(.*?)\])? -> \((.*)\)>", text).groups("")
    for word, spelling in _SPELLINGS.items():
        results = results.replace(word, spelling)
    return split(dimensions) + split(symbols), [ast.parse(result, mode="eval").body for result in split(results)]


def _value(node, inputs):
    if isinstance(node, ast.Name):
        return inputs[node.id]
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left, inputs), _value(node.right, inputs))
    if isinstance(node, ast.UnaryOp):
        return -_value(node.operand, inputs)
    return node.value


@rule("affine.apply", "affine.min", "affine.max")
def affine(core, op, *operands):
    names, results = _parsed(op.attributes["map"])
    values = [_value(result, dict(zip(names, operands, strict=True))) for result in results]
    return max(values) if op.name == "affine.max" else min(values)
