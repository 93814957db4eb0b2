"""Plans and makes Adafactor's launches: at most four for each kind of piece, however many parameters there are."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.backends.base import Tile, Traffic
from fused_ops.backends.calls import Argument
from fused_ops.checks import check_shape, dtype_name
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.configs import ListProblem
from fused_ops.multi_tensor.engine import Batch
from fused_ops.multi_tensor.layout import ListMeta, Sublist
from fused_ops.multi_tensor.upload import upload
from fused_ops.optim.adafactor import configs, formula
from fused_ops.optim.adafactor.pieces import Kind, Piece, PieceTables, TaskSizes, build_tables
from fused_ops.optim.groups import upload_settings
from fused_ops.optim.rule import Rule, Step, rounding_switches
from fused_ops.runtime import shape_log
from fused_ops.runtime.launch import launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import Configured, LaunchContext, Plan
from fused_ops.runtime.scope import context_for
from fused_ops.runtime.specs import AnyKernel

_STREAMS = ("params", "grads", "exp_avgs", "emas", "compensations")


class _Variant(NamedTuple):
    """Holds all that the plans need to know of a step's settings."""

    stochastic: bool
    nearest: bool
    sums_weights: bool
    max_norm: float

    @property
    def switches(self) -> list[str]:
        return [name for name in ("stochastic", "nearest") if getattr(self, name)]


class _Stage(NamedTuple):
    """Describes one launch of a step."""

    kernel: AnyKernel
    kind: Kind | None = None  # of the pieces that it goes over
    first_task: Piece | None = None  # the field that numbers its tasks


class _TiledKernels(NamedTuple):
    ys: AnyKernel
    xs: AnyKernel
    update: AnyKernel


_USUAL = _TiledKernels(configs.YS, configs.XS, configs.UPDATE)
_THIN = _TiledKernels(configs.THIN_YS, configs.THIN_XS, configs.THIN_UPDATE)
_Lengths = dict[str, int]  # of each part of a workspace


class _Plans(NamedTuple):
    tables: PieceTables
    launches: dict[_Stage, Plan]
    workspaces: dict[Kind | None, _Lengths]  # that of None serves every kind


def _streams(sublist: Sublist) -> dict[str, torch.dtype]:
    return {name: dtype for name, dtype in sublist.dtypes_by_name.items() if name in _STREAMS}


def _problem(sublist: Sublist, variant: _Variant, kernel: AnyKernel, thin_tile: Tile | None) -> ListProblem:
    streams = _streams(sublist)
    if kernel not in (configs.UPDATE, configs.THIN_UPDATE):
        streams = {"grads": streams["grads"]}
    read = sum(dtype.itemsize for dtype in streams.values())
    switches = variant.switches + ([configs.WITH_WEIGHTS] if kernel is configs.XS and variant.sums_weights else [])
    problem = ListProblem(
        variant=" ".join([*(f"{name}={dtype_name(dtype)}" for name, dtype in streams.items()), *switches]),
        per_element=Traffic(read=read, written=read - streams["grads"].itemsize),
        entries=len(sublist.entries),
        total_elements=max(1, int(sublist.numels.sum())),
        narrow_lists=sum(dtype.itemsize == 2 for dtype in streams.values()),
    )
    return problem if thin_tile is None else configs.ThinProblem(**vars(problem), tile=thin_tile)


@functools.lru_cache(maxsize=1024)  # a step in backward has many sublists
def _check_state(sublist: Sublist, metas: tuple[ListMeta, ...]) -> None:
    """Checks the state's shapes, since the kernels find it from its parameter's shape alone."""
    for entry, places in zip(sublist.entries.tolist(), sublist.places.tolist(), strict=True):
        for state in formula.STATE:
            column = ADAFACTOR.columns[state.list_name]
            expected = state.shape_for and state.shape_for(torch.Size(metas[0].shapes[entry]))
            if expected is not None and places[column] < 0:
                raise ArgumentError(f"params[{entry}] has no {state.key}")
            if expected is not None:
                check_shape(f"{state.key} of params[{entry}]", metas[column].shapes[places[column]], expected)


def _arguments(sublist: Sublist, variant: _Variant) -> dict[str, Argument]:
    """Returns all that any of the kernels takes, but for those of its table and its tile."""
    arguments: dict[str, Argument] = {name.upper(): sublist.dtypes_by_name.get(name) for name in ADAFACTOR.columns}
    arguments |= {f"{name.upper()}_AT": column for name, column in ADAFACTOR.columns.items()}
    return arguments | {
        "entries": len(sublist.entries),
        "max_norm": variant.max_norm,
        "RMS_AT": ADAFACTOR.columns[formula.RMS.list_name],
        "LISTS": len(ADAFACTOR.roles),
        "SUMS_WEIGHTS": variant.sums_weights,
        "STOCHASTIC": variant.stochastic,
        "ALL_STOCHASTIC": variant.stochastic and not variant.nearest,
    }


def _tiled_kernels(kind: Kind) -> _TiledKernels:
    return _USUAL if kind.thin_tile is None else _THIN


def _stages(kinds: Iterable[Kind]) -> list[_Stage]:
    """Returns a step's launches in order."""
    sums, updates = [], []
    for kind in kinds:
        if kind.is_tiled:
            kernels = _tiled_kernels(kind)
            sums.append(_Stage(kernels.ys, kind, Piece.FIRST_STRIP))
            sums.append(_Stage(kernels.xs, kind, Piece.FIRST_BAND))
            sums.append(_Stage(configs.TOTALS, kind, Piece.FIRST_MATRIX))
            updates.append(_Stage(kernels.update, kind, Piece.FIRST_UPDATE))
        else:
            sums.append(_Stage(configs.STACKED_STATISTICS, kind, Piece.FIRST_UPDATE))
            updates.append(_Stage(configs.STACKED_UPDATE, kind, Piece.FIRST_UPDATE))
    return [*sums, _Stage(configs.STEP_SIZES), *updates]


def _workspaces(tables: PieceTables, entries: int) -> dict[Kind | None, _Lengths]:
    lengths: dict[Kind | None, _Lengths] = {None: {"terms": 2 * tables.terms + 1, "sizes": 2 * entries}}
    for kind, table in tables.of_kind.items():
        if kind.is_tiled:
            lengths[kind] = {"partials": 2 * table.tasks[Piece.FIRST_BAND], "means": table.tasks[Piece.FIRST_MATRIX]}
    return lengths


@functools.lru_cache(maxsize=1024)
def _plan(sublist: Sublist, params: ListMeta, variant: _Variant, context: LaunchContext) -> _Plans:
    def configured(kernel: AnyKernel, kind: Kind | None) -> Configured:
        return look_up(kernel, _problem(sublist, variant, kernel, kind.thin_tile if kind else None), context)

    @functools.cache
    def task_sizes(kind: Kind) -> TaskSizes:
        kernels = _tiled_kernels(kind)
        return TaskSizes(
            strip_lanes=configured(kernels.ys, kind).config.block,
            band_rows=configured(kernels.xs, kind).config.block_rows,
            update_rows=configured(kernels.update, kind).config.block_rows,
            stacked_lanes=configured(configs.STACKED_UPDATE, kind).config.block,
        )

    layouts = [(params.shapes[entry], params.strides_of(entry)) for entry in sublist.entries.tolist()]
    tables = build_tables(layouts, ADAFACTOR.columns, configs.THIN_TILES[context.target.backend], task_sizes)
    workspaces = _workspaces(tables, len(sublist.entries))
    workspace_bytes = 4 * sum(sum(lengths.values()) for lengths in workspaces.values())

    shared, launches = _arguments(sublist, variant) | {"term_count": tables.terms}, {}
    for stage in _stages(tables.of_kind):
        kernel, kind, first_task = stage
        own = configured(kernel, kind)
        known, tasks = shared | {"ROWS": own.config.block_rows, "LANES": own.config.block}, len(sublist.entries)
        if kind is not None and first_task is not None:
            table = tables.of_kind[kind]
            tasks = table.tasks[first_task]
            known |= {"count": table.pieces, "search_steps": math.ceil(math.log2(table.pieces)), "tasks": tasks}
            known |= {"STRIDED": kind.is_strided, "PATHS": 1 if kind.thin_tile else context.backend.list_paths}
            if kernel is configs.TOTALS:
                known |= {"band_rows": task_sizes(kind).band_rows, "bands": table.tasks[Piece.FIRST_BAND]}
        if kernel in (configs.XS, configs.THIN_XS, configs.STACKED_STATISTICS) and not variant.sums_weights:
            known |= {"PARAMS": None, "COMPENSATIONS": None}
        arguments = {name: known[name] for name in kernel.functions[0].load().arg_names if name in known}
        launches[stage] = own.plan(arguments, tasks, workspace_bytes if kernel is configs.STEP_SIZES else 0)
    return _Plans(tables, launches, workspaces)


def _plans_for(batch: Batch, variant: _Variant) -> _Plans:
    return _plan(batch.sublist, batch.layout.metas[0], variant, context_for(batch.sublist.device))


def _launch(plans: _Plans, stage: _Stage, pointers: Mapping[str, Tensor | None]) -> None:
    plan = plans.launches[stage]
    if stage.kind is not None:
        pointers = {**pointers, "table": upload(plans.tables.of_kind[stage.kind].rows, torch.int64, plan.call.device)}
    launch(plan, *[pointers[name] for name in plan.call.kernel.arg_names if name in pointers])


@replanning
def _launch_tuned(batch: Batch, variant: _Variant, stage: _Stage, pointers: Mapping[str, Tensor | None]) -> None:
    """Looks its plan up afresh, since only this launch may start over if a tuned config does not compile."""
    _launch(_plans_for(batch, variant), stage, pointers)


def _allocate(lengths: _Lengths, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.empty(length, dtype=torch.float32, device=device) for name, length in lengths.items()}


def _launch_all(step: Step, batch: Batch, variant: _Variant) -> Tensor:
    """Makes the batch's launches, and returns their manifest."""
    device, plans = batch.context.device, _plans_for(batch, variant)
    floats, integers = upload_settings(step.groups, step.rule.settings, device)
    workspaces = {kind: _allocate(lengths, device) for kind, lengths in plans.workspaces.items()}
    manifest = batch.manifest(step.tags())
    shared = {"manifest": manifest, "group_floats": floats, "group_integers": integers, **step.controls()}
    shared |= workspaces[None] | {"first_terms": upload(plans.tables.first_terms, torch.int64, device)}
    for stage in plans.launches:
        pointers = shared | workspaces.get(stage.kind, {})
        if stage.kernel.is_tunable:
            _launch_tuned(batch, variant, stage, pointers)
        else:
            _launch(plans, stage, pointers)
    return manifest


class _Adafactor(Rule):
    def prepare(self, step: Step, batch: Batch) -> Callable[[], Tensor]:
        sublist = batch.sublist
        if not step.count_steps:
            raise ArgumentError("Adafactor counts its own steps")
        _check_state(sublist, batch.layout.metas)
        stochastic, nearest = rounding_switches([group.stochastic for group in step.groups], sublist)
        sums_weights = any(group.values["scale_parameter"] for group in step.groups)
        variant = _Variant(stochastic, nearest, sums_weights, float(step.max_norm))
        if shape_log.is_on() and (elements := int(sublist.numels.sum())):
            operands = {name: dtype_name(dtype) for name, dtype in _streams(sublist).items()}
            call = {"op": self.name, "shape": [len(sublist.entries), elements], "operands": operands}
            shape_log.note(call | {"options": variant.switches})
        if batch.has_kernels:
            _plans_for(batch, variant)
        return functools.partial(_launch_all, step, batch, variant)


ADAFACTOR: Rule = _Adafactor(
    name="adafactor",
    state=formula.STATE,
    settings=formula.SETTINGS,
    formula=formula.formula,
    kernel=configs.UPDATE,
    other_kernels=[
        configs.YS,
        configs.XS,
        configs.TOTALS,
        configs.STACKED_STATISTICS,
        configs.STEP_SIZES,
        configs.STACKED_UPDATE,
    ],
)
