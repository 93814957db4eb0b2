"""Plans and makes Adafactor's launches: at most ten for each device and set of dtypes, with the count of steps."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.abi.adafactor import Piece
from fused_ops.backends.base import Traffic
from fused_ops.backends.calls import Argument
from fused_ops.checks import check_shape, dtype_name
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.batch import Tags
from fused_ops.multi_tensor.layout import ListMeta, Sublist
from fused_ops.multi_tensor.specs import ListProblem
from fused_ops.multi_tensor.upload import upload
from fused_ops.ops.adafactor import formula, specs, tables
from fused_ops.ops.adafactor.pieces import Kind
from fused_ops.ops.steps.groups import DeviceSettings
from fused_ops.ops.steps.rule import Rule, Work, rounding_switches
from fused_ops.runtime import shape_log
from fused_ops.runtime.launch import launch, replanning
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext, Plan
from fused_ops.runtime.scope import context_for
from fused_ops.runtime.specs import AnyKernel

_STREAMS = ("params", "grads", "exp_avgs", "emas", "compensations")


class _Options(NamedTuple):
    stochastic: bool
    nearest: bool
    sums_weights: bool
    max_norm: float

    @property
    def switches(self) -> list[str]:
        return [name for name in ("stochastic", "nearest") if getattr(self, name)]


class _Plans(NamedTuple):
    tables: tables.Tables
    launches: dict[tuple[AnyKernel, Kind | None], Plan]
    workspace: dict[str, int]  # the length of each of its parts


def _dtypes(sublist: Sublist) -> dict[str, torch.dtype | None]:
    return {role.name: dtype for role, dtype in zip(ADAFACTOR.roles, sublist.dtypes, strict=True)}


def _streams(sublist: Sublist) -> dict[str, torch.dtype]:
    return {name: dtype for name, dtype in _dtypes(sublist).items() if dtype and name in _STREAMS}


def _problem(sublist: Sublist, options: _Options, kernel: AnyKernel) -> ListProblem:
    streams = _streams(sublist)
    if kernel is not specs.UPDATE:
        streams = {"grads": streams["grads"]}
    read = sum(dtype.itemsize for dtype in streams.values())
    switches = options.switches + ([specs.WITH_WEIGHTS] if kernel is specs.XS and options.sums_weights else [])
    return ListProblem(
        variant=" ".join([*(f"{name}={dtype_name(dtype)}" for name, dtype in streams.items()), *switches]),
        per_element=Traffic(read=read, written=read - streams["grads"].itemsize),
        entries=len(sublist.entries),
        total_elements=max(1, int(sublist.numels.sum())),
        narrow_lists=sum(dtype.itemsize == 2 for dtype in streams.values()),
    )


@functools.lru_cache(maxsize=1024)  # a step in backward has many sublists
def _check_state(sublist: Sublist, metas: tuple[ListMeta, ...]) -> None:
    """The kernels work out where the state is from its parameter's shape alone."""
    for entry, places in zip(sublist.entries.tolist(), sublist.places.tolist(), strict=True):
        for state in formula.STATE:
            column = ADAFACTOR.columns[state.list_name]
            expected = state.shape_for and state.shape_for(torch.Size(metas[0].shapes[entry]))
            if expected is not None and places[column] < 0:
                raise ArgumentError(f"params[{entry}] has no {state.key}")
            if expected is not None:
                check_shape(f"{state.key} of params[{entry}]", metas[column].shapes[places[column]], expected)


def _arguments(sublist: Sublist, options: _Options, context: LaunchContext) -> dict[str, Argument]:
    """Returns all that any of the kernels takes, but for those of its table and its tile."""
    arguments: dict[str, Argument] = {name.upper(): dtype for name, dtype in _dtypes(sublist).items()}
    arguments |= {f"{name.upper()}_AT": column for name, column in ADAFACTOR.columns.items()}
    return arguments | {
        "entries": len(sublist.entries),
        "max_norm": options.max_norm,
        "RMS_AT": ADAFACTOR.columns[formula.RMS.list_name],
        "LISTS": len(ADAFACTOR.roles),
        "PATHS": context.backend.list_paths,
        "SUMS_WEIGHTS": options.sums_weights,
        "STOCHASTIC": options.stochastic,
        "ALL_STOCHASTIC": options.stochastic and not options.nearest,
    }


# Each launch in order, with the kind of piece that it goes over, and the field that numbers its tasks.
_LAUNCHES: tuple[tuple[AnyKernel, Kind | None, Piece | None], ...] = (
    (specs.YS, Kind.TILED, Piece.FIRST_STRIP),
    (specs.XS, Kind.TILED, Piece.FIRST_BAND),
    (specs.TOTALS, Kind.TILED, Piece.FIRST_MATRIX),
    *[(specs.STACKED_STATISTICS, kind, Piece.FIRST_UPDATE) for kind in (Kind.STACKED, Kind.STRIDED)],
    (specs.STEP_SIZES, None, None),
    (specs.UPDATE, Kind.TILED, Piece.FIRST_UPDATE),
    *[(specs.STACKED_UPDATE, kind, Piece.FIRST_UPDATE) for kind in (Kind.STACKED, Kind.STRIDED)],
)


@functools.lru_cache(maxsize=1024)
def _plan(sublist: Sublist, params: ListMeta, options: _Options, context: LaunchContext) -> _Plans:
    configured = {kernel: look_up(kernel, _problem(sublist, options, kernel), context) for kernel in ADAFACTOR.kernels}
    config = {kernel: found.config for kernel, found in configured.items()}
    sizes = tables.TaskSizes(
        strip_lanes=config[specs.YS].block,
        band_rows=config[specs.XS].block_rows,
        update_rows=config[specs.UPDATE].block_rows,
        stacked_lanes=config[specs.STACKED_UPDATE].block,
    )
    layouts = [(params.shapes[entry], params.strides_of(entry)) for entry in sublist.entries.tolist()]
    built = tables.build(layouts, ADAFACTOR.columns, sizes)
    tiled: Mapping[Piece, int] = built.of_kind[Kind.TILED].tasks if Kind.TILED in built.of_kind else {}
    bands, entries = tiled.get(Piece.FIRST_BAND, 0), len(sublist.entries)
    workspace = {"partials": 2 * bands, "means": tiled.get(Piece.FIRST_MATRIX, 0)}
    workspace |= {"terms": 2 * built.terms + 1, "sizes": 2 * entries}

    shared, launches = _arguments(sublist, options, context) | {"bands": bands, "term_count": built.terms}, {}
    for kernel, kind, field in _LAUNCHES:
        rows = config[specs.XS if kernel is specs.TOTALS else kernel].block_rows
        known, tasks = shared | {"ROWS": rows, "LANES": config[kernel].block, "STRIDED": kind is Kind.STRIDED}, entries
        if kind is not None and field is not None:
            if kind not in built.of_kind:
                continue
            table = built.of_kind[kind]
            tasks = table.tasks[field]
            known |= {"count": table.pieces, "search_steps": math.ceil(math.log2(table.pieces)), "tasks": tasks}
        if kernel in (specs.XS, specs.STACKED_STATISTICS) and not options.sums_weights:
            known |= {"PARAMS": None, "COMPENSATIONS": None}
        arguments = {name: known[name] for name in kernel.functions[0].load().arg_names if name in known}
        workspace_bytes = 4 * sum(workspace.values()) if kernel is specs.STEP_SIZES else 0
        launches[kernel, kind] = configured[kernel].plan(arguments, tasks, workspace_bytes)
    return _Plans(built, launches, workspace)


def _options_of(work: Work) -> _Options:
    sums_weights = any(group.values["scale_parameter"] for group in work.groups)
    return _Options(**rounding_switches(work), sums_weights=sums_weights, max_norm=float(work.control.max_norm))


def _plans_for(work: Work) -> _Plans:
    batch = work.batch
    return _plan(batch.sublist, batch.snapshots[0].meta, _options_of(work), context_for(batch.sublist.device))


class _Adafactor(Rule):
    def prepare(self, work: Work) -> AnyKernel:
        sublist = work.batch.sublist
        if not work.control.count_steps:
            raise ArgumentError("Adafactor counts its own steps")
        _check_state(sublist, tuple([found.meta for found in work.batch.snapshots]))
        if shape_log.is_on() and (elements := int(sublist.numels.sum())):
            operands = {name: dtype_name(dtype) for name, dtype in _streams(sublist).items()}
            call = {"op": self.name, "shape": [len(sublist.entries), elements], "operands": operands}
            shape_log.note(call | {"options": _options_of(work).switches})
        if work.batch.has_kernels:
            _plans_for(work)
        return specs.UPDATE

    def launch(self, work: Work, tags: Tags, settings: DeviceSettings) -> Tensor:
        device, plans = work.batch.context.device, _plans_for(work)
        parts = {name: torch.empty(size, dtype=torch.float32, device=device) for name, size in plans.workspace.items()}
        manifest = work.batch.manifest(tags)
        pointers = {"manifest": manifest, "group_floats": settings.floats, "group_integers": settings.integers}
        pointers |= parts | {"first_terms": upload(plans.tables.first_terms, torch.int64, device)}
        for kernel, kind in plans.launches:
            _launch(work, kernel, kind, pointers | work.control.tensors())
        return manifest


@replanning
def _launch(work: Work, kernel: AnyKernel, kind: Kind | None, pointers: Mapping[str, Tensor | None]) -> None:
    """It looks its plan up afresh, since only this launch may start over."""
    plans = _plans_for(work)
    if kind is not None:
        pointers = {
            **pointers,
            "table": upload(plans.tables.of_kind[kind].rows, torch.int64, work.batch.context.device),
        }
    names = kernel.functions[0].load().arg_names
    launch(plans.launches[kernel, kind], *[pointers[name] for name in names if name in pointers])


ADAFACTOR: Rule = _Adafactor(
    name="adafactor",
    state=formula.STATE,
    settings=formula.SETTINGS,
    formula=formula.formula,
    kernel=specs.UPDATE,
    other_kernels=[specs.YS, specs.XS, specs.TOTALS, specs.STACKED_STATISTICS, specs.STEP_SIZES, specs.STACKED_UPDATE],
)
