"""Runs kernels as a given compiler builds them, for a given instruction set."""

import platform
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from fused_ops.backends.cpu import working_launcher
from fused_ops.backends.cpu.compiled import CompiledKernel, translate
from fused_ops.backends.cpu.launcher import Launcher
from fused_ops.backends.cpu.toolchain import FOLDER, Options, Toolchain
from fused_ops.backends.cpu.trace import variant_of

X86_SETS = {
    "x86_64": lambda: True,
    "avx2": torch.cpu._is_avx2_supported,
    "avx512": torch.cpu._is_avx512_supported,
    "avx512-bf16": torch.cpu._is_avx512_bf16_supported,
}


def launcher_for(instruction_set, compiler=None):
    if platform.machine() != "x86_64" or not X86_SETS[instruction_set]():
        pytest.skip(f"needs a CPU with {instruction_set}")
    return Launcher(Toolchain.of([compiler] if compiler else working_launcher().toolchain.command, instruction_set))


def runner(launcher):
    def run(kernel, grid, tensors, arguments):
        compiled = CompiledKernel(launcher, kernel, [tensor.dtype for tensor in tensors], arguments, Options())
        compiled.run(tensors, grid[0], most_threads=2)

    return run


_MAIN = """
#include <stdio.h>
static char memory[{size}] __attribute__((aligned(64)));
static Scratch scratch;
int main(void) {{
  Arguments arguments = {{{arguments}}};
  fread(memory, 1, sizeof memory, stdin);
  for (int program = 0; program < {programs}; program++) run_program(&arguments, &scratch, program, {programs});
  fwrite(memory, 1, sizeof memory, stdout);
}}
"""


def aarch64_runner(command):
    """Runs a kernel on copies of its contiguous tensors, as a program of its own under qemu."""
    toolchain = Toolchain.of(command, "aarch64")

    def run(kernel, grid, tensors, arguments):
        variant = variant_of(kernel, [None if tensor is None else tensor.dtype for tensor in tensors], arguments)
        memories = [tensor.detach().view(-1).view(torch.uint8) for tensor in tensors if tensor is not None]
        sizes = [len(memory) for memory in memories]
        values = [f"(void *)(memory + {sum(sizes[:index])})" for index in range(len(sizes))]
        values += [repr(arguments[name]) for name, _ in variant.run_time_parameters if name in arguments]
        source = translate(variant) + _MAIN.format(size=sum(sizes), arguments=", ".join(values), programs=grid[0])
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "kernel")
            build = [
                *command,
                *toolchain.flags(Options()),
                f"-I{FOLDER}",
                "-static",
                "-xc",
                "-",
                "-lm",
                "-o",
                program,
            ]
            subprocess.run(build, input=source, text=True, check=True)
            after = subprocess.check_output(["qemu-aarch64", program], input=torch.cat(memories).numpy().tobytes())
        for memory, content in zip(
            memories, torch.frombuffer(bytearray(after), dtype=torch.uint8).split(sizes), strict=True
        ):
            memory.data.copy_(content)

    return run
