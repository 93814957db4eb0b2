"""The one Adam step under `adamw_step_`, `aclnn.apply_adam_w_v2` and the optimizers."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.abi.adam import COLUMNS, ROLES, SCALE_LISTS, Lists, Tag
from fused_ops.abi.roles import Role
from fused_ops.backends.base import Traffic
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.batch import Batch, Walk
from fused_ops.multi_tensor.specs import ListProblem
from fused_ops.ops.adam import formula
from fused_ops.ops.adam.counts import steps_beside
from fused_ops.ops.adam.groups import Group, folded_seed, for_device, has_l2, on_device, tensor_settings
from fused_ops.ops.adam.records import Control, Entries, Report
from fused_ops.ops.adam.specs import ADVANCE, CODED_UPDATE, UPDATE
from fused_ops.runtime import memory
from fused_ops.runtime.launch import announce_torch, launch
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import Plan, Site

_COUNTING_ROLES = tuple(role._replace(written=True) if role.name == "steps" else role for role in ROLES)
_DTYPE_PARAMETERS = tuple(role.name.upper() for role in ROLES)


class _Work(NamedTuple):
    """A batch, with the step's scalars on its device."""

    batch: Batch
    walk: Walk
    groups: Sequence[Group]
    control: Control


def roles_for(count_steps: bool) -> tuple[Role, ...]:
    return _COUNTING_ROLES if count_steps else ROLES


def scalars_of(groups: Sequence[Group], control: Control) -> list[tuple[str, Tensor]]:
    """The tensors that a step reads beside its lists."""
    return tensor_settings(groups) + [(name, t) for name, t in control.tensors().items() if t is not None]


def _check_entries(entries: Entries, params: int, groups: int) -> None:
    """These integers become offsets on the device."""
    has_all = len(entries.groups) == len(entries.offsets) == params
    if not has_all or not set(entries.groups) <= set(range(groups)):
        raise ArgumentError(f"expected a group below {groups} and an offset for each of {params} params")


def _check_report(report: Report, device: torch.device) -> None:
    for name, tensor, dtype in [
        ("skipped", report.skipped, torch.bool),
        ("grad_norm", report.grad_norm, torch.float32),
    ]:
        if tensor is not None:
            memory.check(name, tensor, written=True)
            if (tensor.shape, tensor.dtype, tensor.device) != ((), dtype, device) or memory.is_lazy(tensor):
                raise ArgumentError(f"{name} must be a plain {dtype} scalar on {device}")


def _is_coded(batch: Batch) -> bool:
    """Whether its moments are 8-bit. The kernel would use the address of any scale that an entry lacks."""
    dtypes = batch.dtypes
    are_codes = [dtypes[name] == torch.int8 for name in ("exp_avgs", "exp_avg_sqs")]
    if not any(are_codes) and dtypes.keys().isdisjoint(SCALE_LISTS):
        return False
    has_scales = (batch.bucket.places[:, [COLUMNS[name] for name in SCALE_LISTS]] >= 0).all()
    if not all(are_codes) or not has_scales:
        raise ArgumentError("exp_avgs and exp_avg_sqs must be floats, or both be int8 codes with all their scales")
    if "max_exp_avg_sqs" in dtypes:
        raise ArgumentError("amsgrad is not supported with 8-bit moments")
    return True


def _walk(batch: Batch, groups: Sequence[Group], control: Control) -> Walk:
    dtypes, is_coded = batch.dtypes, _is_coded(batch)
    always_random = is_coded or "compensations" in dtypes
    stores_bfloat16 = any(dtype == torch.bfloat16 for name, dtype in dtypes.items() if name != "grads")
    switches = {
        "eps_in_root": bool(control.eps_in_root),
        "stochastic": always_random or (stores_bfloat16 and any(group.stochastic for group in groups)),
        "l2": any(map(has_l2, groups)),
    }
    # A GPU's approximate root of a subnormal is zero. The true one is under 1.1e-19, which these eps drown.
    has_usual_eps = all(not isinstance(group.eps, Tensor) and group.eps >= 1e-15 for group in groups)
    arguments = {
        "max_norm": float(control.max_norm),
        "STEP_OFFSET": int(control.count_steps),
        "ALL_STOCHASTIC": switches["stochastic"] and (not stores_bfloat16 or all(group.stochastic for group in groups)),
        "APPROXIMATE": dtypes["params"] != torch.float32 and has_usual_eps,
    }
    arguments |= {name.upper(): is_on for name, is_on in switches.items()}
    # Code that can also round to nearest needs more room, so it must not get the other's tile.
    switches["nearest"] = switches["stochastic"] and stores_bfloat16 and not arguments["ALL_STOCHASTIC"]
    return Walk(
        kernel=CODED_UPDATE if is_coded else UPDATE,
        dtype_parameters=_DTYPE_PARAMETERS,
        arguments=tuple(arguments.items()),
        switches=tuple([name for name, is_on in switches.items() if is_on]),
    )


def _prepare(batch: Batch, groups: Sequence[Group], control: Control) -> _Work:
    device, walk = batch.site.device, _walk(batch, groups, control)
    batch.prepare("adam8" if walk.kernel is CODED_UPDATE else "adam", walk)
    local = control._replace(
        squares=memory.scalar_on(device, "squares", control.squares),
        grad_scale=memory.scalar_on(device, "grad_scale", control.grad_scale),
        found_inf=memory.scalar_on(device, "found_inf", control.found_inf),
    )
    return _Work(batch, walk, [for_device(group, device) for group in groups], local)


@functools.lru_cache(maxsize=64)
def _plan_advance(entries: int, dtype: torch.dtype, site: Site) -> Plan:
    problem = ListProblem(variant="", per_element=Traffic(read=0, written=0), entries=entries, total_elements=entries)
    return look_up(ADVANCE, problem, site).plan({"entries": entries, "STEPS": dtype, "LISTS": len(ROLES)}, entries)


def _run_kernels(work: _Work, entries: Entries, report: Report) -> None:
    batch, control = work.batch, work.control
    tags: dict[int, tuple[int, ...]] = {Tag.GROUP: tuple(entries.groups), Tag.OFFSET: tuple(entries.offsets)}
    settings = on_device(work.groups, batch.site.device)
    manifest = batch.run(work.walk, tags, *settings, control.squares, control.grad_scale, control.found_inf)
    if control.count_steps:
        skipped = None if report.skipped is None else report.skipped.view(torch.int8)
        advance = _plan_advance(len(batch.bucket.entries), batch.dtypes["steps"], batch.site)
        launch(advance, manifest, control.squares, control.found_inf, report.grad_norm, skipped)


def _run_torch(work: _Work, entries: Entries, report: Report) -> None:
    verdict = formula.verdict_on(work.batch.site.device, work.control)
    for entry, tensors in work.batch.entries():
        group = work.groups[entries.groups[entry]]
        key = formula.NoiseKey(seed=folded_seed(group.seed), offset=entries.offsets[entry])
        formula.step_(tensors, group, work.control, verdict, key)
    if report.skipped is not None:
        report.skipped.copy_(verdict.skipped)
    if report.grad_norm is not None:
        report.grad_norm.copy_(verdict.grad_norm)


def run(lists: Lists, entries: Entries, groups: Sequence[Group], control: Control, report: Report) -> None:
    _check_entries(entries, len(lists.params), len(groups))
    also_read = scalars_of(groups, control)
    for name, tensor in also_read:
        memory.check(name, tensor)
    if not control.count_steps:
        lists = lists._replace(steps=steps_beside(lists.params, lists.steps))
    with engine.batches(roles_for(control.count_steps), lists, entries.owners, also_read) as batches:
        prepared = [_prepare(batch, groups, control) for batch in batches]
        if batches:
            _check_report(report, batches[0].site.device)
        for work in prepared:
            if work.batch.has_kernels:
                _run_kernels(work, entries, report)
            elif announce_torch(work.walk.kernel):
                _run_torch(work, entries, report)
            report = Report()  # the first batch has filled it in
