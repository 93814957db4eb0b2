"""Takes one step of any rule: directly, or through one torch.library op where a tracer or a mode must see it."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_ops.backends.base import Traffic
from fused_ops.checks import check_dtype, check_shape, check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.configs import ListProblem
from fused_ops.multi_tensor.engine import Batch
from fused_ops.multi_tensor.upload import refuse_capture, upload
from fused_ops.optim.configs import COUNT_STEPS
from fused_ops.optim.formula import step_in_torch
from fused_ops.optim.groups import Group, for_device, tensor_settings
from fused_ops.optim.rule import RULES, STEP_DTYPES, Rule, Step
from fused_ops.runtime import memory
from fused_ops.runtime.launch import announce_torch, launch
from fused_ops.runtime.lookup import look_up
from fused_ops.runtime.plans import LaunchContext, Plan
from fused_ops.runtime.recognition import once_for_metadata
from fused_ops.runtime.registration import constant, is_unobserved, register


def check_steps(steps: Sequence[Tensor], count: int) -> None:
    if len(steps) != count:
        raise ArgumentError(f"steps has {len(steps)} tensors; expected {count}")
    _check_each_step(steps)


@once_for_metadata
def _check_each_step(steps: Sequence[Tensor]) -> None:
    for index, step in enumerate(steps):
        name = f"steps[{index}]"
        check_tensor(name, step)
        check_dtype(name, step.dtype, (*STEP_DTYPES, torch.float64, torch.int32))
        if step.numel() != 1:
            raise ArgumentError(f"{name} has shape {list(step.shape)}; expected one element")


def _steps_beside(params: Sequence[Tensor], steps: Sequence[Tensor]) -> list[Tensor]:
    """Puts a caller's counts on their parameters' devices, in dtypes that the kernel reads."""
    check_steps(steps, len(params))
    placed = list(steps)
    to_upload: dict[torch.device, dict[int, float]] = {}
    for index, step in enumerate(steps):
        device = params[index].device
        if step.device != device or step.dtype not in STEP_DTYPES:
            readable = memory.readable(f"steps[{index}]", step)
            if readable.is_cpu:
                to_upload.setdefault(device, {})[index] = readable.item()
            else:
                placed[index] = readable.detach().to(device, torch.float32)
    for device, values in to_upload.items():
        refuse_capture(f"steps[{next(iter(values))}]", device)
        uploaded = upload(np.array(list(values.values()), np.float32).tobytes(), torch.float32, device)
        for index, step in zip(values, uploaded.unbind(), strict=True):
            placed[index] = step
    return placed


def _check_counts(steps: Sequence[Tensor]) -> None:
    """Checks those of a caller's counts that are on the CPU. They must have passed `memory.check`."""
    for index, step in enumerate(steps):
        if step.is_cpu and not (t := step.item()) >= 1:
            raise ArgumentError(f"steps[{index}] is {t}; expected 1 or more, the number of the step being taken")


def _scalars_of(step: Step) -> list[tuple[str, Tensor]]:
    """Returns the tensors that a step reads beside its lists, with their names."""
    scalars = tensor_settings(step.groups)
    for name, tensor in step.controls().items():
        if tensor is not None:
            scalars.append((name, tensor))
    return scalars


def _check_entries(step: Step) -> None:
    """Checks the integers that become offsets on the device."""
    params, groups = len(step.lists["params"]), len(step.groups)
    has_all = len(step.group_indices) == len(step.offsets) == params
    if not has_all or not set(range(groups)).issuperset(step.group_indices):
        raise ArgumentError(f"expected a group below {groups} and an offset for each of {params} params")


def _check_result(name: str, tensor: Tensor | None, dtype: torch.dtype, device: torch.device) -> None:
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


def _for_batch(step: Step, device: torch.device, is_first: bool) -> Step:
    """Returns the step with its settings and controls on the device. Only the first batch fills in the results."""
    return dataclasses.replace(
        step,
        squares=memory.scalar_on(device, "squares", step.squares),
        tensor_norms=_norms_on(device, step.tensor_norms, len(step.offsets)),
        grad_scale=memory.scalar_on(device, "grad_scale", step.grad_scale),
        found_inf=memory.scalar_on(device, "found_inf", step.found_inf),
        groups=[for_device(group, device) for group in step.groups],
        skipped=step.skipped if is_first else None,
        grad_norm=step.grad_norm if is_first else None,
    )


@functools.lru_cache(maxsize=64)
def _plan_count(rule: Rule, entries: int, dtype: torch.dtype, context: LaunchContext) -> Plan:
    problem = ListProblem(variant="", per_element=Traffic(read=0, written=0), entries=entries, total_elements=entries)
    arguments = {"entries": entries, "STEPS": dtype, "STEPS_AT": rule.columns["steps"], "LISTS": len(rule.roles)}
    return look_up(COUNT_STEPS, problem, context).plan(arguments, entries)  # type: ignore[arg-type]


def _count(step: Step, batch: Batch, manifest: Tensor) -> None:
    """Launches the kernel that advances the counts, and fills in the step's results."""
    skipped = None if step.skipped is None else step.skipped.view(torch.int8)
    plan = _plan_count(step.rule, len(batch.sublist.entries), batch.sublist.dtypes_by_name["steps"], batch.context)
    launch(plan, manifest, step.squares, step.found_inf, step.grad_norm, skipped)


def _run(step: Step, scalars: Sequence[tuple[str, Tensor]]) -> None:
    """Checks and plans every batch, and only then launches any."""
    _check_entries(step)
    for name, tensor in scalars:
        memory.check(name, tensor)
    rule, roles, lists = step.rule, step.roles, step.lists
    if not step.count_steps:
        lists = {**lists, "steps": _steps_beside(lists["params"], lists["steps"])}
    with engine.Batches(roles, [lists.get(role.name, ()) for role in roles], step.owners, scalars) as batches:
        if not step.count_steps:
            _check_counts(step.lists["steps"])
        is_as_it_stands, prepared = len(batches) == 1 and not scalars, []
        for batch in batches:
            own = step if is_as_it_stands else _for_batch(step, batch.context.device, batch is batches[0])
            prepared.append((own, batch, rule.prepare(own, batch)))
        if batches:
            _check_result("skipped", step.skipped, torch.bool, batches[0].context.device)
            _check_result("grad_norm", step.grad_norm, torch.float32, batches[0].context.device)
        for own, batch, update in prepared:
            if batch.has_kernels:
                manifest = update()
                if step.count_steps:
                    _count(own, batch, manifest)
            elif announce_torch(rule.kernel_for(batch.sublist)):
                step_in_torch(own, batch)


# The op's parameters, with their types. A schema has no nested lists, so a step's lists, their owners and its groups
# are each passed end to end. A setting that is a tensor stands in for its float.
_PARAMETERS = {
    "rule": "str",
    "written": "Tensor(written!)[]",
    "read": "Tensor[]",
    "lengths": "int[]",
    "owners": "int[]",
    "groups": "int[]",
    "offsets": "int[]",
    "group_floats": "float[]",
    "group_tensors": "Tensor?[]",
    "group_integers": "int[]",
    "count_steps": "bool",
    "max_norm": "float",
    "squares": "Tensor?",
    "tensor_norms": "Tensor?",
    "grad_scale": "Tensor?",
    "found_inf": "Tensor?",
    "skipped": "Tensor(skipped!)?",
    "grad_norm": "Tensor(grad_norm!)?",
}


def _as_arguments(step: Step) -> dict[str, Any]:
    """Returns the step as the op's arguments."""
    roles, lists = step.roles, step.lists
    values = [group.values[setting.name] for group in step.groups for setting in step.rule.settings]
    return {
        "rule": step.rule.name,
        "written": [tensor for role in roles if role.written for tensor in lists.get(role.name, ())],
        "read": [tensor for role in roles if not role.written for tensor in lists.get(role.name, ())],
        "lengths": [len(lists.get(role.name, ())) for role in roles],
        "owners": [entry for role in roles if role.optional for entry in step.owners.get(role.name, ())],
        "groups": list(step.group_indices),
        "offsets": list(step.offsets),
        "group_floats": [0.0 if isinstance(value, Tensor) else constant(value) for value in values],
        "group_tensors": [value if isinstance(value, Tensor) else None for value in values],
        "group_integers": [number for group in step.groups for number in (int(group.stochastic), group.seed)],
        "count_steps": step.count_steps,
        "max_norm": constant(step.max_norm),
        **step.controls(),
        "skipped": step.skipped,
        "grad_norm": step.grad_norm,
    }


def _from_arguments(given: dict[str, Any]) -> Step:
    """Returns the step that the op's arguments describe."""
    rule, integers = RULES[given["rule"]], given["group_integers"]
    pairs = zip(given["group_floats"], given["group_tensors"], strict=True)
    values = iter([number if tensor is None else tensor for number, tensor in pairs])
    groups = [
        Group({setting.name: next(values) for setting in rule.settings}, bool(stochastic), seed)
        for stochastic, seed in zip(integers[::2], integers[1::2], strict=True)
    ]
    step = Step(
        rule=rule,
        lists={},
        owners={},
        groups=groups,
        group_indices=given["groups"],
        offsets=given["offsets"],
        count_steps=given["count_steps"],
        max_norm=given["max_norm"],
        squares=given["squares"],
        tensor_norms=given["tensor_norms"],
        grad_scale=given["grad_scale"],
        found_inf=given["found_inf"],
        skipped=given["skipped"],
        grad_norm=given["grad_norm"],
    )
    written, read, owners = iter(given["written"]), iter(given["read"]), iter(given["owners"])
    for role, length in zip(step.roles, given["lengths"], strict=True):
        step.lists[role.name] = list(itertools.islice(written if role.written else read, length))
        if role.optional:
            step.owners[role.name] = list(itertools.islice(owners, length))
    return step


def _implementation(*arguments: Any) -> None:
    step = _from_arguments(dict(zip(_PARAMETERS, arguments, strict=True)))
    _run(step, _scalars_of(step))


_SCHEMA = f"_optimizer_step_({', '.join(f'{kind} {name}' for name, kind in _PARAMETERS.items())}) -> ()"
_OP = register(_SCHEMA, _implementation, lambda *_: None, uploads=True)


def take_step(step: Step) -> None:
    """Updates the step's parameters and state. It checks the tensors, and leaves the settings' ranges to the caller."""
    scalars = _scalars_of(step)
    if is_unobserved(itertools.chain(*step.lists.values(), [tensor for _, tensor in scalars])):
        _run(step, scalars)
        return
    with torch.no_grad():
        _OP(**_as_arguments(step))
