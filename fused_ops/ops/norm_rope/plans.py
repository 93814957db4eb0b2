"""Plans the launches of `norm_rope`, from how its operands appear to the kernels."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from fused_ops.backends.base import SMALLEST_TILE, Backend, Traffic
from fused_ops.backends.calls import Argument, JitFunction
from fused_ops.checks import dtype_name
from fused_ops.ops.norm_rope.configs import HeadsConfig, HeadsProblem, HeadsTiling
from fused_ops.ops.norm_rope.formula import (
    BIASES,
    STREAMS,
    TABLES,
    WEIGHTS,
    BackwardInputs,
    Operands,
    Options,
    is_across_heads,
    tokens_of,
)
from fused_ops.rows.operands import Copy, Meta, Outputs, given, rows_within_int32
from fused_ops.rows.plans import RowPlan, row_kernel, row_plan, rows_in_a_chunk
from fused_ops.rows.reductions import Partials, Reduction
from fused_ops.runtime.addresses import contiguous_strides
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import Configured, LaunchContext
from fused_ops.runtime.specs import AnyKernel
from fused_ops.sizes import ceil_div, power_of_two_above, power_of_two_below

_REVISION = 2
_MOST_TOKENS = 8  # in a tile
_Configured = Configured[HeadsProblem, HeadsConfig]


def _kernel(direction: str) -> AnyKernel:
    function = JitFunction("fused_ops.ops.norm_rope.kernels", f"norm_rope_{direction}")
    return row_kernel(f"norm_rope_{direction}", _REVISION, HeadsTiling(), function)


FORWARD, BACKWARD = _kernel("forward"), _kernel("backward")


class Strides(NamedTuple):
    batch: int
    token: int
    head: int
    column: int


def at_rank_4(meta: Meta) -> Meta:
    if len(meta.shape) == 4:
        return meta
    (tokens, entries), (token, column) = meta.shape, meta.strides
    return meta._replace(shape=(1, tokens, 1, entries), strides=(0, token, 0, column))


def strides_of(meta: Meta, copy: Copy | None) -> Strides:
    """A size of 1 gets a stride that does not depend on the other sizes, so that it causes no new compilation."""
    shape, strides, *_ = at_rank_4(meta)
    of_lone = (0, 0, shape[-1], 1)
    actual = strides if copy is None else contiguous_strides(shape)
    return Strides(*(lone if size == 1 else stride for size, stride, lone in zip(shape, actual, of_lone, strict=True)))


def _is_readable(meta: Meta, steps: tuple[int, ...], backend: Backend) -> bool:
    strides = strides_of(meta, None)
    rows_overlap = at_rank_4(meta).shape[2] > 1 and strides.head < strides.column * meta.shape[-1]
    return strides.column in steps and meta.dtype != torch.float64 and (backend.reads_any_rows or not rows_overlap)


def copies_for(read: dict[str, Meta], backend: Backend) -> dict[str, Copy]:
    """Returns the copies of the operands that the kernels cannot read as they are.

    The two tables must share their strides. Their entries may be every second element, as a complex table's are.
    """
    awkward = [name for name in (*WEIGHTS, *BIASES) if name in read and read[name].strides != (1,)]
    awkward += [name for name in ("d_out", *STREAMS) if name in read and not _is_readable(read[name], (1,), backend)]
    if "cos" in read:
        are_alike = strides_of(read["cos"], None) == strides_of(read["sin"], None)
        if not (are_alike and all(_is_readable(read[name], (1, 2), backend) for name in TABLES)):
            awkward += TABLES
    return {
        name: Copy(meta.shape, meta.shape, torch.float32 if meta.dtype == torch.float64 else meta.dtype)
        for name, meta in read.items()
        if name in awkward
    }


def forms(metas: Operands | BackwardInputs, options: Options) -> dict[str, str]:
    """Returns each operand's dtype, and the words for what changes the code."""
    described = {name: dtype_name(meta.dtype) for name, meta in given(metas).items() if name in Operands._fields}
    if is_across_heads(metas):
        described["bias" if metas.weight is None else "weight"] += " across"
    if metas.cos is not None:
        table, words = at_rank_4(metas.cos), []
        if table.shape[-1] != (options.rotary_dim or metas.x.shape[-1]):
            words.append("half")
        if strides_of(table, None).column == 2:
            words.append("stepped")
        if table.shape[2] > 1:
            words.append("per-head")
        described["cos"] = " ".join([described["cos"], *words])
    return described


def words_for(metas: Operands | BackwardInputs, options: Options) -> list[str]:
    norm = {"rms": [], "layer": ["layer"], None: ["no-norm"]}[options.norm]
    return norm + (["halves"] if metas.cos is not None and not options.interleaved else [])


def recorded(metas: Operands, options: Options) -> dict[str, object]:
    batch, _, heads, width = metas.x.shape
    call: dict[str, object] = {"op": "norm_rope", "shape": [batch, tokens_of(metas), heads, width]}
    call |= {"operands": forms(metas, options), "options": words_for(metas, options)}
    return call | ({"rotary_dim": options.rotary_dim} if options.rotary_dim and metas.cos is not None else {})


def turns(metas: Operands | BackwardInputs) -> bool:
    """Returns whether there is a table with at least one token. It takes tensors too."""
    return metas.cos is not None and 0 not in metas.cos.shape


def _joinable_tokens(metas: Operands | BackwardInputs, options: Options, context: LaunchContext) -> int:
    """Returns how many neighbouring tokens can pass for one that has all their heads.

    Each of an Ascend's instructions takes a while to start, so it gains from a tile that holds several tokens.
    """
    if not context.compiler.turns_by_gather(context.target) or is_across_heads(metas):
        return 1
    read = given(metas)
    _, _, heads, width = metas.x.shape
    streams = [name for name in ("d_out", *STREAMS) if name in read]
    loaded = ["d_out"] if "d_out" in read and options.norm is None else streams
    if any(strides_of(read[name], None)[1:] != (heads * width, width, 1) for name in loaded):
        return 1
    lengths = [read[name].shape[1] for name in streams]
    if turns(metas):
        (_, positions, table_heads, entries), strides = at_rank_4(metas.cos).shape, strides_of(metas.cos, None)
        if table_heads > 1 or strides.token < entries * strides.column:
            return 1
        lengths += [options.start, positions]
    return math.gcd(_MOST_TOKENS, *lengths)


def _problem(
    metas: Operands | BackwardInputs, options: Options, wanted: Outputs, context: LaunchContext
) -> HeadsProblem:
    batch, _, heads, width = metas.x.shape
    rotary, itemsize = options.rotary_dim or width, metas.x.dtype.itemsize
    read = itemsize if not wanted else metas[0].dtype.itemsize + (itemsize if options.norm else 0)
    if turns(metas) and at_rank_4(metas.cos).shape[2] > 1:
        read += 2 * min(4, metas.cos.dtype.itemsize) * metas.cos.shape[-1] // width
    variant = [f"{name}={form.replace(' ', ',')}" for name, form in forms(metas, options).items()]
    variant += [*words_for(metas, options), *([f"rotary={rotary}"] if rotary < width else [])]
    in_halves = turns(metas) and not options.interleaved
    return HeadsProblem(
        variant=" ".join([*variant, *(f"d_{name}" for name in wanted)]),
        per_element=Traffic(read, written=itemsize if not wanted or not wanted.keys().isdisjoint(STREAMS) else 0),
        batch=batch,
        tokens=tokens_of(metas),
        heads=heads,
        width=width,
        split=rotary // 2 if in_halves and not context.compiler.turns_by_gather(context.target) else width,
        least_tile=context.compiler.least_tile_to_split(context.target)
        if turns(metas) and not in_halves
        else SMALLEST_TILE,
        across=is_across_heads(metas),
        sums=sum(not wanted.keys().isdisjoint(names) for names in (WEIGHTS, BIASES)),
        joinable_tokens=_joinable_tokens(metas, options, context),
    )


def _heads_of_a_tile(configured: _Configured, head_stride: int) -> int:
    problem, config = configured.problem, configured.config
    if configured.context.compiler.takes_any_tile_width:
        heads = problem.tokens_in_a_tile(config) * ceil_div(problem.heads, problem.tiles(config))
    else:
        heads = min(power_of_two_below(config.block_heads), power_of_two_above(problem.heads))
    return rows_within_int32(max(heads, problem.least_tile.rows), head_stride)


def _stride_arguments(name: str, strides: Strides, width: int, joined: int) -> dict[str, Argument]:
    head = None if strides.head == width else strides.head
    return {f"{name}_batch": strides.batch, f"{name}_token": joined * strides.token, f"{name}_head": head}


def _table_arguments(
    table: Meta | None, copy: Copy | None, options: Options, problem: HeadsProblem, lanes: int, joined: int
) -> dict[str, Argument]:
    if table is None:
        absent = {"table_batch": 0, "table_token": 0, "table_head": None, "start": 0, "positions": 0}
        return absent | {"ROTARY": 0, "DISTANCE": 0, "ENTRIES": 0, "STEP": 1, "ALL_TURN": False}
    (_, positions, heads, entries), strides = at_rank_4(table).shape, strides_of(table, copy)
    rotary = options.rotary_dim or problem.width
    return {
        "table_batch": strides.batch,
        "table_token": strides.token,
        "table_head": strides.head if heads > 1 else None,
        "start": options.start // joined,
        "positions": positions // joined,
        "ROTARY": rotary,
        "DISTANCE": 1 if options.interleaved else rotary // 2,
        "ENTRIES": entries,
        "STEP": strides.column,
        "ALL_TURN": options.start == 0 and positions >= problem.tokens and rotary == problem.pieces * lanes,
    }


def _can_put_gain_in_table(read: Mapping[str, Meta], problem: HeadsProblem) -> bool:
    """Returns whether all heads share their weight and their row of the table, and no bias comes between those."""
    has_weights = all(weight in read for stream, weight in zip(STREAMS, WEIGHTS, strict=True) if stream in read)
    has_shared_rows = "cos" in read and at_rank_4(read["cos"]).shape[2] == 1
    return has_weights and has_shared_rows and not problem.across and read.keys().isdisjoint(BIASES)


def _plan_tiles(configured: _Configured, read: Mapping[str, Meta], wanted: Outputs, options: Options) -> RowPlan:
    problem, context = configured.problem, configured.context
    only_sizes = STREAMS if wanted and options.norm is None else ()
    copies = copies_for({name: meta for name, meta in read.items() if name not in only_sizes}, context.backend)
    strides = {name: strides_of(read[name], copies.get(name)) for name in ("d_out", *STREAMS, "cos") if name in read}
    lanes, joined = problem.lanes(context.compiler.takes_any_tile_width), problem.tokens_in_a_tile(configured.config)
    by_gather = context.compiler.turns_by_gather(context.target)
    arguments = _table_arguments(read.get("cos"), copies.get("cos"), options, problem, lanes, joined)
    if wanted:
        arguments |= _stride_arguments("d_out", strides["d_out"], problem.width, joined)

    tasks, partial_rows = 0, {}
    for prefix, name, weight, bias in zip(("lead", "last"), STREAMS, WEIGHTS, BIASES, strict=True):
        seq, own = (read[name].shape[1] // joined, strides[name]) if name in read else (0, Strides(0, 0, 0, 0))
        is_visited = not wanted or not wanted.keys().isdisjoint((name, weight, bias))
        tokens = seq if is_visited else 0
        chunk_rows = rows_in_a_chunk(configured, tokens, lanes=problem.batch)  # all the programs share each stream
        chunks = ceil_div(tokens, chunk_rows)
        arguments |= _stride_arguments(f"{prefix}_x", own, problem.width, joined)
        arguments |= {f"{prefix}_seq": seq, f"{prefix}_chunks": chunks, f"{prefix}_chunk_rows": chunk_rows}
        partial_rows[weight] = partial_rows[bias] = problem.batch * chunks
        tasks += problem.batch * chunks
    arguments |= {
        "batch": problem.batch,
        "origin": 0 if context.backend.needs_run_time_origin(context.target) else None,
        "NORM": options.norm,
        "ACROSS": problem.across,
        "N": joined * problem.heads,
        "D": problem.width,
        "SPLIT": problem.split,
        "HEADS": _heads_of_a_tile(configured, max(one.head for one in strides.values())),
        "LANES": lanes,
        "BY_GATHER": by_gather,
        "TOKENS": joined,
        "STAGES": configured.config.num_stages,
    }
    if not wanted:
        one_token = configured.has_a_program_for_each(tasks) and configured.config.rows_per_program == 1
        arguments |= {"eps": options.eps, "ONE_TOKEN": one_token}
        arguments["GAIN_IN_TABLE"] = by_gather and _can_put_gain_in_table(read, problem)
    reductions = {
        name: Reduction(Partials(groups=1, terms=partial_rows[name], width=gradient.shape[0]), gradient)
        for name, gradient in wanted.items()
        if name not in STREAMS
    }
    return row_plan(configured, arguments, tasks, copies, reductions)


def plan(metas: Operands | BackwardInputs, wanted: Outputs, options: Options, context: LaunchContext) -> RowPlan:
    """Plans the backward for the wanted gradients, or the forward if none is wanted."""
    unread = ("statistics", *(BIASES if wanted else ()), *(() if turns(metas) else TABLES))
    read = {name: meta for name, meta in given(metas).items() if name not in unread}
    configured = look_up(BACKWARD if wanted else FORWARD, _problem(metas, options, wanted, context), context)
    return _plan_tiles(configured, read, wanted, options)
