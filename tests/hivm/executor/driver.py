"""A stand-in for Triton-Ascend's driver. The rest of its launch path, cache included, is the real one."""

import contextlib
import functools
import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from emulation.errors import Fault, Unsupported
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers.ascend import stopping_at_hivm
from fused_ops_autotune.compilers.mlir import memref_type, parse_kernel
from triton.backends.compiler import GPUTarget

import hivm.executor.rules  # noqa: F401
from hivm.executor.core import Core, Counts
from hivm.executor.memory import GlobalMemory, Memref

_RUNTIME_ARGUMENTS = [0, None, None]  # a control address, a lock and a workspace, which vector kernels do not use
IS_3_2 = not hasattr(triton, "knobs")
# Under each of these, the real launcher changes the grid.
_GRID_TRANSFORMS = ("program_grid_transforms", "row_coalescing_applied")
_parse_once = functools.lru_cache(maxsize=64)(parse_kernel)


class Executed(NamedTuple):
    name: str  # of the jit function
    binary: str  # Triton's hash of it
    hivm: str
    counts: Counts


def _argument(value, kind):
    if isinstance(value, torch.Tensor):
        return Memref("gm", memref_type(kind).element, value.data_ptr(), 0, (value.numel(),), (1,))
    return np.float32(value) if kind == "f32" else value


class Launcher:
    """It is called as Triton-Ascend's NPULauncher is, and leaves out the same arguments."""

    def __init__(self, source, metadata):
        if transforms := [name for name in _GRID_TRANSFORMS if getattr(metadata, name, None)]:
            raise Unsupported(f"a launch with {transforms[0]}")
        keys = source.signature if IS_3_2 else [(place,) for place in range(len(source.signature))]
        self._is_passed = [key not in source.constants for key in keys]
        self._metadata = metadata

    def __call__(self, x, y, z, stream, text, packed_metadata, hook_argument, enter_hook, exit_hook, *arguments):
        driver = triton.runtime.driver.active
        passed = [value for value, is_passed in zip(arguments, self._is_passed, strict=True) if is_passed]
        # Triton-Ascend 3.6 compiles in a loop over the grid, and starts no more programs than the chip has cores.
        most_programs = chip(driver.arch).cores if getattr(self._metadata, "auto_blockify_enabled", False) else math.inf
        counts = driver.execute(text, (x, y, z), passed, most_programs)
        driver.launches.append(Executed(self._metadata.kernel_name, self._metadata.hash, text, counts))


class Driver:
    launcher_cls = Launcher

    def __init__(self, arch, cores):
        self.arch, self.cores = arch, cores
        self.launches = []
        self.utils = self

    def get_current_device(self):
        return "executor", self.arch  # Triton keeps a cache for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("npu", self.arch, 0)

    def get_device_properties(self, device):
        return {"max_shared_mem": 1, "num_vectorcore": self.cores}

    def load_binary(self, name, binary, shared_bytes, device, mix_mode=None):
        module, function, registers, spills, most_threads = name, binary.decode(), 0, 0, 1024
        loaded = module, function, registers, spills
        return loaded if IS_3_2 else (*loaded, most_threads)

    def execute(self, text, grid, passed, most_programs=math.inf):
        """The programs run one after another. `passed` has each argument that is not compiled in."""
        body, values = _parse_once(text).regions[0], [*_RUNTIME_ARGUMENTS, *passed, *grid]
        if len(values) != len(body.arguments):
            raise Fault(f"the launcher passes {len(values)} arguments, and the kernel takes {len(body.arguments)}")
        arguments = list(map(_argument, values, body.argument_types))
        memory, counts = GlobalMemory([value for value in passed if isinstance(value, torch.Tensor)]), Counts()
        with np.errstate(all="ignore"):
            for program in range(min(math.prod(grid), most_programs)):
                core = Core(program, memory, counts)
                core.run(body, arguments)
                core.pipes.finish()
        return counts


def driven_by(driver):
    """Returns a context in which this is Triton's active driver. Triton 3.6's property would look for a real one."""
    return mock.patch.object(triton.runtime.driver, "active" if IS_3_2 else "_active", driver)


@contextlib.contextmanager
def emulating(driver):
    """Every Triton launch inside the block goes to this driver."""
    with stopping_at_hivm(chip(driver.arch)), driven_by(driver):
        yield driver
