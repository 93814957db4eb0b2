"""One step of a rule, over all its parameters."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.abi.steps import Tag
from fused_ops.backends.base import Traffic
from fused_ops.checks import check_dtype, check_shape
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.batch import Batch
from fused_ops.multi_tensor.specs import ListProblem
from fused_ops.ops.steps import formula
from fused_ops.ops.steps.counts import steps_beside
from fused_ops.ops.steps.groups import Group, folded_seed, for_device, on_device, tensor_settings
from fused_ops.ops.steps.records import Control, Entries, Lists, Report
from fused_ops.ops.steps.rule import Rule, Work
from fused_ops.ops.steps.specs import COUNT_STEPS
from fused_ops.runtime import memory
from fused_ops.runtime.launch import announce_torch, launch
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext, Plan


def scalars_of(groups: Sequence[Group], control: Control) -> list[tuple[str, Tensor]]:
    """Returns the tensors that a step reads beside its lists."""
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


def _norms_on(device: torch.device, norms: Tensor | None, count: int) -> Tensor | None:
    if norms is None:
        return None
    check_shape("tensor_norms", norms.shape, [count])
    check_dtype("tensor_norms", norms.dtype, [torch.float32])
    return memory.readable("tensor_norms", norms).to(device).contiguous()


def _work(batch: Batch, groups: Sequence[Group], control: Control) -> Work:
    device = batch.context.device
    local = control._replace(
        squares=memory.scalar_on(device, "squares", control.squares),
        tensor_norms=_norms_on(device, control.tensor_norms, len(batch.lists[0])),
        grad_scale=memory.scalar_on(device, "grad_scale", control.grad_scale),
        found_inf=memory.scalar_on(device, "found_inf", control.found_inf),
    )
    return Work(batch, [for_device(group, device) for group in groups], local)


@functools.lru_cache(maxsize=64)
def _plan_count(rule: Rule, entries: int, dtype: torch.dtype, context: LaunchContext) -> Plan:
    problem = ListProblem(variant="", per_element=Traffic(read=0, written=0), entries=entries, total_elements=entries)
    arguments = {"entries": entries, "STEPS": dtype, "STEPS_AT": rule.columns["steps"], "LISTS": len(rule.roles)}
    return look_up(COUNT_STEPS, problem, context).plan(arguments, entries)  # type: ignore[arg-type]


def _run_kernels(rule: Rule, work: Work, entries: Entries, report: Report) -> None:
    batch, control = work.batch, work.control
    tags: dict[int, tuple[int, ...]] = {Tag.GROUP: tuple(entries.groups), Tag.OFFSET: tuple(entries.offsets)}
    if control.tensor_norms is not None:
        tags[Tag.NUMBER] = tuple(range(len(entries.groups)))
    manifest = rule.launch(work, tags, on_device(work.groups, rule.settings, batch.context.device))
    if control.count_steps:
        skipped = None if report.skipped is None else report.skipped.view(torch.int8)
        plan = _plan_count(rule, len(batch.sublist.entries), batch.dtypes["steps"], batch.context)
        launch(plan, manifest, control.squares, control.found_inf, report.grad_norm, skipped)


def _run_torch(rule: Rule, work: Work, entries: Entries, report: Report) -> None:
    decision = formula.decide(work.batch.context.device, work.control)
    for entry, tensors in work.batch.entries():
        group = work.groups[entries.groups[entry]]
        key = formula.NoiseKey(seed=folded_seed(group.seed), offset=entries.offsets[entry])
        factor = formula.gradient_factor(entry, group, work.control, decision)
        formula.step_(rule, tensors, group, factor, decision.skipped, key, work.control.count_steps)
    if report.skipped is not None:
        report.skipped.copy_(decision.skipped)
    if report.grad_norm is not None:
        report.grad_norm.copy_(decision.grad_norm)


def run(rule: Rule, lists: Lists, entries: Entries, groups: Sequence[Group], control: Control, report: Report) -> None:
    _check_entries(entries, len(lists["params"]), len(groups))
    also_read = scalars_of(groups, control)
    for name, tensor in also_read:
        memory.check(name, tensor)
    if not control.count_steps:
        lists = {**lists, "steps": steps_beside(lists["params"], lists["steps"])}
    roles = rule.counting_roles if control.count_steps else rule.roles
    with engine.batches(roles, [lists.get(role.name, ()) for role in roles], entries.owners, also_read) as batches:
        works = [_work(batch, groups, control) for batch in batches]
        kernels = [rule.prepare(work) for work in works]
        if batches:
            _check_report(report, batches[0].context.device)
        for work, kernel in zip(works, kernels, strict=True):
            if work.batch.has_kernels:
                _run_kernels(rule, work, entries, report)
            elif announce_torch(kernel):
                _run_torch(rule, work, entries, report)
            report = Report()  # the first batch has filled it in
