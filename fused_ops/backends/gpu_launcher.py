"""Launches a GPU kernel's cached binary directly. Importing this needs Triton.

`kernel[grid](...)` binds and specialises every argument on every launch, which takes longer than a small kernel runs.
A call's arguments are fixed but for its pointers, so only those are looked at here.

This relies on Triton's internals, so only the releases in `DIRECT_RELEASES` get it. Others, and Ascend, get the
ordinary call. So does every launch while Triton has a launch hook (as under a profiler), debugging or instrumentation
on. To add a release, name it there, and make CI run tests/ptx/test_launch.py on it.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import driver

from fused_ops.backends.calls import KernelCall, Pointers

# This relies on Triton's internals, so add a release only once CI runs tests/ptx/test_launch.py on it.
DIRECT_RELEASES = ("3.6", "3.7", "3.8", "3.9")
MAX_BINARIES = 16  # for one call


class _Binary(NamedTuple):
    compiled: Any  # Triton's CompiledKernel
    arguments: tuple[Any, ...]  # for every parameter after the pointers, in order, constexprs included


def _nvidia_key(pointers: Pointers) -> Hashable:
    """Returns all that Triton specialises a binary for."""
    return tuple([None if tensor is None else (tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in pointers])


def _amd_key(pointers: Pointers) -> Hashable:
    """On AMD, a storage of less than 2 GB is also addressed with 32-bit offsets."""
    small = tuple([tensor is None or tensor.untyped_storage().nbytes() < 2**31 for tensor in pointers])
    return _nvidia_key(pointers), small


def _is_watched() -> bool:
    """Returns whether a profiler or debugger has asked Triton for something that only its own launch does."""
    runtime = triton.knobs.runtime
    # A hook is a chain of calls, unless someone has assigned a function or None in its place.
    return bool(
        getattr(runtime.launch_enter_hook, "calls", runtime.launch_enter_hook)
        or getattr(runtime.launch_exit_hook, "calls", runtime.launch_exit_hook)
        or runtime.debug
        or triton.knobs.compilation.instrumentation_mode
    )


class GpuLauncher:
    """Serves one call, and so one device. It holds no tensor."""

    def __init__(self, call: KernelCall) -> None:
        self._call = call
        self._device_index = call.device.index
        self._is_direct = ".".join(triton.__version__.split(".")[:2]) in DIRECT_RELEASES
        self._key_of = _amd_key if driver.active.get_current_target().backend == "hip" else _nvidia_key
        self._binaries: dict[Hashable, _Binary] = {}

    def run(self, pointers: Pointers) -> None:
        # Triton loads and launches on the current device. Asking which that is costs less than setting it.
        if driver.active.get_current_device() == self._device_index:
            self._run_on_current_device(pointers)
        else:
            with torch.cuda.device(self._device_index):
                self._run_on_current_device(pointers)

    def _run_on_current_device(self, pointers: Pointers) -> None:
        if not self._is_direct or _is_watched():
            self._call.launch_through_triton(pointers)
            return
        key = self._key_of(pointers)
        compiled, arguments = self._binaries.get(key) or self._compile(key, pointers)
        # Reading `run` loads the binary, so it comes before `function`. The Nones are the hooks and their argument.
        compiled.run(
            self._call.grid[0], 1, 1,
            driver.active.get_current_stream(self._device_index),
            compiled.function, compiled.packed_metadata,
            None, None, None,
            *pointers, *arguments,
        )  # fmt: skip

    def _compile(self, key: Hashable, pointers: Pointers) -> _Binary:
        """Compiles the binary for these pointers, or finds it in Triton's own caches."""
        call = self._call
        # Not `kernel.warmup`, which would treat every pointer as aligned.
        compiled = call.kernel.run(
            *pointers, **call.triton_arguments, **call.compiler_options, grid=call.grid, warmup=True
        )
        bound = call.kernel.signature.bind(*pointers, **call.triton_arguments)
        bound.apply_defaults()
        binary = _Binary(compiled, bound.args[len(pointers) :])
        if len(self._binaries) >= MAX_BINARIES:
            self._binaries.clear()
        self._binaries[key] = binary
        return binary
