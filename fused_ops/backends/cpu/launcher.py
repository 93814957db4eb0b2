"""Runs compiled programs on torch's threads, through `launcher.c`. ctypes releases the GIL meanwhile."""

import ctypes
import functools
import os
import struct
from typing import NamedTuple

import torch

from fused_ops import torch_internals
from fused_ops.backends.cpu import binaries
from fused_ops.backends.cpu.toolchain import (
    FOLDER,
    CompilerError,
    Options,
    Toolchain,
    compiler_commands,
    instruction_set,
)

_pack_request = struct.Struct("PPqii").pack  # the fields of a `Request` before its arguments
_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class Binary(NamedTuple):
    run_program: int  # the function's address
    scratch_bytes: int

    @classmethod
    def of(cls, library: ctypes.CDLL) -> "Binary":
        address = ctypes.cast(library.run_program, ctypes.c_void_p).value
        return cls(address or 0, ctypes.c_int64.in_dll(library, "scratch_bytes").value)


class Launcher:
    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain = toolchain
        library = binaries.load(toolchain, "launcher", "", (FOLDER / "launcher.c").read_text, Options())
        self._launch = library.launch_programs
        # GNU's, LLVM's and Intel's runtimes all have this entry point. The look-up goes through torch's dependencies.
        in_parallel = getattr(ctypes.CDLL(torch_internals.library_path()), "GOMP_parallel", None)
        self._in_parallel = ctypes.cast(in_parallel, ctypes.c_void_p).value if in_parallel else 0

    def threads(self) -> int:
        # OpenMP's threads do not survive a fork, and GNU's runtime would wait for them for ever.
        return 1 if _is_forked or not self._in_parallel else torch.get_num_threads()

    def launch(self, binary: Binary, arguments: bytes, programs: int, threads: int) -> None:
        request = _pack_request(binary.run_program, self._in_parallel, binary.scratch_bytes, programs, threads)
        if not self._launch(request + arguments):
            raise MemoryError(f"fused_ops: no memory for {threads} threads' tiles of {binary.scratch_bytes} bytes")


@functools.cache
def find_launcher() -> Launcher | CompilerError:
    """Builds the launcher with the first compiler that can, or else returns what was wrong with the first that was
    tried.
    """
    errors = []
    try:
        commands = compiler_commands()
    except CompilerError as error:
        return error
    for command in commands:
        try:
            return Launcher(Toolchain.of(command, instruction_set()))
        except CompilerError as error:
            errors.append(error)
    return errors[0]
