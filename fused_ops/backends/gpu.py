"""NVIDIA and AMD GPUs, through Triton."""

import functools
from collections.abc import Callable

import torch

from fused_ops.backends.base import Accelerator, Target, Traffic
from fused_ops.backends.calls import KernelCall, Pointers
from fused_ops.backends.config import Config
from fused_ops.sizes import clamp

REGISTERS_PER_CORE = 2**16  # on NVIDIA's
_BUFFER_KIB = {"sm_80": 160, "sm_90": 160, "sm_100": 160, "sm_86": 99, "sm_89": 99, "sm_120": 99}


def is_amd(target: Target) -> bool:
    return target.arch.startswith("gfx")


def is_a_desktop_card(target: Target) -> bool:
    """A desktop card's code needs a few more registers, and its memory needs fewer bytes in flight to stay busy."""
    return target.arch in ("sm_86", "sm_89", "sm_120")


def warp_size(target: Target) -> int:
    return 64 if target.arch.startswith("gfx9") else 32


def registers_for(resident_threads: int) -> int:
    """Returns the most registers that a thread may have if a core is to hold that many.

    NVIDIA allots them in eights.
    """
    return clamp(REGISTERS_PER_CORE // resident_threads // 8 * 8, 32, 256)


@functools.lru_cache(maxsize=4096)
def _launcher_for(call: KernelCall) -> Callable[[Pointers], None]:
    from fused_ops.backends.gpu_launcher import GpuLauncher

    return GpuLauncher(call).run


class Gpu(Accelerator):
    name = "gpu"
    device_type = "cuda"
    host_compilers = ("gcc", "clang")
    # Broadcasting one loaded row over a tile passes the tile through shared memory. Rereading it is cheaper.
    rereads_broadcast_rows = True

    def describe(self, device: torch.device) -> Target:
        gpu = torch.cuda.get_device_properties(device)
        arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        return Target(self.name, gpu.name, arch, gpu.multi_processor_count)

    def run(self, call: KernelCall, pointers: Pointers) -> None:
        _launcher_for(call)(pointers)

    def max_grid(self, target: Target) -> int:
        # AMD counts a grid in threads, in 32 bits.
        return 2**21 if is_amd(target) else 2**31 - 1

    def threads(self, config: Config, target: Target) -> int:
        return config.num_warps * warp_size(target)

    def max_tile(self, config: Config, target: Target) -> int:
        return 256 * self.threads(config, target)

    def config_fault(self, config: Config, target: Target) -> str | None:
        if fault := super().config_fault(config, target):
            return fault
        threads = self.threads(config, target)
        return f"{threads} threads are more than a program can have" if threads > 1024 else None

    def buffer_bytes(self, target: Target) -> int:
        return _BUFFER_KIB.get(target.arch, 64) * 1024

    def buffered_bytes(self, config: Config, tile: Traffic) -> int:
        return config.tiles_ahead * tile.read

    def compiler_options(self, config: Config, may_contract: bool, target: Target) -> dict[str, int]:
        options = {"num_warps": config.num_warps, "num_stages": 1, "enable_fp_fusion": may_contract}
        if not is_amd(target):
            # Given no limit, ptxas guesses one, and spills to meet it. Given a high one, it uses all of it.
            threads = self.threads(config, target)
            limit = config.max_registers or max(64, registers_for(threads * max(1, config.programs_per_core)))
            options["maxnreg"] = min(limit, registers_for(threads), 255)
        return options


GPU = Gpu()
