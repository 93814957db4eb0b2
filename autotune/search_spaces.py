"""What the tuner tries for each family of kernels on each backend.

A space is a list of groups. A group lists changes to the default config, of parameters that act together. The tuner
tries each change alone, and then the best change of every group at once.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fused_ops.backends.gpu import warp_size
from fused_ops.backends.targets import Target
from fused_ops.runtime.tiling import FAMILIES, Config, Problem, cover, power_of_two_above, power_of_two_below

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


def _gpu_rows(problem: Problem, target: Target, default: Config) -> list[Group]:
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


def _gpu_sums(problem: Problem, target: Target, default: Config) -> list[Group]:
    return [[{"block_rows": 2048 // block, "block_h": block} for block in (16, 32, 64, 256)] + _grid(num_warps=[8])]


def _gpu_lists(problem: Problem, target: Target, default: Config) -> list[Group]:
    blocks = [{"block": n * warps * warp_size(target), "num_warps": warps} for warps in (4, 8, 16) for n in (8, 16)]
    chunks = _grid(blocks_per_program=[2, 8, 32])
    return [blocks, chunks, _grid(programs_per_core=[4, 8, 16]), _grid(evict_first=[True])]


def _ascend_rows(problem: Problem, target: Target, default: Config) -> list[Group]:
    buffering = _grid(multibuffer=[False, True], hold_modulation=[False, True])
    return [_tiles(problem, default), buffering, _grid(programs_per_core=[1, 2, 4])]


def _ascend_sums(problem: Problem, target: Target, default: Config) -> list[Group]:
    return [*_sum_widths(problem, target, default), _grid(multibuffer=[False, True])]


def _ascend_lists(problem: Problem, target: Target, default: Config) -> list[Group]:
    chunks, buffering = _grid(blocks_per_program=[2, 8, 32]), _grid(multibuffer=[False, True])
    return [*_list_blocks(problem, target, default), chunks, buffering, _grid(programs_per_core=[1, 2])]


def _cpu_rows(problem: Problem, target: Target, default: Config) -> list[Group]:
    shares = _grid(rows_per_program=_around(default["rows_per_program"]))
    return [_tiles(problem, default), _grid(hold_modulation=[False, True]), shares, _grid(prefetch=[False, True])]


def _cpu_lists(problem: Problem, target: Target, default: Config) -> list[Group]:
    chunks = _grid(blocks_per_program=[4, 16, 64])
    return [*_list_blocks(problem, target, default), chunks, _grid(prefetch=[False, True])]


def _interpreter_rows(problem: Problem, target: Target, default: Config) -> list[Group]:
    return [_grid(block_rows=_around(default["block_rows"])), _grid(rows_per_program=[4 * default["block_rows"]])]


def _sum_widths(problem: Problem, target: Target, default: Config) -> list[Group]:
    return [_grid(block_h=_around(default["block_h"]))]


def _list_blocks(problem: Problem, target: Target, default: Config) -> list[Group]:
    return [_grid(block=_around(default["block"]))]


class _Spaces(NamedTuple):
    rows: Callable[[Problem, Target, Config], list[Group]]
    sums: Callable[[Problem, Target, Config], list[Group]]
    lists: Callable[[Problem, Target, Config], list[Group]]


_BY_BACKEND = {
    "ascend": _Spaces(_ascend_rows, _ascend_sums, _ascend_lists),
    "cpu": _Spaces(_cpu_rows, _sum_widths, _cpu_lists),
    "gpu": _Spaces(_gpu_rows, _gpu_sums, _gpu_lists),
    "interpreter": _Spaces(_interpreter_rows, _sum_widths, _list_blocks),
}


def space(problem: Problem, target: Target, default: Config) -> list[Group]:
    """Without changes that change nothing."""
    spaces = _BY_BACKEND[target.backend]
    by_family = {"norm": spaces.rows, "pointwise": spaces.rows, "sums": spaces.sums, "list": spaces.lists}
    make = by_family[FAMILIES[problem.kernel]]
    groups = [
        [change for change in group if any(default.get(name, value) != value for name, value in change.items())]
        for group in make(problem, target, default)
    ]
    return [group for group in groups if group]
