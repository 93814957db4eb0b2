"""What operators plan their launches with: a kernel's spec, the arguments that place its tiles, and the plan."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from fused_ops.backends.calls import Argument, JitFunction
from fused_ops.errors import ArgumentError
from fused_ops.rows.configs import RowConfig, RowProblem
from fused_ops.rows.operands import INT32_LIMIT, Copy, View, rows_within_int32
from fused_ops.rows.reductions import Reduction, plan_column_sums
from fused_ops.runtime.plans import Configured, Plan
from fused_ops.runtime.specs import AnyKernel, AnyTiling, KernelSpec, register_kernel
from fused_ops.sizes import ceil_div, power_of_two_below

_ALIGNED_COLUMNS = 16  # of 16 bits, which fill one block of an Ascend's buffer


def row_kernel(
    name: str,
    revision: int,
    tiling: AnyTiling,
    *functions: JitFunction,
    needing_any_rows: tuple[JitFunction, ...] = (),
) -> AnyKernel:
    """Registers the spec of a row operator's kernel. No replicas depend on its last bit, so it may contract."""
    spec: AnyKernel = KernelSpec(
        name=name,
        revision=revision,
        tiling=tiling,
        functions=(*functions, *needing_any_rows),
        needing_any_rows=needing_any_rows,
        may_contract=True,
    )
    return register_kernel(spec)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RowPlan(Plan):
    """Adds to the plan of a launch what the engine does before it and after it."""

    copies: Mapping[str, Copy]  # of the inputs that the kernel cannot read as they are
    reductions: Mapping[str, Reduction]  # of the gradients that are not written whole
    column_sums: Plan | None  # the launch that finishes those
    is_staged: bool = False  # the kernel writes contiguous results, which are then copied into their own layout


def row_plan(
    configured: Configured,
    arguments: Mapping[str, Argument],
    tasks: int,
    copies: Mapping[str, Copy],
    reductions: Mapping[str, Reduction] | None = None,
    function: JitFunction | None = None,
) -> RowPlan:
    """Plans a launch whose programs share that many tasks. `function` is needed if the kernel has several."""
    reductions = reductions or {}
    copied_bytes = sum(copy.bytes for copy in copies.values())
    return RowPlan(
        **vars(configured),
        call=configured.kernel_call(arguments, tasks, function),
        workspace_bytes=copied_bytes + sum(reduction.workspace_bytes for reduction in reductions.values()),
        copies=copies,
        reductions=reductions,
        column_sums=plan_column_sums(list(reductions.values()), configured.context),
    )


def stride_arguments(
    names: Iterable[str], views: Mapping[str, View], reread: Collection[str] = ()
) -> dict[str, Argument]:
    """Returns each operand's two strides. The one row of an operand in `reread` is read as a tile, with stride 0."""
    arguments: dict[str, Argument] = {}
    for name in names:
        view = views.get(name, View(batch_stride=0, row_stride=None))
        as_tile = name in reread and name in views and not view.is_streamed
        arguments[f"{name}_batch"] = view.batch_stride
        arguments[f"{name}_row"] = 0 if as_tile else view.row_stride
    return arguments


def rows_in_a_chunk(configured: Configured, seq: int, lanes: int) -> int:
    """Returns how many of a sample's rows one task takes, when `lanes` runs of `seq` rows are to be shared out.

    If the programs are few, each run is cut into the fewest chunks that keep nine tenths of them busy.
    """
    programs = configured.config.programs_per_core * configured.context.target.cores
    if not programs:
        return configured.config.rows_per_program
    chunks = max(1, programs // lanes)
    while lanes * chunks < 0.9 * programs * ceil_div(lanes * chunks, programs):
        chunks += 1
    return max(configured.config.rows_per_program, min(ceil_div(seq, chunks), 2**20))


class Partition(NamedTuple):
    """Says how the rows are cut into tiles, and shared out as tasks."""

    chunks: int  # parts of each sample
    tasks: int
    arguments: dict[str, Argument]
    rows: int  # of a tile
    head: int  # the width of a tile, or of its first piece
    tail: int = 0  # the width of its second piece


def partition(configured: Configured[RowProblem, RowConfig], views: Mapping[str, View]) -> Partition:
    problem, config, context = configured.problem, configured.config, configured.context
    batch, seq, width = problem.shape
    if width > INT32_LIMIT // 2:
        raise ArgumentError(f"H is {width}; expected at most 2^30")
    rows = config.block_rows if context.compiler.takes_any_tile_width else power_of_two_below(config.block_rows)
    rows = rows_within_int32(rows, max(width, *(view.row_stride or 0 for view in views.values())))
    evict = "evict_first" if config.evict_first else ""
    arguments: dict[str, Argument] = {"seq": seq, "H": width, "ROWS": rows, "EVICT": evict}
    if problem.loops_over_h(config):
        chunks = ceil_div(seq, rows)
        arguments |= {"x_col": views["x"].col_stride, "chunks": chunks, "tasks": batch * chunks, "BLOCK": config.head}
        return Partition(chunks, batch * chunks, arguments, rows, config.head)

    column_blocks, head, tail = problem.column_blocks(config), config.head, problem.tail(config)
    if context.compiler.takes_any_tile_width:  # One piece needs no padding, and half the instructions and flags of two.
        head, tail = ceil_div(width, column_blocks * _ALIGNED_COLUMNS) * _ALIGNED_COLUMNS, 0
    chunk_rows = ceil_div(rows_in_a_chunk(configured, seq, lanes=batch * column_blocks), rows) * rows
    chunks = ceil_div(seq, chunk_rows)
    tasks = batch * chunks * column_blocks
    arguments |= {
        "chunks": chunks,
        "chunk_rows": chunk_rows,
        "tasks": tasks,
        "origin": 0 if context.backend.needs_run_time_origin(context.target) and head + tail != width else None,
        "HEAD": head,
        "COLUMN_BLOCKS": column_blocks,
        "STAGES": config.num_stages,
    }
    if not problem.may_sum_columns:
        arguments["ONE_TILE"] = configured.has_a_program_for_each(tasks) and chunk_rows == rows
    return Partition(chunks, tasks, arguments, rows, head, tail)
