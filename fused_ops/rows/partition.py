"""Turns a block config into a row kernel and the arguments that place its tiles. Forward and backward share this."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from fused_ops.backends.calls import Argument, JitFunction
from fused_ops.errors import ArgumentError
from fused_ops.rows.configs import NormConfig, RowConfig, RowProblem
from fused_ops.rows.operands import INT32_LIMIT, View
from fused_ops.rows.specs import RowFunctions
from fused_ops.runtime.plans import Configured, LaunchContext
from fused_ops.sizes import ceil_div, power_of_two_below

_ALIGNED_COLUMNS = 16  # of 16 bits, which fill one block of an Ascend's buffer


class Partition(NamedTuple):
    function: JitFunction
    chunks: int  # parts per sample
    tasks: int
    arguments: dict[str, Argument]
    tail: int = 0  # the width of a norm's second piece
    threads: int = 0  # see `kernels.rows.statistics`


def rows_within_int32(rows: int, row_stride: int) -> int:
    """Offsets inside a tile are 32-bit, so a huge stride gets a flatter tile."""
    return min(rows, power_of_two_below((INT32_LIMIT - 2**21) // max(row_stride, 1)))


def balanced_chunks(lanes: int, programs: int) -> int:
    """Returns the fewest chunks for each of `lanes` that keep nine tenths of the programs busy."""
    chunks = max(1, programs // lanes)
    while lanes * chunks < 0.9 * programs * ceil_div(lanes * chunks, programs):
        chunks += 1
    return chunks


def stride_arguments(
    names: Iterable[str], views: Mapping[str, View], reread: Collection[str] = ()
) -> dict[str, Argument]:
    """The one row of an operand in `reread` is read as a tile whose row stride is zero."""
    arguments: dict[str, Argument] = {}
    for name in names:
        view = views.get(name, View(batch_stride=0, row_stride=None))
        as_tile = name in reread and name in views and not view.is_streamed
        arguments[f"{name}_batch"] = view.batch_stride
        arguments[f"{name}_row"] = 0 if as_tile else view.row_stride
    return arguments


class _Pieces(NamedTuple):
    """Holds the widths of a tile's one or two pieces."""

    head: int
    tail: int = 0


def _pieces(problem: RowProblem, config: RowConfig, context: LaunchContext) -> _Pieces:
    if context.compiler.takes_any_tile_width:  # One piece needs no padding, and half the instructions and flags of two.
        return _Pieces(ceil_div(problem.width, problem.column_blocks(config) * _ALIGNED_COLUMNS) * _ALIGNED_COLUMNS)
    has_tail = problem.is_norm and config.head < problem.width
    return _Pieces(config.head, config.block_h - config.head if has_tail else 0)


def partition(
    configured: Configured[RowProblem, RowConfig], functions: RowFunctions, views: Mapping[str, View]
) -> Partition:
    problem, config, context = configured.problem, configured.config, configured.context
    batch, seq, width = problem.shape
    if width > INT32_LIMIT // 2:
        raise ArgumentError(f"H is {width}; expected at most 2^30")
    rows = rows_within_int32(config.block_rows, max(width, *(view.row_stride or 0 for view in views.values())))
    evict = "evict_first" if config.evict_first else ""
    arguments: dict[str, Argument] = {"seq": seq, "H": width, "ROWS": rows, "EVICT": evict}
    if problem.loops_over_h(config):
        assert functions.looping is not None
        chunks = ceil_div(seq, rows)
        arguments |= {"x_col": views["x"].col_stride, "chunks": chunks, "tasks": batch * chunks, "BLOCK": config.head}
        return Partition(functions.looping, chunks, batch * chunks, arguments)

    column_blocks, pieces = problem.column_blocks(config), _pieces(problem, config, context)
    chunk_rows = config.rows_per_program
    if programs := config.programs_per_core * context.target.cores:
        even_share = ceil_div(seq, balanced_chunks(batch * column_blocks, programs))
        chunk_rows = max(chunk_rows, min(even_share, 2**20))
    chunk_rows = ceil_div(chunk_rows, rows) * rows
    chunks = ceil_div(seq, chunk_rows)
    tasks = batch * chunks * column_blocks
    threads = context.backend.threads(config, context.target)
    by_thread = (
        isinstance(config, NormConfig)
        and config.sum_by_thread
        and rows == 1
        and threads <= (pieces.tail or pieces.head)
    )
    arguments |= {
        "chunks": chunks,
        "chunk_rows": chunk_rows,
        "tasks": tasks,
        "origin": 0 if context.backend.needs_run_time_origin(context.target) and sum(pieces) != width else None,
        "HEAD": pieces.head,
        "COLUMN_BLOCKS": column_blocks,
        "STAGES": config.num_stages,
    }
    if not problem.is_backward:
        has_all_programs = not programs and tasks <= context.backend.max_grid(context.target)
        arguments["ONE_TILE"] = has_all_programs and chunk_rows == rows
    if problem.writes_transposed:
        assert functions.transposed is not None
        return Partition(functions.transposed, chunks, tasks, arguments)
    return Partition(functions.on_chip, chunks, tasks, arguments, pieces.tail, threads if by_thread else 0)
