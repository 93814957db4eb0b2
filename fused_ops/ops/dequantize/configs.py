"""The tiles of `dequantize`, which reads one byte for each element."""

import dataclasses

from fused_ops.backends.ascend import ASCEND, is_950
from fused_ops.backends.base import Target
from fused_ops.backends.gpu import warp_size
from fused_ops.rows.configs import RowConfig, RowProblem, RowTiling, column_block
from fused_ops.runtime.specs import ChangeGroup, around, grid
from fused_ops.sizes import clamp, power_of_two_above, power_of_two_below

_CODES_IN_A_LOAD = 16  # of a GPU's thread
_GPU_TILE = 256 * _CODES_IN_A_LOAD


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupsProblem(RowProblem):
    """Describes a weight in which each row has several scales of its own. Except on Ascend, a tile is one row."""


def _has_groups(problem: RowProblem) -> bool:
    return isinstance(problem, GroupsProblem)


class DecodeTiling(RowTiling):
    tiles_narrow_rows = False  # since a row with groups must be a tile of its own

    def tiles_to_try(self, problem: RowProblem, default: RowConfig) -> ChangeGroup:
        return grid(
            block_h=around(default.head), block_rows=[1] if _has_groups(problem) else around(default.block_rows)
        )

    def on_gpu(self, problem: RowProblem, target: Target) -> RowConfig:
        if _has_groups(problem):
            columns = column_block(problem.width, _GPU_TILE)
            return self.gpu_tile(target, columns, rows=1, threads=max(columns // _CODES_IN_A_LOAD, warp_size(target)))
        columns = column_block(problem.width, 512)
        return self.gpu_tile(target, columns, rows=_GPU_TILE // columns)

    def on_ascend(self, problem: RowProblem, target: Target) -> RowConfig:
        if not _has_groups(problem):
            return super().on_ascend(problem, target)
        widest = power_of_two_below(ASCEND.room(problem.per_element, problem.vectors, target))
        columns = clamp(power_of_two_above(problem.width), 32, widest)
        return self.config(target, block_h=columns, block_rows=1, rows_per_program=1, hold_modulation=True)

    def tiles_to_fit(self, problem: RowProblem, target: Target, default: RowConfig) -> ChangeGroup:
        if _has_groups(problem) and is_950(target):
            return [{}]
        return super().tiles_to_fit(problem, target, default)
