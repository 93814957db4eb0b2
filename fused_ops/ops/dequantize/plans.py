"""Plans the launch of `dequantize`."""

import dataclasses
from typing import NamedTuple, cast

import torch

from fused_ops.backends.base import Traffic
from fused_ops.backends.calls import JitFunction
from fused_ops.checks import dtype_name
from fused_ops.ops.dequantize.configs import DecodeTiling, GroupsProblem
from fused_ops.ops.dequantize.formula import Block, Operands, grid_of
from fused_ops.rows.configs import RowProblem
from fused_ops.rows.operands import Copy, Meta, copies_in, view_of
from fused_ops.rows.plans import RowPlan, partition, row_kernel, row_plan
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext
from fused_ops.sizes import ceil_div

_REVISION = 2
_WHOLE_ROW = 2**30  # a span that no row exceeds
_LEAST_SPAN = 32  # other than 1. The CPU's translator reshapes no narrower tile

KERNEL = row_kernel(
    "dequantize", _REVISION, DecodeTiling(), JitFunction("fused_ops.ops.dequantize.kernels", "decode_weight")
)


class Layout(NamedTuple):
    """Says how the kernel finds an element's scale."""

    # "none"; "bands" of rows that share their scales; "rows" that each have one; or "groups", several in each row
    kind: str
    span: int = _WHOLE_ROW  # the columns that one scale serves: a power of two
    row_length: int = 1  # of the scales
    copy: Copy | None = None


def _layout_of(scale: Meta | None, block: Block) -> Layout:
    """Where a block's width is not a span, each scale is repeated for the spans that make it up."""
    if scale is None:
        return Layout("none")
    rows, columns = grid_of(scale)
    span, repeats = _WHOLE_ROW, 1
    if columns > 1:
        span = block.columns & -block.columns if block.columns % _LEAST_SPAN == 0 else 1
        repeats = block.columns // span
    is_contiguous = (columns == 1 or scale.strides[1] == 1) and (rows == 1 or scale.strides[0] == columns)
    copy = None if is_contiguous and repeats == 1 else Copy((rows, columns, 1), (rows, columns, repeats), scale.dtype)
    kind = "bands" if block.rows > 1 else "rows" if columns == 1 else "groups"
    return Layout(kind, span, columns * repeats, copy)


def _problem_of(metas: Operands, coding: torch.dtype, dtype: torch.dtype, block: Block, layout: Layout) -> RowProblem:
    height, width = metas.codes.shape
    band = min(block.rows, height) if layout.kind == "bands" else height
    variant = [f"weight={dtype_name(coding)}", f"out={dtype_name(dtype)}"]
    if metas.scale is not None:
        variant += [f"scale={dtype_name(metas.scale.dtype)}", layout.kind]
    if layout.span != _WHOLE_ROW:
        variant.append(f"span={layout.span}")
    return (GroupsProblem if layout.kind == "groups" else RowProblem)(
        variant=" ".join(variant),
        per_element=Traffic(read=1, written=dtype.itemsize),
        batch=ceil_div(height, band),
        seq=band,
        width=width,
        itemsize=1,
        vectors=int(layout.span != _WHOLE_ROW),
    )


def plan_decoding(
    metas: Operands, coding: torch.dtype, dtype: torch.dtype, block: Block, context: LaunchContext
) -> RowPlan:
    height = metas.codes.shape[0]
    layout = _layout_of(metas.scale, block)
    problem = _problem_of(metas, coding, dtype, block, layout)
    configured = look_up(KERNEL, problem, context)
    has_several_spans = 1 < layout.span < min(configured.config.head, problem.width)
    if layout.kind == "groups" and not (has_several_spans and context.compiler.takes_any_tile_width):
        configured = dataclasses.replace(configured, config=dataclasses.replace(configured.config, block_rows=1))
    views = {"codes": view_of(metas.codes, metas.codes.shape, context.backend, is_stream=True, may_transpose=False)}
    tiles = partition(configured, views)

    # A tile is a whole number of spans, or lies within one.
    unit = 1 if layout.span == _WHOLE_ROW else min(layout.span, configured.config.head)
    # The last band may be short, and no task may be empty.
    whole_bands, last_rows = divmod(height, problem.seq)
    chunks = whole_bands * tiles.chunks + ceil_div(last_rows, cast(int, tiles.arguments["chunk_rows"]))
    tasks = chunks * problem.column_blocks(configured.config)
    arguments = tiles.arguments | {
        "codes_row": views["codes"].row_stride,
        "height": height,
        "tasks": tasks,
        "FORMAT": dtype_name(coding),
        "SCALES": layout.kind,
        "SPAN": layout.span,
        "SCALE_ROW": layout.row_length,
        "HEAD": ceil_div(tiles.head, unit) * unit,
    }
    copies = copies_in(views) | ({} if layout.copy is None else {"scale": layout.copy})
    return row_plan(configured, arguments, tasks, copies)


def recorded(metas: Operands, coding: torch.dtype, dtype: torch.dtype, block: Block) -> dict[str, object]:
    """Returns the call as a shapes file has it. There, a block's side is 0 if it is the weight's."""
    operands = {"out": dtype_name(dtype), "weight": dtype_name(coding)}
    if metas.scale is not None:
        operands["scale"] = dtype_name(metas.scale.dtype)
    sides = [0 if side == size > 1 else side for side, size in zip(block, metas.codes.shape, strict=True)]
    return {"op": "dequantize", "shape": [1, *metas.codes.shape], "operands": operands, "block": sides}
