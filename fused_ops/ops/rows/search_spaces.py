"""What the tuner tries for the row kernels on each backend."""

from fused_ops.backends.targets import Target
from fused_ops.ops.rows.configs import RowConfig, RowProblem, cover
from fused_ops.runtime.specs import ChangeGroup, around, grid
from fused_ops.sizes import power_of_two_above


def _tiles(problem: RowProblem, default: RowConfig) -> ChangeGroup:
    """A norm that holds its row on chip keeps doing so."""
    holds_row = problem.is_norm and default.block_h >= problem.width and not problem.transposed
    return grid(block_h=[default.block_h] if holds_row else around(default.head), block_rows=around(default.block_rows))


def gpu(problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
    warps, rows, size = default.num_warps, default.block_rows, default.tile_elements
    tiles = [tile | {"num_warps": count} for tile in _tiles(problem, default) for count in around(warps)]
    if len(tiles) > 9:  # keep the elements per thread, or the number of warps
        tiles = [
            tile for tile in tiles if tile["block_h"] * tile["block_rows"] in (size, size * tile["num_warps"] // warps)
        ]
    if default.block_h == cover(problem.width):
        tiles.append({"block_h": power_of_two_above(problem.width)})
    if problem.is_backward:
        return [tiles, grid(programs_per_core=[1, 2, 3, 4, 8]), grid(num_stages=[1, 2, 3, 4]), grid(evict_first=[True])]
    persistent = grid(hold_modulation=[True], programs_per_core=[2, 4, 8], num_stages=[1, 3])
    several_rows = grid(hold_modulation=[True], rows_per_program=[4 * rows, 16 * rows])
    return [tiles, persistent + several_rows, grid(evict_first=[True])]


def ascend(problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
    buffering = grid(multibuffer=[False, True], hold_modulation=[False, True])
    return [_tiles(problem, default), buffering, grid(programs_per_core=[1, 2, 4])]


def cpu(problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
    shares = grid(rows_per_program=around(default.rows_per_program))
    return [_tiles(problem, default), grid(hold_modulation=[False, True]), shares, grid(prefetch=[False, True])]


def interpreter(problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
    return [grid(block_rows=around(default.block_rows)), grid(rows_per_program=[4 * default.block_rows])]


def larger_tiles(problem: RowProblem, default: RowConfig) -> ChangeGroup:
    """A row that is held on chip is read only once, so that comes before a larger tile."""
    if not problem.is_norm or default.block_h >= problem.width:
        return grid(block_rows=[rows for rows in (4 * default.block_rows, 2 * default.block_rows) if rows <= 64])
    on_chip = grid(block_h=[cover(problem.width)], block_rows=[1], hold_modulation=[True, False])
    return [*on_chip, {"block_h": 2 * default.block_h}]
