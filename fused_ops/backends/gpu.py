"""NVIDIA and AMD GPUs, through Triton."""

from typing import Any

import torch

from fused_ops.backends.base import Accelerator
from fused_ops.backends.targets import Target
from fused_ops.runtime import tiling
from fused_ops.runtime.tiling import FAMILIES, Config, Problem, clamp, column_block, cover, power_of_two_below


def is_amd(target: Target) -> bool:
    return target.arch.startswith("gfx")


def warp_size(target: Target) -> int:
    return 64 if target.arch.startswith("gfx9") else 32


class Gpu(Accelerator):
    name = "gpu"
    device_type = "cuda"
    own_parameters = frozenset({"num_warps", "num_stages", "evict_first"})
    # Broadcasting one loaded row over a tile passes the tile through shared memory. Rereading it is cheaper.
    rereads_broadcast_rows = True

    def describe(self, device: torch.device) -> Target:
        gpu = torch.cuda.get_device_properties(device)
        arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        return Target(self.name, gpu.name, arch, gpu.multi_processor_count)

    def row_config(self, problem: Problem, target: Target) -> dict[str, int]:
        batch, seq, width = problem.shape
        backward = problem.kernel.endswith("backward")
        is_norm = FAMILIES[problem.kernel] == "norm"
        heavy = problem.reads + problem.writes + 4 * problem.vectors > 32
        widest = (4096 if heavy else 8192) if backward else (8192 if heavy else 16384)
        threads, looping = 256, problem.transposed or (is_norm and cover(width) > widest)
        if looping:
            block_h, rows = (64, 32) if backward or problem.transposed else (2048, 1)
        elif is_norm:
            block_h = cover(width)
            head = power_of_two_below(block_h)
            # A thread holds one or two 128-bit vectors of the row's head.
            crowded = backward and block_h * problem.vectors > 5 * 5120  # 512 threads get only 128 registers each
            threads = clamp(head // (8 if backward or heavy else 16), 64, 256 if crowded else 512)
            rows = max(1, threads * 8 // head)
        else:
            block_h = column_block(width, 256)
            rows = 2048 // block_h
        config = {
            "block_h": block_h,
            "block_rows": rows,
            "rows_per_program": rows,
            "programs_per_core": 0,
            "hold_modulation": False,
            "num_warps": threads // warp_size(target),
            "num_stages": 1,
            "evict_first": False,
        }
        if backward and not looping:
            # Every program writes a row of partial sums, so there are few of them, and they prefetch instead.
            fits_128_registers = problem.vectors <= 3 and problem.reads <= 12
            resident = max(1, (512 if fits_128_registers else 256) // threads) if is_norm else 3
            config["rows_per_program"] = max(rows, 8)
            config["programs_per_core"] = (
                clamp(batch * seq // (16 * target.cores), 1, resident) if is_norm else resident
            )
            config["hold_modulation"] = True
            if not is_amd(target):
                room = self.buffer_bytes(target) * 3 // 4 // resident
                config["num_stages"] = 1 + min(2, room // (rows * block_h * problem.reads))
        return config

    def sums_config(self, problem: Problem, target: Target) -> dict[str, int]:
        _, terms, _ = problem.shape
        return {"block_rows": 8, "block_h": 256} if terms <= 32 else {"block_rows": 64, "block_h": 32}

    def list_config(self, problem: Problem, target: Target) -> dict[str, int]:
        return {"block": 32 * warp_size(target), "blocks_per_program": 8, "evict_first": False}

    def fixed_config(self, problem: Problem, target: Target) -> dict[str, int]:
        if problem.kernel == "adam_advance":
            return {"num_warps": 1}
        return super().fixed_config(problem, target) | {"num_warps": 256 // warp_size(target)}

    def shared_config(self, target: Target) -> dict[str, int]:
        return {"programs_per_core": 0, "num_warps": 4}

    def max_grid(self, target: Target) -> int:
        # AMD counts a grid in threads, in 32 bits.
        return 2**21 if is_amd(target) else 2**31 - 1

    def max_tile(self, config: Config, target: Target) -> int:
        return 256 * config["num_warps"] * warp_size(target)

    def config_fault(self, kernel: str, config: Config, target: Target) -> str | None:
        if fault := super().config_fault(kernel, config, target):
            return fault
        threads = config["num_warps"] * warp_size(target)
        return f"{threads} threads are more than a program can have" if threads > 1024 else None

    def buffer_bytes(self, target: Target) -> int:
        return (160 if target.arch in ("sm_80", "sm_90", "sm_100") else 64) * 1024

    def buffered_bytes(self, problem: Problem, config: Config) -> int:
        return (config.get("num_stages", 1) - 1) * tiling.tile_elements(config) * problem.reads

    def compiler_options(self, problem: Problem, config: Config, target: Target) -> dict[str, Any]:
        options = {"num_warps": config["num_warps"], "num_stages": 1, "enable_fp_fusion": tiling.may_contract(problem)}
        if not is_amd(target):
            # What lets a core hold all its programs at once. Given no limit, ptxas guesses one, and spills to meet it.
            resident_warps = config["num_warps"] * max(1, config["programs_per_core"])
            options["maxnreg"] = clamp(2048 // resident_warps, 64, 255)
        return options


GPU = Gpu()
