"""The kernels compiled to vector code for this machine's CPU, and run on torch's threads.

No operator is written in C. `compiled` takes a Triton kernel through these modules:

1. `trace` runs Triton's front end, which gives TTIR, its hardware-independent form. `rounding` and `math` replace the
   kernels' helpers of those names with cheaper ones.
2. `parse` reads that text into a graph of operations.
3. `narrow_tiles` transposes tall tiles whose rows are too short to fill vectors.
4. `plan` groups the operations into loops over lanes. `addresses` turns addresses into strides, and masks into counts.
5. `emit` writes C, the same for every instruction set. `formulas` has each operation, and vectors.h the vector types.
6. `binaries` builds the C, and keeps it on disk.

A loop takes 32 lanes at a time, and prefetches the next tile. A tile whose lanes are strided in memory is first copied
into rows. An operation that the translator does not know is an error that names it. To add one, give it a line in
`formulas`, and a kernel in tests/cpu/little_kernels.py, which is then compared with the interpreter.
"""

import functools
import os
import sys
from typing import TYPE_CHECKING

import torch

from fused_ops.backends.base import Backend, Target, triton_obstacle
from fused_ops.backends.calls import KernelCall, Pointers
from fused_ops.backends.config import Config
from fused_ops.backends.cpu import huge_pages
from fused_ops.backends.cpu.launcher import Launcher, find_launcher
from fused_ops.backends.cpu.toolchain import INSTALL_HELP, CompilerError, Options, instruction_set, processor_name

if TYPE_CHECKING:
    from fused_ops.backends.cpu.compiled import CompiledKernel

_ELEMENTS_WORTH_A_THREAD = 2**15


def working_launcher() -> Launcher:
    found = find_launcher()
    if isinstance(found, CompilerError):
        raise found
    return found


@functools.lru_cache(maxsize=1024)
def _compiled(launcher: Launcher, call: KernelCall, pointer_dtypes: tuple[torch.dtype | None, ...]) -> "CompiledKernel":
    from fused_ops.backends.cpu.compiled import CompiledKernel

    options = Options(**{name: bool(value) for name, value in call.compiler_options.items()})
    return CompiledKernel(launcher, call.kernel, pointer_dtypes, call.triton_arguments, options)


class Cpu(Backend):
    """No config depends on the number of threads, and so no result does."""

    name = "cpu"
    device_type = "cpu"
    list_paths = 1
    has_streaming_stores = True
    prepare_output = staticmethod(huge_pages.advise)

    def obstacle(self) -> str | None:
        if sys.platform == "win32":
            return "the kernels cannot be compiled for a CPU on Windows"
        if obstacle := triton_obstacle(compiles=True):
            return obstacle
        found = find_launcher()
        return f"there is no usable C compiler: {found}. {INSTALL_HELP}" if isinstance(found, CompilerError) else None

    def compiler(self) -> str:
        toolchain = working_launcher().toolchain
        return f"{toolchain.version}, for {toolchain.instruction_set}"

    def describe(self, device: torch.device) -> Target:
        return Target(self.name, f"{processor_name()} {instruction_set()}", instruction_set(), os.cpu_count() or 1)

    def run(self, call: KernelCall, pointers: Pointers) -> None:
        dtypes = tuple([None if pointer is None else pointer.dtype for pointer in pointers])
        kernel = _compiled(working_launcher(), call, dtypes)
        kernel.run(pointers, call.grid[0], call.elements // _ELEMENTS_WORTH_A_THREAD)

    def compiler_options(self, config: Config, may_contract: bool, target: Target) -> dict[str, int]:
        options = Options(contract=may_contract, prefetch=config.prefetch, stream_stores=config.stream_stores)
        return options._asdict()


CPU = Cpu()
