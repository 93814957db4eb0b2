"""The specs of the Adam kernels."""

import dataclasses

from fused_ops.backends.base import Target
from fused_ops.backends.gpu import warp_size
from fused_ops.multi_tensor.configs import ListConfig, ListProblem, ListTiling
from fused_ops.optim.configs import update_kernel
from fused_ops.runtime.specs import ChangeGroup, grid, register_kernel

UPDATE = update_kernel("adam_update", revision=3)


class _CodedTiling(ListTiling):
    """Blocks of 8-bit moments call for other tiles, though the jit function is the same."""

    def on_gpu(self, problem: ListProblem, target: Target) -> ListConfig:
        """Sixteen codes for each thread make one 128-bit access, and a single warp needs no barriers."""
        # More than a 16-bit parameter and gradient may spill under the limit, and on Blackwell those do too.
        limit = 128 if problem.per_element.read <= 6 and target.arch in ("sm_80", "sm_90") else 0
        return self.config(target, block=16 * warp_size(target), num_warps=1, blocks_per_program=8, max_registers=limit)

    def gpu_space(self, problem: ListProblem, target: Target, default: ListConfig) -> list[ChangeGroup]:
        blocks = [{"block": warps * default.block, "num_warps": warps} for warps in (2, 4)]
        return [blocks, grid(max_registers=[0, 128, 168]), grid(blocks_per_program=[4, 16]), grid(evict_first=[True])]

    def on_ascend(self, problem: ListProblem, target: Target) -> ListConfig:
        """ascendnpu-ir 1.0.0 may reuse the double buffers of the blocks' scales without the barrier that this needs."""
        config = super().on_ascend(problem, target)
        return dataclasses.replace(config, block=1024, multibuffer=False)

    def on_cpu(self, problem: ListProblem, target: Target) -> ListConfig:
        """The kernel makes several passes over a tile, so that must stay in L1."""
        return self.config(target, block=512, blocks_per_program=128, prefetch=False)


CODED_UPDATE = register_kernel(dataclasses.replace(UPDATE, name="adam8_update", revision=2, tiling=_CodedTiling()))
