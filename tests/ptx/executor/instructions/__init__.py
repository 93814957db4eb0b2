"""What each instruction does. A handler takes the `Blocks` and the `Instruction`."""

from ptx.executor.instructions import conversions, floating, integers, memory, moves, warps
from ptx.executor.instructions.registry import handler_for

__all__ = ["conversions", "floating", "handler_for", "integers", "memory", "moves", "warps"]
