"""A Triton kernel as a callable CPU binary: the translator's steps, put together."""

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.backends.cpu import binaries
from fused_ops.backends.cpu.emit import emit
from fused_ops.backends.cpu.formulas import check_known
from fused_ops.backends.cpu.launcher import Binary, Launcher
from fused_ops.backends.cpu.narrow_tiles import transpose_narrow_tiles
from fused_ops.backends.cpu.parse import parse
from fused_ops.backends.cpu.plan import plan
from fused_ops.backends.cpu.toolchain import Options, Toolchain
from fused_ops.backends.cpu.trace import Variant, trace, variant_of

_STRUCT_CODES = {"i32": "i", "i64": "q", "fp32": "f"}  # all else is a pointer


def translate(variant: Variant) -> str:
    function = parse(trace(variant))
    check_known(function)
    transpose_narrow_tiles(function)
    return emit(function, plan(function))


@functools.lru_cache(maxsize=1024)
def build(variant: Variant, toolchain: Toolchain, options: Options) -> Binary:
    name = variant.kernel.fn.__name__
    return Binary.of(binaries.load(toolchain, name, variant.identity(), lambda: translate(variant), options))


class CompiledKernel:
    """A binary is bound to all its arguments but the pointers, of which it knows the dtypes."""

    def __init__(
        self,
        launcher: Launcher,
        kernel: Any,
        pointer_dtypes: Sequence[torch.dtype | None],
        arguments: Mapping[str, Any],
        options: Options,
    ) -> None:
        variant = variant_of(kernel, pointer_dtypes, arguments)
        parameters = variant.run_time_parameters
        self._launcher = launcher
        self._binary = build(variant, launcher.toolchain, options)
        # Native alignment, so this is the layout of the C struct.
        self._pack = struct.Struct("".join(_STRUCT_CODES.get(kind, "P") for _, kind in parameters)).pack
        self._numbers = [arguments[name] for name, _ in parameters if name in arguments]

    def run(self, pointers: Sequence[Tensor | None], programs: int, most_threads: int) -> None:
        addresses = [pointer.data_ptr() for pointer in pointers if pointer is not None]
        threads = max(1, min(most_threads, programs, self._launcher.threads()))
        self._launcher.launch(self._binary, self._pack(*addresses, *self._numbers), programs, threads)
