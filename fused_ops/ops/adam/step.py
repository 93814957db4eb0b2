"""The one Adam step under `adamw_step_`, `aclnn.apply_adam_w_v2` and the optimizers."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops import reference
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.batch import Batch, Walk
from fused_ops.multi_tensor.layout import Bucket, Owners, Role
from fused_ops.ops.adam import groups as adam_groups
from fused_ops.ops.adam.counts import STEP_DTYPES, steps_beside
from fused_ops.ops.adam.groups import Group
from fused_ops.ops.list_norms.squares import scalar_on
from fused_ops.ops.registration import is_unobserved, register
from fused_ops.runtime import memory
from fused_ops.runtime.launch import Launch, announce_torch, launch, plan_launch
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.scope import Site
from fused_ops.runtime.tiling import Problem


class Lists(NamedTuple):
    """In the order of `kernels.adam`. The last three hold tensors only for the entries that `Entries` names."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    exp_avgs: Sequence[Tensor]
    exp_avg_sqs: Sequence[Tensor]
    steps: Sequence[Tensor]
    max_exp_avg_sqs: Sequence[Tensor] = ()
    emas: Sequence[Tensor] = ()
    compensations: Sequence[Tensor] = ()


class Entries(NamedTuple):
    groups: Sequence[int]  # each parameter's group
    numbers: Sequence[int]  # its place in the optimizer, and ...
    offsets: Sequence[int]  # ... its first element's place in the unsharded parameter: these seed the rounding
    with_max: Sequence[int] = ()
    with_ema: Sequence[int] = ()
    with_compensation: Sequence[int] = ()


class Control(NamedTuple):
    count_steps: bool = False  # if so, steps hold t - 1 and are advanced. Otherwise they hold t, and are only read
    eps_in_root: bool = False
    max_norm: float = 0.0
    squares: Tensor | None = None  # of the unscaled gradients; given to clip
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None


class Report(NamedTuple):
    """Scalars on the first parameter's device, which a step that counts fills in."""

    skipped: Tensor | None = None
    grad_norm: Tensor | None = None


def _roles(count_steps: bool) -> tuple[Role, ...]:
    return (
        Role("params", written=True),
        Role("grads"),
        Role("exp_avgs", written=True),
        Role("exp_avg_sqs", written=True),
        Role("steps", written=count_steps, dtypes=STEP_DTYPES, scalar=True),
        Role("max_exp_avg_sqs", written=True),
        Role("emas", written=True, dtypes=(torch.float32,)),
        Role("compensations", written=True, dtypes=(torch.bfloat16,)),
    )


ROLES = {count_steps: _roles(count_steps) for count_steps in (False, True)}


@functools.lru_cache(maxsize=64)
def _check_entries(entries: Entries, params: int, groups: int) -> None:
    """These integers become offsets on the device."""
    if any(len(column) != params for column in entries[:3]) or not set(entries.groups) <= set(range(groups)):
        raise ArgumentError(f"expected a group below {groups}, a number and an offset for each of {params} params")
    if any(len(set(owners) & set(range(params))) != len(owners) for owners in entries[3:]):
        raise ArgumentError("optional state must name distinct params")


@functools.lru_cache(maxsize=64)
def _plan_advance(bucket: Bucket, site: Site) -> Launch:
    count = len(bucket.entries)
    problem = Problem("adam_advance", "", (count, count))
    arguments = {"entries": count, "STEPS": bucket.dtypes[Lists._fields.index("steps")], "LISTS": len(Lists._fields)}
    return plan_launch(site, problem, look_up(problem, site), "lists.adam.advance", count, arguments)


def _walk(batch: Batch, groups: Sequence[Group], control: Control) -> Walk:
    dtypes = dict(zip(Lists._fields, batch.bucket.dtypes, strict=True))
    stochastic = any(group.stochastic for group in groups) and torch.bfloat16 in [
        dtype for name, dtype in dtypes.items() if name != "grads"
    ]
    options = {
        "max_norm": float(control.max_norm),
        "STEP_OFFSET": int(control.count_steps),
        "EPS_IN_ROOT": bool(control.eps_in_root),
        "STOCHASTIC": stochastic or dtypes["compensations"] is not None,
        "L2": any(map(adam_groups.has_l2, groups)),
    }
    return Walk("adam_update", "lists.adam.update", tuple(options.items()))


def _run_kernels(
    batch: Batch, walk: Walk, entries: Entries, groups: Sequence[Group], control: Control, report: Report
) -> None:
    tags = tuple(map(tuple, entries[:3]))
    settings = adam_groups.device_tables(groups, batch.site.device)
    table = batch.run(walk, tags, *settings, control.squares, control.grad_scale, control.found_inf)
    if control.count_steps:
        skipped = None if report.skipped is None else report.skipped.view(torch.int8)
        advance = _plan_advance(batch.bucket, batch.site)
        launch(advance, table, control.squares, control.found_inf, report.grad_norm, skipped)


def _run_torch(batch: Batch, entries: Entries, groups: Sequence[Group], control: Control, report: Report) -> None:
    if announce_torch(batch.site, "adam_update"):
        skipped, factor, norm = reference.verdict(batch.site.device, *control[2:])
        for entry, tensors in batch.entries():
            group = groups[entries.groups[entry]]
            stream = adam_groups.folded_seed(group.seed), entries.numbers[entry], entries.offsets[entry]
            reference.adam_step_(tensors, group, stream, skipped, factor, control.count_steps, control.eps_in_root)
        for result, value in zip(report, (skipped, norm), strict=True):
            if result is not None:
                result.copy_(value)


def _check_report(report: Report, device: torch.device) -> None:
    for name, tensor, dtype in zip(Report._fields, report, (torch.bool, torch.float32), strict=True):
        if tensor is not None:
            memory.check(name, tensor, written=True)
            if (tensor.shape, tensor.dtype, tensor.device) != ((), dtype, device) or memory.is_lazy(tensor):
                raise ArgumentError(f"{name} must be a plain {dtype} scalar on {device}")


def _scalars(groups: Sequence[Group], control: Control) -> list[tuple[str, Tensor]]:
    """The tensors that a step reads beside its lists."""
    named = {"squares": control.squares, "grad_scale": control.grad_scale, "found_inf": control.found_inf}
    return adam_groups.tensor_settings(groups) + [(name, t) for name, t in named.items() if t is not None]


def _step(lists: Lists, entries: Entries, groups: Sequence[Group], control: Control, report: Report) -> None:
    entries = Entries(*map(tuple, entries))
    _check_entries(entries, len(lists.params), len(groups))
    owners: Owners = (None,) * 5 + tuple(map(tuple, entries[3:]))
    also_read = _scalars(groups, control)
    for name, tensor in also_read:
        memory.check(name, tensor)
    if not control.count_steps:
        lists = lists._replace(steps=steps_beside(lists.params, lists.steps))
    with engine.batches(ROLES[control.count_steps], lists, owners, also_read) as batches:
        work = []
        for batch in batches:
            device, walk = batch.site.device, _walk(batch, groups, control)
            batch.prepare("adam", walk)
            scalars: Any = {name: scalar_on(device, name, getattr(control, name)) for name in Control._fields[3:]}
            moved = [adam_groups.for_device(group, device) for group in groups]
            work.append((batch, walk, moved, control._replace(**scalars)))
        if batches:
            _check_report(report, batches[0].site.device)
        for batch, walk, moved, local in work:
            if batch.has_kernels:
                _run_kernels(batch, walk, entries, moved, local, report)
            else:
                _run_torch(batch, entries, moved, local, report)
            report = Report()


def _register(name: str, count_steps: bool) -> Any:
    def implementation(*arguments: Any) -> None:
        groups = adam_groups.unflatten(*arguments[14:17])
        control = Control(count_steps, *arguments[17:22])
        _step(Lists(*arguments[:8]), Entries(*arguments[8:14]), groups, control, Report(*arguments[22:]))

    return register(
        f"{name}(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, "
        f"Tensor{'(d!)' * count_steps}[] steps, Tensor(e!)[] max_exp_avg_sqs, Tensor(f!)[] emas, "
        "Tensor(g!)[] compensations, int[] groups, int[] numbers, int[] offsets, int[] with_max, int[] with_ema, "
        "int[] with_compensation, float[] group_floats, Tensor?[] group_tensors, int[] group_integers, "
        "bool eps_in_root, float max_norm, Tensor? squares, Tensor? grad_scale, Tensor? found_inf, "
        "Tensor(h!)? skipped, Tensor(i!)? grad_norm) -> ()",
        implementation,
        lambda *_: None,
        uploads=True,
    )


# One implementation. The schemas differ in whether steps are written.
_OPS = {False: _register("_adam_update_", False), True: _register("_adam_step_", True)}


def adam_step_(lists: Lists, entries: Entries, groups: Sequence[Group], control: Control, report: Report) -> None:
    """Checks no hyperparameter's range: that is the caller's choice."""
    if is_unobserved(itertools.chain(*lists, [tensor for _, tensor in _scalars(groups, control)])):
        _step(lists, entries, groups, control, report)
    else:
        arguments = (*map(list, lists), *map(list, entries), *adam_groups.flatten(groups), *control[1:], *report)
        _OPS[control.count_steps](*arguments)
