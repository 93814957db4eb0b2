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

_STRUCT_CODES = {"i32": "i", "i64": "q", "fp32": "f"}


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
        # Native alignment, so the two together have the layout of the C struct, in which the pointers come first.
        numbers = {name: _STRUCT_CODES[kind] for name, kind in parameters if name in arguments}
        self._pack_addresses = struct.Struct(f"{len(parameters) - len(numbers)}N").pack
        self._numbers = struct.pack("".join(numbers.values()), *[arguments[name] for name in numbers])

    def run(self, pointers: Sequence[Tensor | None], programs: int, most_threads: int) -> None:
        addresses = self._pack_addresses(*[pointer.data_ptr() for pointer in pointers if pointer is not None])
        threads = max(1, min(most_threads, programs, self._launcher.threads())) if most_threads > 1 else 1
        self._launcher.launch(self._binary, addresses + self._numbers, programs, threads)
