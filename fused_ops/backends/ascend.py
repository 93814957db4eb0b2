"""Ascend NPUs. Every call into torch_npu and Triton-Ascend is here, apart from what `torch.npu` shares with CUDA."""

import dataclasses
import functools
import importlib.util
import re
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.backends.base import SMALLEST_TILE, Accelerator, Target, Tile, Traffic, triton_import_fault
from fused_ops.backends.calls import KernelCall, Pointers
from fused_ops.backends.config import Config

_INSTALL_HELP = (
    "Triton-Ascend is not installed, or triton was installed over it. Run `pip uninstall -y triton triton-ascend && "
    "pip install triton-ascend`, in the release that goes with your CANN: docs/ascend.md has the table"
)
# Atlas A2 and A3 have the same vector core. A plain "Ascend910B" is the older 910A's design.
_ATLAS_A2_OR_A3 = re.compile(r"Ascend910B\d|Ascend910_93")
_NAMES_OF_THE_950 = ("Ascend950", "Ascend910_95")
_PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW: labels on the same strided memory


def has_triton_ascend() -> bool:
    """Its folder alone proves nothing, since a triton that is installed over it leaves that behind."""
    if triton_import_fault():
        return False
    from triton.backends import backends

    return "ascend" in backends


@functools.cache
def _launch_options() -> dict[str, int]:
    """Given more programs than cores, Triton-Ascend 3.6 would merge some, into code that no audit has seen."""
    merges_programs = importlib.util.find_spec("triton.backends.ascend.block_batching") is not None
    return {"block_batching_factor": 1} if merges_programs else {}


def is_950(target: Target) -> bool:
    return target.arch.startswith(_NAMES_OF_THE_950)


class Ascend(Accelerator):
    name = "ascend"
    device_type = "npu"
    host_compilers = ("g++", "clang++")
    reads_any_rows = False  # its block copies need plain rows
    list_paths = 1
    # H is compiled in, and moves the buffer use: a tile that only just fits is proven for its own H alone.
    tiles_suit_nearby_widths = False
    takes_any_tile_width = True
    has_large_buffer = True
    adds_rows_cheaply = True
    rounds_by_casting = True

    def __init__(self) -> None:
        self._plain_storages: set[int] = set()  # the ids of living storages

    def obstacle(self) -> str | None:
        return super().obstacle() if has_triton_ascend() else _INSTALL_HELP

    def device_obstacle(self, device: torch.device) -> str | None:
        target = self.describe(device)
        if is_950(target) or _ATLAS_A2_OR_A3.match(target.arch):
            return None
        return f"the kernels were made for Atlas A2, Atlas A3 and Ascend 950 chips, and {target.arch} is another design"

    def describe(self, device: torch.device) -> Target:
        from triton.runtime import driver

        with torch.get_device_module("npu").device(device):
            arch = driver.active.get_current_target().arch
            cores = driver.active.utils.get_device_properties(device.index)["num_vectorcore"]
        return Target(self.name, arch, arch, cores)

    def run(self, call: KernelCall, pointers: Pointers) -> None:
        with torch.get_device_module(call.device).device(call.device.index):
            call.launch_through_triton(pointers, **_launch_options())

    def in_private_formats(self, tensors: Sequence[Tensor]) -> list[int]:
        """Formats such as FRACTAL_NZ reorder memory behind ordinary-looking strides.

        Asking takes microseconds a tensor. A cast to a private format makes a new storage, so a plain one stays plain.
        """
        if self._plain_storages.issuperset(map(id, map(Tensor.untyped_storage, tensors))):
            return []
        import torch_npu

        private = []
        for index, tensor in enumerate(tensors):
            storage = tensor.untyped_storage()
            if id(storage) in self._plain_storages:
                continue
            if tensor.device.type == self.device_type and int(torch_npu.get_npu_format(tensor)) not in _PLAIN_FORMATS:
                private.append(index)
            else:
                self._plain_storages.add(id(storage))
                weakref.finalize(storage, self._plain_storages.discard, id(storage))
        return private

    def shipped_as(self, target: Target) -> Target:
        return dataclasses.replace(target, name="Ascend950PR_9579" if is_950(target) else "Ascend910B2")

    def room(self, per_element: Traffic, vectors: int, target: Target) -> int:
        """Returns how many tile elements fit the unified buffer, beside that many float32 values for each.

        The costs are estimates, which `fused-ops audit` tests.
        """
        streamed = 2 * (per_element.read + per_element.written)  # double buffered
        return self.buffer_bytes(target) // (streamed + 8 * vectors + 32)

    def config_defaults(self, target: Target) -> dict[str, int]:
        """Each vector core gets one program, and `multibuffer` has Triton-Ascend's own default."""
        return {"programs_per_core": 1, "multibuffer": not is_950(target)}

    def max_grid(self, target: Target) -> int:
        return 65535

    def max_tile(self, config: Config, target: Target) -> int:
        return self.buffer_bytes(target) // 8

    def buffer_bytes(self, target: Target) -> int:
        return (248 if is_950(target) else 192) * 1024

    def buffered_bytes(self, config: Config, tile: Traffic) -> int:
        return (tile.read + tile.written) * (2 if config.multibuffer else 1)

    def turns_by_gather(self, target: Target) -> bool:
        """The 950's compiler takes split and join, and fails on a gather before a sum."""
        return not is_950(target)

    def least_tile_to_split(self, target: Target) -> Tile:
        """The 950's compiler aborts on a single row, and on halves that are narrower than a register."""
        return Tile(rows=2, lanes=128) if is_950(target) else SMALLEST_TILE

    def needs_run_time_origin(self, target: Target) -> bool:
        return is_950(target)

    def compiler_options(self, config: Config, may_contract: bool, target: Target) -> dict[str, int]:
        return {"multibuffer": bool(config.multibuffer)}


ASCEND = Ascend()
