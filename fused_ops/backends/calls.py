"""What a backend is given to run."""

import dataclasses
import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fused_ops.backends.config import Config
from fused_ops.checks import dtype_name

Pointers = Sequence[torch.Tensor | None]
Argument = int | float | str | torch.dtype | None


class JitFunction(NamedTuple):
    """A kernel is named and not imported, since importing it needs Triton."""

    module: str
    name: str

    def load(self) -> Any:
        return getattr(importlib.import_module(self.module), self.name)


def for_triton(arguments: Mapping[str, Argument]) -> dict[str, Any]:
    """Returns the constants with Triton's dtypes in place of torch's, and Python's scalars in place of numpy's."""
    import triton.language as tl

    def converted(value: Argument | np.generic) -> Any:
        if isinstance(value, torch.dtype):
            return getattr(tl, dtype_name(value))
        return value.item() if isinstance(value, np.generic) else value

    return {name: converted(value) for name, value in arguments.items()}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class KernelCall:
    """Holds all of a call but the pointers, which are the function's first parameters."""

    function: JitFunction
    arguments: Mapping[str, Argument]
    config: Config
    compiler_options: Mapping[str, int]
    grid: tuple[int]
    device: torch.device
    elements: int  # that it works on

    @functools.cached_property
    def kernel(self) -> Any:
        return self.function.load()

    @functools.cached_property
    def triton_arguments(self) -> dict[str, Any]:
        return for_triton(self.arguments)

    def launch_through_triton(self, pointers: Pointers, **options: int) -> None:
        """Launches on the current device, and on that device's current stream."""
        self.kernel[self.grid](*pointers, **self.triton_arguments, **self.compiler_options, **options)
