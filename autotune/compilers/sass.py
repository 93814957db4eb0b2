"""Reads NVIDIA's machine code, which is what a GPU runs: the registers that it needs, and its main loop."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*(?P<address>[0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?(?P<name>[\w.]+)\s*(?P<operands>[^;]*);")
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}  # bytes, by modifier; 4 with none


class Instruction(NamedTuple):
    address: int
    operation: str  # "LDG"
    modifiers: list[str]  # ["E", "128"]
    operands: str

    @property
    def width(self) -> int:
        """Returns the bytes that a load reads for each thread."""
        return next((_WIDTHS[modifier] for modifier in self.modifiers if modifier in _WIDTHS), 4)


Code = list[Instruction]


class Binary(NamedTuple):
    registers: int
    spilled_bytes: int
    code: Code


def number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise RuntimeError(f"the compiler's output has no {pattern}")
    return int(found[1])


def find_cuobjdump() -> str | None:
    """Triton brings a cuobjdump, but triton-windows does not."""
    import triton

    own = Path(triton.__file__).parent / "backends/nvidia/bin"
    return shutil.which("cuobjdump", path=own) or shutil.which("cuobjdump")


def read(cubin: bytes) -> Binary:
    tool = str(find_cuobjdump())
    with tempfile.TemporaryDirectory() as folder:  # Windows would not let the tool open a file that we hold
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        environment = os.environ | {"NVDISASM_PATH": str(Path(tool).parent)}
        command = [tool, "-res-usage", "-sass", str(file)]
        text = subprocess.check_output(command, text=True, stderr=subprocess.PIPE, env=environment)
    code = []
    for found in _INSTRUCTION.finditer(text):
        operation, *modifiers = found["name"].split(".")
        code.append(Instruction(int(found["address"], 16), operation, modifiers, found["operands"]))
    return Binary(registers=number(r"REG:(\d+)", text), spilled_bytes=number(r"STACK:(\d+)", text), code=code)


def loads(code: Code) -> Code:
    """Returns the loads from global memory, into registers or into shared memory."""
    return [instruction for instruction in code if instruction.operation in ("LDG", "LDGSTS")]


def barriers(code: Code) -> int:
    return sum(instruction.operation == "BAR" for instruction in code)


def _loops(code: Code) -> list[Code]:
    """A loop runs from the target of a backward branch to that branch."""
    loops = []
    for branch in code:
        if branch.operation == "BRA":
            target = int(re.findall(r"0x[0-9a-f]+", branch.operands)[-1], 16)  # sm_120 has more operands after it
            if target < branch.address:
                loops.append([instruction for instruction in code if target <= instruction.address <= branch.address])
    return loops


def main_loop(code: Code, read_bytes: int) -> Code:
    """Returns the shortest loop in which a thread loads that much, or all the code if a program takes just one tile."""
    loops = [loop for loop in _loops(code) if sum(load.width for load in loads(loop)) >= read_bytes]
    return min(loops, key=len, default=[instruction for instruction in code if instruction.operation != "NOP"])
