"""What every backend answers for: whether it is available, its limits and configs, and how a planned launch runs."""

import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fused_ops.backends.targets import Target
from fused_ops.runtime import tiling
from fused_ops.runtime.tiling import Config, Problem

if TYPE_CHECKING:
    from fused_ops.runtime.launch import Launch

Pointers = Sequence[Tensor | None]


def triton_obstacle(compiles: bool) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run `pip install triton`"
    if compiles and os.environ.get("TRITON_INTERPRET") == "1":
        return "TRITON_INTERPRET=1 is set, so Triton compiles nothing. Unset it"
    return None


class Backend:
    name: str
    device_type: str | None = None  # of the tensors that it can run; None for any
    has_kernels = True
    own_parameters: frozenset[str] = frozenset()  # of block configs, beside those that every backend has
    reads_any_rows = True  # a transposed x, and rows that overlap
    list_paths = 2  # see `kernels.walk.span`
    rereads_broadcast_rows = False  # in a forward whose tile has several rows
    tiles_suit_nearby_widths = True  # so a tuned entry may serve another H

    def obstacle(self) -> str | None:
        """Why it cannot run on this machine, and what to do about that."""
        return None

    def describe(self, device: torch.device) -> Target:
        return Target(self.name, self.name)

    def run(self, plan: "Launch", pointers: Pointers) -> None:
        raise NotImplementedError

    def is_compile_error(self, error: Exception) -> bool:
        """Whether `run` raised this before the kernel started, for a cause that another config may not have."""
        return False

    # Memory

    def prepare_output(self, tensor: Tensor) -> None:
        """Called on a newly allocated tensor that a kernel is about to fill."""

    def in_private_formats(self, tensors: Sequence[Tensor]) -> list[int]:
        """The indices of the tensors whose memory is in another order than their strides say."""
        return []

    # The heuristic: a config for each family of kernels, for when no table has one

    def row_config(self, problem: Problem, target: Target) -> dict[str, int]:
        raise NotImplementedError

    def sums_config(self, problem: Problem, target: Target) -> dict[str, int]:
        raise NotImplementedError

    def list_config(self, problem: Problem, target: Target) -> dict[str, int]:
        raise NotImplementedError

    def fixed_config(self, problem: Problem, target: Target) -> dict[str, int]:
        """This sets the order in which the gradient norm is summed, so it must not depend on the sizes."""
        return {"block": 4096, "blocks_per_program": 8}

    def shared_config(self, target: Target) -> dict[str, int]:
        return {"programs_per_core": 0}

    def heuristic(self, problem: Problem, target: Target) -> dict[str, int]:
        by_family = {
            "norm": self.row_config,
            "pointwise": self.row_config,
            "sums": self.sums_config,
            "list": self.list_config,
            "fixed": self.fixed_config,
        }
        return self.shared_config(target) | by_family[tiling.FAMILIES[problem.kernel]](problem, target)

    # Limits, and the compiler

    def max_grid(self, target: Target) -> int:
        return 2**31 - 1

    def max_tile(self, config: Config, target: Target) -> int:
        return tiling.MAX_TILE

    def config_fault(self, kernel: str, config: Config, target: Target) -> str | None:
        """Why this complete config cannot run on the target, if it cannot."""
        if fault := tiling.parameter_fault(kernel, config, self.own_parameters):
            return fault
        elements, limit = tiling.tile_elements(config), self.max_tile(config, target)
        if elements > limit:
            return f"a tile of {elements} elements is more than the {limit} that can fit"
        return None

    def buffer_fault(self, problem: Problem, config: Config, target: Target) -> str | None:
        """Why the problem's tiles cannot be buffered under this config, if they cannot."""
        return None

    def needs_run_time_origin(self, target: Target) -> bool:
        """See `kernels.tiles.first_column`."""
        return False

    def compiler_options(self, problem: Problem, config: Config, target: Target) -> dict[str, Any]:
        return {}


class Accelerator(Backend):
    """A device with streams, on which Triton launches kernels itself."""

    def obstacle(self) -> str | None:
        return triton_obstacle(compiles=True)

    def run(self, plan: "Launch", pointers: Pointers) -> None:
        kernel, arguments = plan._bound
        device = plan._site.device
        # Triton launches on the current device, and on that device's current stream.
        with torch.get_device_module(device).device(device.index):
            kernel[plan.grid](*pointers, **arguments, **plan._options)

    def is_compile_error(self, error: Exception) -> bool:
        from triton.errors import TritonError

        return isinstance(error, TritonError)

    def buffer_bytes(self, target: Target) -> int:
        """The on-chip memory that a program can count on."""
        raise NotImplementedError

    def buffered_bytes(self, problem: Problem, config: Config) -> int:
        raise NotImplementedError

    def buffer_fault(self, problem: Problem, config: Config, target: Target) -> str | None:
        needed, available = self.buffered_bytes(problem, config), self.buffer_bytes(target)
        if needed > available:
            return f"its tiles need {needed} bytes on chip, and there are {available}"
        return None
