"""What the tuner tries for the row kernels on each backend."""

from fused_ops.backends.base import Target
from fused_ops.rows.configs import RowConfig, RowProblem, cover
from fused_ops.runtime.specs import ChangeGroup, around, grid
from fused_ops.sizes import power_of_two_above

_WIDE_FOR_ASCEND = 2048  # columns, above which a row may not fit its buffer twice


def _tiles(problem: RowProblem, default: RowConfig) -> ChangeGroup:
    """A norm that holds its row on chip keeps doing so."""
    holds_row = problem.is_norm and default.block_h >= problem.width and not problem.transposed
    return grid(block_h=[default.block_h] if holds_row else around(default.head), block_rows=around(default.block_rows))


def _gpu_tiles(problem: RowProblem, default: RowConfig) -> ChangeGroup:
    warps, size = default.num_warps, default.tile_elements
    tiles = [tile | {"num_warps": count} for tile in _tiles(problem, default) for count in around(warps)]
    if len(tiles) > 9:  # keep the elements per thread, or the number of warps
        tiles = [
            tile for tile in tiles if tile["block_h"] * tile["block_rows"] in (size, size * tile["num_warps"] // warps)
        ]
    if problem.is_norm and default.block_h >= problem.width:
        tiles.append(
            {"block_h": power_of_two_above(problem.width), "block_rows": default.block_rows, "num_warps": warps}
        )
        if default.block_h > cover(problem.width):  # with no padding of the tail, half the threads load it in pairs
            half = {"num_warps": max(1, warps // 2), "programs_per_core": 2 * default.programs_per_core}
            tiles.append({"block_h": cover(problem.width), "block_rows": default.block_rows} | half)
    for tile in tiles:
        if tile["block_h"] * tile["block_rows"] * warps > size * tile["num_warps"]:  # more elements for each thread
            tile["max_registers"] = 0
    return tiles


def gpu(problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
    switches = [grid(evict_first=[True])]
    if problem.is_norm:
        switches.append(grid(sum_by_thread=[False]))
    if problem.is_backward:
        programs = grid(programs_per_core=[1, 2, 3, 4, 8], num_stages=[min(3, default.num_stages)])
        limits = grid(max_registers=[128])
        return [_gpu_tiles(problem, default), programs + grid(num_stages=[1, 2, 3, 5]), limits, *switches]
    # Held modulation, and the loop over rows, need more registers than one tile does.
    held: dict[str, list[int]] = {"hold_modulation": [True], "max_registers": [0]}
    persistent = grid(**held, programs_per_core=[2, 4, 8], num_stages=[1, 3])
    several_rows = grid(**held, rows_per_program=[4 * default.block_rows, 16 * default.block_rows])
    return [_gpu_tiles(problem, default), persistent + several_rows + grid(max_registers=[0, 48, 64]), *switches]


def ascend(problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
    buffering = grid(multibuffer=[False, True], hold_modulation=[False, True])
    tiles = _tiles(problem, default)
    if problem.is_norm and problem.width > _WIDE_FOR_ASCEND:
        tiles += _wide_rows(problem)
    return [tiles, buffering, grid(programs_per_core=[1, 2, 4])]


def cpu(problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
    shares = grid(rows_per_program=around(default.rows_per_program))
    return [_tiles(problem, default), grid(hold_modulation=[False, True]), shares, grid(prefetch=[False, True])]


def interpreter(problem: RowProblem, target: Target, default: RowConfig) -> list[ChangeGroup]:
    return [grid(block_rows=around(default.block_rows)), grid(rows_per_program=[4 * default.block_rows])]


def _wide_rows(problem: RowProblem) -> ChangeGroup:
    """A row that is held on chip is read only once, which is worth more than a second buffer."""
    on_chip = grid(block_h=[cover(problem.width)], block_rows=[1], multibuffer=[True, False])
    unheld = on_chip[-1] | {"hold_modulation": False}
    return [*on_chip, unheld, *grid(block_h=[256], block_rows=[32, 16])]


def tiles_to_fit(problem: RowProblem, default: RowConfig) -> ChangeGroup:
    if problem.loops_over_h(default):
        return [tile for tile in _wide_rows(problem) if default.multibuffer or not tile.get("multibuffer")]
    taller = grid(block_rows=[rows for rows in (4 * default.block_rows, 2 * default.block_rows) if rows <= 64])
    return [*taller, {}, {"multibuffer": False}]
