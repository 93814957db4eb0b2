"""What the tuner tries for each family of kernels on each backend.

A space is a list of groups. A group lists changes to the default config, of parameters that act together. The tuner
tries each change alone, and then the best change of every group at once.
"""

import itertools
from collections.abc import Iterable

from fused_ops.runtime.heuristics import cover
from fused_ops.runtime.targets import Target
from fused_ops.runtime.tiling import FAMILIES, Config, Problem, power_of_two_above, power_of_two_below

Group = list[dict[str, int]]


def _grid(**axes: Iterable[int]) -> Group:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _around(value: int) -> list[int]:
    return [size for size in (value // 2, value, value * 2) if size]


def _tiles(problem: Problem, default: Config) -> Group:
    """A norm that holds its row on chip keeps doing so."""
    width, block_h, rows = problem.shape[2], default["block_h"], default["block_rows"]
    if FAMILIES[problem.kernel] == "norm" and block_h >= width and not problem.transposed:
        return _grid(block_h=[block_h], block_rows=_around(rows))
    return _grid(block_h=_around(power_of_two_below(block_h)), block_rows=_around(rows))


def _gpu_rows(problem: Problem, default: Config) -> list[Group]:
    width, warps, rows = problem.shape[2], default["num_warps"], default["block_rows"]
    tiles = [tile | {"num_warps": count} for tile in _tiles(problem, default) for count in _around(warps)]
    if len(tiles) > 9:  # keep the elements per thread, or the number of warps
        size = default["block_h"] * rows
        tiles = [
            tile for tile in tiles if tile["block_h"] * tile["block_rows"] in (size, size * tile["num_warps"] // warps)
        ]
    if default["block_h"] == cover(width):
        tiles.append({"block_h": power_of_two_above(width)})
    if problem.kernel.endswith("backward"):
        return [
            tiles,
            _grid(programs_per_core=[1, 2, 3, 4, 8]),
            _grid(num_stages=[1, 2, 3, 4]),
            _grid(evict_first=[True]),
        ]
    persistent = _grid(hold_modulation=[True], programs_per_core=[2, 4, 8], num_stages=[1, 3])
    several_rows = _grid(hold_modulation=[True], rows_per_program=[4 * rows, 16 * rows])
    return [tiles, persistent + several_rows, _grid(evict_first=[True])]


def _rows(problem: Problem, target: Target, default: Config) -> list[Group]:
    if target.backend == "gpu":
        return _gpu_rows(problem, default)
    if target.backend == "ascend":
        buffering = _grid(multibuffer=[False, True], hold_modulation=[False, True])
        return [_tiles(problem, default), buffering, _grid(programs_per_core=[1, 2, 4])]
    return [_grid(block_rows=_around(default["block_rows"])), _grid(rows_per_program=[4 * default["block_rows"]])]


def _sums(problem: Problem, target: Target, default: Config) -> list[Group]:
    if target.backend == "gpu":
        return [[{"block_rows": 2048 // block, "block_h": block} for block in (16, 32, 64, 256)] + _grid(num_warps=[8])]
    return [_grid(block_h=_around(default["block_h"])), _grid(multibuffer=[False, True])]


def _lists(problem: Problem, target: Target, default: Config) -> list[Group]:
    chunks = _grid(blocks_per_program=[2, 8, 32])
    if target.backend == "gpu":
        blocks = [{"block": n * warps * target.warp_size, "num_warps": warps} for warps in (4, 8, 16) for n in (8, 16)]
        return [blocks, chunks, _grid(programs_per_core=[4, 8, 16]), _grid(evict_first=[True])]
    blocks = _grid(block=_around(default["block"]))
    if target.backend == "ascend":
        return [blocks, chunks, _grid(multibuffer=[False, True]), _grid(programs_per_core=[1, 2])]
    return [blocks]


def space(problem: Problem, target: Target, default: Config) -> list[Group]:
    """Without changes that change nothing."""
    make = {"norm": _rows, "pointwise": _rows, "sums": _sums, "list": _lists}[FAMILIES[problem.kernel]]
    groups = [
        [change for change in group if any(default.get(name, value) != value for name, value in change.items())]
        for group in make(problem, target, default)
    ]
    return [group for group in groups if group]
