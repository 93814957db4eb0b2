"""What every backend answers for: whether it is available, its limits and formats, and how a call runs."""

import dataclasses
import functools
import importlib.util
import os
import shutil
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.backends.calls import KernelCall, Pointers
from fused_ops.backends.config import MAX_TILE, Config

# Triton's interpreter patches `triton.language` while it runs. Hold this lock to interpret, or to trace a kernel.
LANGUAGE_LOCK = threading.RLock()

# A fork waits its turn, so that the child gets neither a held lock nor a patched Triton.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LANGUAGE_LOCK.acquire, after_in_parent=LANGUAGE_LOCK.release, after_in_child=LANGUAGE_LOCK.release
    )


@dataclasses.dataclass(frozen=True)
class Target:
    """Holds what planning needs to know about a chip, whether or not it is present."""

    backend: str
    name: str  # also names the chip's tuned table
    arch: str = ""  # the compiler's name for it
    cores: int = 1  # multiprocessors, vector cores or CPU cores


class Tile(NamedTuple):
    rows: int
    lanes: int


SMALLEST_TILE = Tile(rows=1, lanes=16)
OUTGROWS_CPU_CACHE = 2**25  # bytes of output. Less may still be cached for whatever reads it next


class Traffic(NamedTuple):
    """Counts bytes of device memory."""

    read: int
    written: int

    def times(self, count: int) -> "Traffic":
        return Traffic(self.read * count, self.written * count)


@functools.cache
def triton_import_fault() -> str | None:
    """Returns the error that importing Triton gives, as it does once triton is installed over triton-ascend."""
    try:
        from triton import jit  # noqa: F401  # a half-removed package still imports, but is empty
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def is_triton_broken() -> bool:
    return importlib.util.find_spec("triton") is not None and triton_import_fault() is not None


def triton_obstacle(compiles: bool) -> str | None:
    if importlib.util.find_spec("triton") is None:
        if sys.platform == "darwin":
            return "Triton has no build for macOS"
        return f"Triton is not installed. Run `pip install {'triton-windows' if sys.platform == 'win32' else 'triton'}`"
    if fault := triton_import_fault():
        return f"Triton cannot be imported ({fault}). Uninstall triton and any triton-ascend, and install one of them"
    if compiles and os.environ.get("TRITON_INTERPRET") == "1":
        return "TRITON_INTERPRET=1 is set, so Triton compiles nothing. Unset it"
    return None


class Backend:
    name: str
    device_type: str | None = None  # of the tensors that it can run; None for any
    has_kernels = True
    reads_any_rows = True  # a transposed x, and rows that overlap
    list_paths = 2  # see `kernels.walk.span`
    rereads_broadcast_rows = False  # in a forward whose tile has several rows
    tiles_suit_nearby_widths = True  # so a tuned entry may serve another H
    takes_any_tile_width = False  # and not only powers of two
    has_large_buffer = False  # so a norm can afford to hold its gate from row to row
    adds_rows_cheaply = False  # a sum over a tile's rows needs no threads to wait for each other
    rounds_by_casting = False  # see `kernels.rounding.as_stored`
    has_streaming_stores = False  # which suit only large outputs, so a tuned entry may not serve every size

    def obstacle(self) -> str | None:
        """Returns why it cannot run on this machine, and what to do about that."""
        return None

    def device_obstacle(self, device: torch.device) -> str | None:
        """Returns why the kernels are not for this chip. It is asked only if there is no other obstacle."""
        return None

    def describe(self, device: torch.device) -> Target:
        return Target(self.name, self.name)

    def shipped_as(self, target: Target) -> Target:
        """Returns the chip whose shipped table serves this one, if it has none of its own."""
        return target

    def run(self, call: KernelCall, pointers: Pointers) -> None:
        raise NotImplementedError

    def is_compile_error(self, error: Exception) -> bool:
        """Returns whether `run` raised this before the kernel started, for a cause that another config may not have."""
        return False

    # Memory

    def prepare_output(self, tensor: Tensor) -> None:
        """It is called on a newly allocated tensor that a kernel is about to fill."""

    def in_private_formats(self, tensors: Sequence[Tensor]) -> list[int]:
        """Returns the indices of the tensors whose memory is in another order than their strides say."""
        return []

    # Configs, limits, and the compiler

    def config_defaults(self, target: Target) -> dict[str, int]:
        """Returns the values that every config has on this target, unless its heuristic gives others."""
        return {}

    def max_grid(self, target: Target) -> int:
        return 2**31 - 1

    def max_tile(self, config: Config, target: Target) -> int:
        return MAX_TILE

    def config_fault(self, config: Config, target: Target) -> str | None:
        """Returns why this config cannot run on the target, if it cannot."""
        limit = self.max_tile(config, target)
        if config.tile_elements > limit:
            return f"a tile of {config.tile_elements} elements is more than the {limit} that can fit"
        return None

    def buffer_fault(self, config: Config, per_element: Traffic, target: Target) -> str | None:
        """Returns why tiles of such elements cannot be buffered under this config, if they cannot."""
        return None

    def threads(self, config: Config, target: Target) -> int:
        """Returns how many threads share a program's tile, and so must wait for each other to sum it, or 0 if it has
        none.
        """
        return 0

    def turns_by_gather(self, target: Target) -> bool:
        """See `ops.norm_rope.kernels`."""
        return False

    def least_tile_to_split(self, target: Target) -> Tile:
        return SMALLEST_TILE

    def needs_run_time_origin(self, target: Target) -> bool:
        """See `kernels.tiles.first_column`."""
        return False

    def compiler_options(self, config: Config, may_contract: bool, target: Target) -> dict[str, int]:
        return {}


class Accelerator(Backend):
    """Serves a device with streams, on which Triton launches kernels itself."""

    host_compilers: tuple[str, ...]  # one of which Triton needs to build its launchers, unless CC names another

    def obstacle(self) -> str | None:
        if obstacle := triton_obstacle(compiles=True):
            return obstacle
        named = [os.environ["CC"]] if os.environ.get("CC") else self.host_compilers
        if sys.platform == "win32" or any(map(shutil.which, named)):  # triton-windows brings its own
            return None
        return f"Triton needs a compiler for its launchers, and {' or '.join(named)} is not here. Install one"

    def is_compile_error(self, error: Exception) -> bool:
        from triton.errors import TritonError

        return isinstance(error, TritonError)

    def buffer_bytes(self, target: Target) -> int:
        """Returns the on-chip memory that a program can count on."""
        raise NotImplementedError

    def buffered_bytes(self, config: Config, tile: Traffic) -> int:
        raise NotImplementedError

    def buffer_fault(self, config: Config, per_element: Traffic, target: Target) -> str | None:
        needed = self.buffered_bytes(config, per_element.times(config.tile_elements))
        available = self.buffer_bytes(target)
        if needed > available:
            return f"its tiles need {needed} bytes on chip, and there are {available}"
        return None


class Torch(Backend):
    """Serves any device with plain PyTorch. It launches nothing: each operator computes its `formula` instead."""

    name = "torch"
    has_kernels = False


TORCH = Torch()
