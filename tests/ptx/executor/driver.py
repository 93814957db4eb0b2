"""A stand-in for Triton's CUDA driver."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from ptx.executor.blocks import Counts, Launch
from ptx.executor.control import execute
from ptx.executor.global_memory import GlobalMemory
from ptx.executor.parse import parse
from ptx.executor.shared_memory import WARP

_SCRATCH_POINTERS = [0, 0]  # Triton adds two parameters to every kernel
_FLOAT_DTYPES = {"fp32": np.float32, "fp64": np.float64}
_parse_once = functools.lru_cache(maxsize=64)(parse)


class Executed(NamedTuple):
    name: str  # of the jit function
    binary: str  # Triton's hash of it
    grid: tuple[int, int, int]
    device: int | None  # the one that was current
    stream: int
    counts: Counts


class Loaded(NamedTuple):
    """Triton takes this for a function's handle."""

    device: int | None


def _bits_of(kind, value):
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if kind in _FLOAT_DTYPES:
        return int.from_bytes(_FLOAT_DTYPES[kind](value).tobytes(), "little")
    return value % 2**64


class Launcher:
    """It is called as Triton's CudaLauncher is. Triton keeps it, so it serves whichever `Driver` is active."""

    def __init__(self, source, metadata):
        self._kinds, self._metadata = list(source.signature.values()), metadata

    def __call__(self, x, y, z, stream, function, packed_metadata, hook_argument, enter_hook, exit_hook, *arguments):
        driver, metadata = triton.runtime.driver.active, self._metadata
        assert function == Loaded(driver.device), "the binary was not loaded on the current device"
        passed = [(kind, value) for kind, value in zip(self._kinds, arguments, strict=True) if kind != "constexpr"]
        if enter_hook is not None:
            enter_hook(hook_argument)
        counts = driver.execute(metadata, (x, y, z), passed)
        driver.launches.append(Executed(metadata.name, metadata.hash, (x, y, z), driver.device, stream, counts))
        if exit_hook is not None:
            exit_hook(hook_argument)


class Driver:
    launcher_cls = Launcher

    def __init__(self, approx_ulps=0):
        """Approximate instructions are correctly rounded, and then moved `approx_ulps` away from zero."""
        self.approx_ulps = approx_ulps
        self.device = None  # the current one. None is the index of a CPU tensor's device
        self.streams = {}  # the current one of each device, if it is not 0
        self.launches = []
        self.utils = self

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.streams.get(device, 0)

    def get_current_target(self):
        return GPUTarget("cuda", 90, WARP)

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 * 1024}

    def load_binary(self, name, binary, shared_bytes, device):
        module, registers, spills, max_threads = None, 0, 0, 1024  # with no module, Triton has nothing to unload
        return module, Loaded(device), registers, spills, max_threads

    def ptx_of(self, metadata):
        return Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")).read_text()

    def execute(self, metadata, grid, passed):
        """`passed` has Triton's type and the value of each argument that is not compiled in."""
        kernel = _parse_once(self.ptx_of(metadata))
        values = [_bits_of(kind, value) for kind, value in passed] + _SCRATCH_POINTERS
        launch = Launch(
            kernel=kernel,
            grid=grid,
            threads=WARP * metadata.num_warps,
            shared_bytes=metadata.shared,
            parameters=dict(zip(kernel.parameters, values, strict=True)),
            memory=GlobalMemory([value for _, value in passed if isinstance(value, torch.Tensor)]),
            approx_ulps=self.approx_ulps,
            counts=Counts(),
        )
        execute(launch)
        return launch.counts


@contextlib.contextmanager
def emulating(driver=None):
    """Every Triton launch inside the block goes to this driver, or to a new one."""
    config = triton.runtime.driver
    previous = config._active  # `active` would look for a real driver
    config.set_active(driver or Driver())
    try:
        yield config.active
    finally:
        config.set_active(previous)
