"""The kernels compiled to vector code for this machine's CPU, and run on torch's threads.

A kernel passes through `trace`, `parse`, `plan`, `emit` and `binaries`. `compiled` puts those steps together.
"""

import functools
import math
import os
from typing import TYPE_CHECKING, Any

import torch

from fused_ops.backends.base import Backend, Pointers, triton_obstacle
from fused_ops.backends.cpu import huge_pages
from fused_ops.backends.cpu.launcher import Launcher, find_launcher
from fused_ops.backends.cpu.toolchain import INSTALL_HELP, CompilerError, Options, instruction_set, processor_name
from fused_ops.backends.targets import Target
from fused_ops.runtime import tiling
from fused_ops.runtime.tiling import FAMILIES, Config, Problem, clamp, cover, power_of_two_above

if TYPE_CHECKING:
    from fused_ops.backends.cpu.compiled import CompiledKernel
    from fused_ops.runtime.launch import Launch

_ELEMENTS_WORTH_A_THREAD = 2**15
_WIDE = 2048  # columns, above which a few float32 values for each overflow L1
_FITS_IN_CACHE = 2**23  # elements


def working_launcher() -> Launcher:
    found = find_launcher()
    if isinstance(found, CompilerError):
        raise found
    return found


@functools.lru_cache(maxsize=1024)
def _compiled(launcher: Launcher, plan: "Launch", pointer_dtypes: tuple[torch.dtype | None, ...]) -> "CompiledKernel":
    from fused_ops.backends.cpu.compiled import CompiledKernel

    kernel, arguments = plan._bound
    return CompiledKernel(launcher, kernel, pointer_dtypes, arguments, Options(**plan._options))


class Cpu(Backend):
    """No config depends on the number of threads, and so no result does."""

    name = "cpu"
    device_type = "cpu"
    own_parameters = frozenset({"prefetch"})
    list_paths = 1

    def obstacle(self) -> str | None:
        if obstacle := triton_obstacle(compiles=True):
            return obstacle
        found = find_launcher()
        return f"there is no usable C compiler: {found}. {INSTALL_HELP}" if isinstance(found, CompilerError) else None

    def compiler(self) -> str:
        toolchain = working_launcher().toolchain
        return f"{toolchain.version}, for {toolchain.instruction_set}"

    def describe(self, device: torch.device) -> Target:
        return Target(self.name, f"{processor_name()} {instruction_set()}", instruction_set(), os.cpu_count() or 1)

    def run(self, plan: "Launch", pointers: Pointers) -> None:
        dtypes = tuple([None if pointer is None else pointer.dtype for pointer in pointers])
        kernel = _compiled(working_launcher(), plan, dtypes)
        kernel.run(pointers, plan.grid[0], plan._problem.elements // _ELEMENTS_WORTH_A_THREAD)

    def prepare_output(self, tensor: torch.Tensor) -> None:
        huge_pages.advise(tensor)

    def row_config(self, problem: Problem, target: Target) -> dict[str, int]:
        batch, seq, width = problem.shape
        is_norm = FAMILIES[problem.kernel] == "norm"
        is_backward = problem.kernel.endswith("backward")
        if problem.transposed:
            block_h, block_rows = 64, 128
        elif is_norm:
            block_h, block_rows = min(cover(width), 2**16), 1
        elif is_backward and width > _WIDE and problem.elements <= _FITS_IN_CACHE:
            block_h, block_rows = 512, 1  # so the sums stay in L1. From memory, whole rows stream better
        else:
            block_h, block_rows = clamp(power_of_two_above(width), 32, 2**13), 1
        return {
            "block_h": block_h,
            "block_rows": block_rows,
            # About as many rows in a program as there are programs: few partial sums, and work for many threads.
            "rows_per_program": clamp(math.isqrt(batch * seq), 32, 2**12),
            # A norm's forward is limited by its arithmetic, which holding saves.
            "hold_modulation": block_h <= _WIDE or (is_norm and not is_backward),
        }

    def sums_config(self, problem: Problem, target: Target) -> dict[str, int]:
        return {"block_rows": 1, "block_h": 512}

    def list_config(self, problem: Problem, target: Target) -> dict[str, int]:
        # One pass over long runs of memory, which the hardware's own prefetching follows.
        return {"block": 4096, "blocks_per_program": 16, "prefetch": False}

    def fixed_config(self, problem: Problem, target: Target) -> dict[str, int]:
        return {"block": 512, "blocks_per_program": 64}

    def shared_config(self, target: Target) -> dict[str, int]:
        return {"programs_per_core": 0, "prefetch": True}

    def compiler_options(self, problem: Problem, config: Config, target: Target) -> dict[str, Any]:
        return Options(contract=tiling.may_contract(problem), prefetch=bool(config["prefetch"]))._asdict()


CPU = Cpu()
