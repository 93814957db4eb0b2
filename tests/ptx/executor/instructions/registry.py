"""Finds an instruction's handler. A name that no pattern matches whole, modifiers included, is refused."""

import functools
import re

from emulation.errors import Unsupported

INTEGER = r"\.[bsu](8|16|32|64)"
FLOAT = r"\.(f16|bf16|f32|f64)"
FLOAT_PAIR = r"\.(f16|bf16)x2"
ANY = r"\.[bsuf](8|16|32|64)"

_HANDLERS = {}  # by pattern


def one_of(names):
    return f"({'|'.join(names)})"


def handles(pattern):
    def register(handler):
        _HANDLERS[pattern] = handler
        return handler

    return register


@functools.cache
def handler_for(name):
    for pattern, handler in _HANDLERS.items():
        if re.fullmatch(pattern, name):
            return handler
    raise Unsupported(f"unknown instruction {name}")
