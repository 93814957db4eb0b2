"""The C compiler, and the instruction set that it compiles for."""

import contextlib
import dataclasses
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fused_ops import torch_internals

FOLDER = Path(__file__).parent
INSTALL_HELP = "Install gcc or clang, version 10 or later (on Debian: `apt install gcc`), or name one in CC"

_X86 = ("-march=x86-64", "-mfpmath=sse")
_AVX2 = (*_X86, "-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512")
# The flags name every feature that a binary may use, so one that is cached by its flags is safe on any such machine.
_FLAGS_BY_INSTRUCTION_SET = {
    "avx512-bf16": (*_AVX512, "-mavx512bf16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "x86_64": _X86,
}
# Ours come after any that CC brings, and so they win. These restate the defaults that the code relies on. `vectors.h`
# refuses to compile if something has changed them all the same.
_DEFAULTS = (
    *("-std=gnu11", "-fvisibility=default", "-fno-short-enums", "-fno-pack-struct"),
    *("-fno-fast-math", "-fno-unsafe-math-optimizations", "-fno-finite-math-only"),
    *("-fno-associative-math", "-fno-reciprocal-math", "-fsigned-zeros"),
    "-fno-trapping-math",  # or clang takes the flags above to mean that it may not fold or move any float operation
)
_FLAGS = (
    *_DEFAULTS,
    *("-O2", "-fPIC", "-fwrapv", "-fno-math-errno", "-fno-strict-aliasing", "-fno-tree-vectorize", "-w"),
    "-fno-builtin-memcpy",  # or clang makes a library call of a loop that only copies a few vectors
)


class CompilerError(RuntimeError):
    pass


class Options(NamedTuple):
    contract: bool = False  # a * b + c into one instruction
    prefetch: bool = True
    stream_stores: bool = False  # past the caches


def instruction_set() -> str:
    """Returns the set that torch uses here, so ATEN_CPU_CAPABILITY lowers ours too."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return "avx512-bf16" if torch_internals.has_avx512_bf16() else "avx512"
    return "avx2" if capability == "AVX2" else platform.machine().lower()


def processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace")):
            return found[1].strip()
    return f"{platform.machine()} CPU"


def _run(command: Sequence[str], source: str = "") -> str:
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompilerError(f"{command[0]} cannot be run ({error.strerror})") from None
    if done.returncode != 0:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise CompilerError(f"{command[0]} failed ({next((line for line in lines if 'error' in line), lines[-1])})")
    return done.stdout


@dataclasses.dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    version: str
    instruction_set: str

    @classmethod
    def of(cls, command: Sequence[str], instruction_set: str) -> "Toolchain":
        return cls(tuple(command), _run([*command, "--version"]).partition("\n")[0], instruction_set)

    def flags(self, options: Options) -> list[str]:
        flags = [*_FLAGS, *_FLAGS_BY_INSTRUCTION_SET.get(self.instruction_set, ())]
        flags.append("-ffp-contract=fast" if options.contract else "-ffp-contract=off")
        if not options.prefetch:
            flags.append("-DNO_PREFETCH")
        if options.stream_stores:
            flags.append("-DSTREAM_STORES")
        return flags

    def _compile(self, source: str, options: Options, *arguments: str) -> str:
        return _run([*self.command, *self.flags(options), f"-I{FOLDER}", "-pipe", "-xc", "-", *arguments], source)

    def build_library(self, source: str, options: Options, path: Path) -> None:
        self._compile(source, options, "-shared", "-lm", "-o", str(path))

    def assembly(self, source: str, options: Options) -> str:
        """Returns the assembly, and assembles it too, since the compiler does not check the assembly in `vectors.h`."""
        assembly = self._compile(source, options, "-S", "-o", "-")
        with tempfile.TemporaryDirectory() as folder:
            _run([*self.command, "-c", "-xassembler", "-", "-o", f"{folder}/kernel.o"], assembly)
        return assembly


def compiler_commands() -> list[list[str]]:
    """Returns the compilers to try, in order."""
    if named := os.environ.get("CC", "").strip():
        try:
            return [[named] if shutil.which(named) else shlex.split(named)]
        except ValueError as error:
            raise CompilerError(f"CC is {named!r} ({error})") from None
    found = [[name] for name in ("cc", "gcc", "clang") if shutil.which(name)]
    if not found:
        raise CompilerError("none of cc, gcc and clang is on the PATH")
    return found
