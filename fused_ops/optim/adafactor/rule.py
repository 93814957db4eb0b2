"""Plans and makes Adafactor's launches: at most ten for each device and set of dtypes, with the count of steps."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.backends.base import Traffic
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
from fused_ops.runtime.plans import LaunchContext, Plan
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


class _Plans(NamedTuple):
    tables: PieceTables
    launches: dict[tuple[AnyKernel, Kind | None], Plan]
    workspace: dict[str, int]  # the length of each of its parts


def _streams(sublist: Sublist) -> dict[str, torch.dtype]:
    return {name: dtype for name, dtype in sublist.dtypes_by_name.items() if name in _STREAMS}


def _problem(sublist: Sublist, variant: _Variant, kernel: AnyKernel) -> ListProblem:
    streams = _streams(sublist)
    if kernel is not configs.UPDATE:
        streams = {"grads": streams["grads"]}
    read = sum(dtype.itemsize for dtype in streams.values())
    switches = variant.switches + ([configs.WITH_WEIGHTS] if kernel is configs.XS and variant.sums_weights else [])
    return ListProblem(
        variant=" ".join([*(f"{name}={dtype_name(dtype)}" for name, dtype in streams.items()), *switches]),
        per_element=Traffic(read=read, written=read - streams["grads"].itemsize),
        entries=len(sublist.entries),
        total_elements=max(1, int(sublist.numels.sum())),
        narrow_lists=sum(dtype.itemsize == 2 for dtype in streams.values()),
    )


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


def _arguments(sublist: Sublist, variant: _Variant, context: LaunchContext) -> dict[str, Argument]:
    """Returns all that any of the kernels takes, but for those of its table and its tile."""
    arguments: dict[str, Argument] = {name.upper(): sublist.dtypes_by_name.get(name) for name in ADAFACTOR.columns}
    arguments |= {f"{name.upper()}_AT": column for name, column in ADAFACTOR.columns.items()}
    return arguments | {
        "entries": len(sublist.entries),
        "max_norm": variant.max_norm,
        "RMS_AT": ADAFACTOR.columns[formula.RMS.list_name],
        "LISTS": len(ADAFACTOR.roles),
        "PATHS": context.backend.list_paths,
        "SUMS_WEIGHTS": variant.sums_weights,
        "STOCHASTIC": variant.stochastic,
        "ALL_STOCHASTIC": variant.stochastic and not variant.nearest,
    }


# Each launch in order, with the kind of piece that it goes over, and the field that numbers its tasks.
_LAUNCHES: tuple[tuple[AnyKernel, Kind | None, Piece | None], ...] = (
    (configs.YS, Kind.TILED, Piece.FIRST_STRIP),
    (configs.XS, Kind.TILED, Piece.FIRST_BAND),
    (configs.TOTALS, Kind.TILED, Piece.FIRST_MATRIX),
    *[(configs.STACKED_STATISTICS, kind, Piece.FIRST_UPDATE) for kind in (Kind.STACKED, Kind.STRIDED)],
    (configs.STEP_SIZES, None, None),
    (configs.UPDATE, Kind.TILED, Piece.FIRST_UPDATE),
    *[(configs.STACKED_UPDATE, kind, Piece.FIRST_UPDATE) for kind in (Kind.STACKED, Kind.STRIDED)],
)


@functools.lru_cache(maxsize=1024)
def _plan(sublist: Sublist, params: ListMeta, variant: _Variant, context: LaunchContext) -> _Plans:
    configured = {kernel: look_up(kernel, _problem(sublist, variant, kernel), context) for kernel in ADAFACTOR.kernels}
    config = {kernel: found.config for kernel, found in configured.items()}
    sizes = TaskSizes(
        strip_lanes=config[configs.YS].block,
        band_rows=config[configs.XS].block_rows,
        update_rows=config[configs.UPDATE].block_rows,
        stacked_lanes=config[configs.STACKED_UPDATE].block,
    )
    layouts = [(params.shapes[entry], params.strides_of(entry)) for entry in sublist.entries.tolist()]
    built = build_tables(layouts, ADAFACTOR.columns, sizes)
    tiled: Mapping[Piece, int] = built.of_kind[Kind.TILED].tasks if Kind.TILED in built.of_kind else {}
    bands, entries = tiled.get(Piece.FIRST_BAND, 0), len(sublist.entries)
    workspace = {"partials": 2 * bands, "means": tiled.get(Piece.FIRST_MATRIX, 0)}
    workspace |= {"terms": 2 * built.terms + 1, "sizes": 2 * entries}

    shared, launches = _arguments(sublist, variant, context) | {"bands": bands, "term_count": built.terms}, {}
    for kernel, kind, field in _LAUNCHES:
        rows = config[configs.XS if kernel is configs.TOTALS else kernel].block_rows
        known, tasks = shared | {"ROWS": rows, "LANES": config[kernel].block, "STRIDED": kind is Kind.STRIDED}, entries
        if kind is not None and field is not None:
            if kind not in built.of_kind:
                continue
            table = built.of_kind[kind]
            tasks = table.tasks[field]
            known |= {"count": table.pieces, "search_steps": math.ceil(math.log2(table.pieces)), "tasks": tasks}
        if kernel in (configs.XS, configs.STACKED_STATISTICS) and not variant.sums_weights:
            known |= {"PARAMS": None, "COMPENSATIONS": None}
        arguments = {name: known[name] for name in kernel.functions[0].load().arg_names if name in known}
        workspace_bytes = 4 * sum(workspace.values()) if kernel is configs.STEP_SIZES else 0
        launches[kernel, kind] = configured[kernel].plan(arguments, tasks, workspace_bytes)
    return _Plans(built, launches, workspace)


def _plans_for(batch: Batch, variant: _Variant) -> _Plans:
    return _plan(batch.sublist, batch.snapshots[0].meta, variant, context_for(batch.sublist.device))


@replanning
def _launch(
    batch: Batch, variant: _Variant, kernel: AnyKernel, kind: Kind | None, pointers: Mapping[str, Tensor | None]
) -> None:
    """Makes one launch. It looks its plan up afresh, since only this launch may start over."""
    plans = _plans_for(batch, variant)
    if kind is not None:
        pointers = {**pointers, "table": upload(plans.tables.of_kind[kind].rows, torch.int64, batch.context.device)}
    names = kernel.functions[0].load().arg_names
    launch(plans.launches[kernel, kind], *[pointers[name] for name in names if name in pointers])


def _launch_all(step: Step, batch: Batch, variant: _Variant) -> Tensor:
    """Makes the batch's launches, and returns their manifest."""
    device, plans = batch.context.device, _plans_for(batch, variant)
    floats, integers = upload_settings(step.groups, step.rule.settings, device)
    parts = {name: torch.empty(size, dtype=torch.float32, device=device) for name, size in plans.workspace.items()}
    manifest = batch.manifest(step.tags())
    pointers = {"manifest": manifest, "group_floats": floats, "group_integers": integers, **parts, **step.controls()}
    pointers["first_terms"] = upload(plans.tables.first_terms, torch.int64, device)
    for kernel, kind in plans.launches:
        _launch(batch, variant, kernel, kind, pointers)
    return manifest


class _Adafactor(Rule):
    def prepare(self, step: Step, batch: Batch) -> Callable[[], Tensor]:
        sublist = batch.sublist
        if not step.count_steps:
            raise ArgumentError("Adafactor counts its own steps")
        _check_state(sublist, tuple([found.meta for found in batch.snapshots]))
        stochastic, nearest = rounding_switches(step, batch)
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
