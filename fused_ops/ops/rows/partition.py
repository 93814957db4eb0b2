"""Turns a block config into a row kernel and its tiling arguments. Forward and backward share this."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fused_ops.errors import ArgumentError
from fused_ops.ops.rows.views import ABSENT, INT32_LIMIT, View
from fused_ops.runtime.launch import eviction_policy
from fused_ops.runtime.scope import Site
from fused_ops.runtime.tiling import FAMILIES, Config, Problem, ceil_div, power_of_two_below


class Partition(NamedTuple):
    kernel: str  # "on_chip" or "looping"
    chunks: int  # parts per sample
    units: int
    arguments: dict[str, Any]


def rows_within_int32(rows: int, row_stride: int) -> int:
    """Offsets inside a tile are 32-bit, so a huge stride gets a flatter tile."""
    return min(rows, power_of_two_below((INT32_LIMIT - 2**21) // max(row_stride, 1)))


def _balanced_chunks(lanes: int, programs: int) -> int:
    """The fewest chunks for each of `lanes` that keep nine tenths of the programs busy."""
    chunks = max(1, programs // lanes)
    while lanes * chunks < 0.9 * programs * ceil_div(lanes * chunks, programs):
        chunks += 1
    return chunks


def partition(problem: Problem, config: Config, site: Site, views: Mapping[str, View]) -> Partition:
    batch, seq, width = problem.shape
    if width > INT32_LIMIT // 2:
        raise ArgumentError(f"H is {width}; expected at most 2^30")
    block_h = config["block_h"]
    head = power_of_two_below(block_h)
    rows = rows_within_int32(config["block_rows"], max(width, *(view.row_stride or 0 for view in views.values())))
    arguments: dict[str, Any] = {"seq": seq, "H": width, "ROWS": rows, "EVICT": eviction_policy(config)}
    is_norm = FAMILIES[problem.kernel] == "norm"
    looping = problem.transposed or (is_norm and block_h < width)
    per_token = any(views[name].row_stride is not None for name in ("scale", "shift") if name in views)
    hold = bool(config["hold_modulation"]) and not per_token and not looping
    reread = site.backend.rereads_broadcast_rows and rows > 1 and problem.kernel.endswith("forward")
    for name, view in views.items():
        as_tile = reread and view.row_stride is None and view is not ABSENT and (name == "gate" or not hold)
        arguments |= {f"{name}_batch": view.batch_stride, f"{name}_row": 0 if as_tile else view.row_stride}

    if looping:
        chunks = ceil_div(seq, rows)
        arguments |= {"x_col": views["x"].col_stride, "chunks": chunks, "units": batch * chunks, "BLOCK": head}
        return Partition("looping", chunks, batch * chunks, arguments)

    column_blocks = 1 if is_norm else ceil_div(width, head)
    chunk_rows = config["rows_per_program"]
    if programs := config["programs_per_core"] * site.target.cores:
        even_share = ceil_div(seq, _balanced_chunks(batch * column_blocks, programs))
        chunk_rows = max(chunk_rows, min(even_share, 2**20))
    chunk_rows = ceil_div(chunk_rows, rows) * rows
    chunks = ceil_div(seq, chunk_rows)
    units = batch * chunks * column_blocks
    arguments |= {
        "chunks": chunks,
        "chunk_rows": chunk_rows,
        "units": units,
        "origin": 0 if site.backend.needs_run_time_origin(site.target) and block_h != width else None,
        "HEAD": head,
        "TAIL": block_h - head if is_norm and head < width else 0,
        "COLUMN_BLOCKS": column_blocks,
        "HOLD": hold,
        "STAGES": config.get("num_stages", 1),
    }
    return Partition("on_chip", chunks, units, arguments)
