"""The functional AdamW step."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.checks import FLOATS, check_list, check_tensors
from fused_ops.multi_tensor.layout import check_metas
from fused_ops.multi_tensor.snapshots import meta_of
from fused_ops.optim.adam.rule import ADAM
from fused_ops.optim.groups import Group, check_ranges, group_of, zero_if_rounded_below
from fused_ops.optim.rule import Step
from fused_ops.optim.step import check_steps, take_step
from fused_ops.runtime.registration import constant, is_unobserved, register

Tensors = Sequence[Tensor]


def step_one_group(lists: dict[str, Tensors], group: Group, amsgrad: bool) -> None:
    """Takes a step of Adam on the named lists, with counts that the caller keeps."""
    count = len(lists["params"])
    owners: dict[str, Sequence[int]] = {"max_exp_avg_sqs": list(range(count))} if amsgrad else {}
    zeros = [0] * count
    take_step(Step(rule=ADAM, lists=lists, owners=owners, groups=[group], group_indices=zeros, offsets=zeros))


def name_lists(
    params: Tensors, grads: Tensors, exp_avgs: Tensors, exp_avg_sqs: Tensors, steps: Tensors, maxima: Tensors
) -> dict[str, Tensors]:
    """Returns the lists by the names of Adam's roles."""
    return {
        "params": params,
        "grads": grads,
        "exp_avgs": exp_avgs,
        "exp_avg_sqs": exp_avg_sqs,
        "steps": steps,
        "max_exp_avg_sqs": maxima,
    }


def _checked_group(
    lr: float | Tensor, beta1: float, beta2: float, eps: float, weight_decay: float, maximize: bool
) -> Group:
    lr = zero_if_rounded_below("lr", lr)
    group = group_of(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay, sign=-1 if maximize else 1)
    check_ranges(group, ADAM.settings)
    return group


def _implementation(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    steps: Tensors,
    max_exp_avg_sqs: Tensors,
    lr: float,
    lr_tensor: Tensor | None,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    amsgrad: bool,
    maximize: bool,
) -> None:
    group = _checked_group(lr if lr_tensor is None else lr_tensor, beta1, beta2, eps, weight_decay, maximize)
    step_one_group(name_lists(params, grads, exp_avgs, exp_avg_sqs, steps, max_exp_avg_sqs), group, amsgrad)


def _fake(params: Tensors, grads: Tensors, exp_avgs: Tensors, exp_avg_sqs: Tensors, steps: Tensors, *_: object) -> None:
    lists = name_lists(params, grads, exp_avgs, exp_avg_sqs, steps, [])
    roles = [dataclasses.replace(one, dtypes=FLOATS) for one in ADAM.roles if one.is_elementwise and not one.optional]
    check_metas(roles, [meta_of(lists[role.name]) for role in roles])
    check_steps(steps, len(params))


_OP = register(
    "adamw_step_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, "
    "Tensor[] steps, Tensor(d!)[] max_exp_avg_sqs, float lr, Tensor? lr_tensor, float beta1, float beta2, float eps, "
    "float weight_decay, bool amsgrad, bool maximize) -> ()",
    _implementation,
    _fake,
    uploads=True,
)


def adamw_step_(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    steps: Tensors,
    *,
    lr: float | Tensor,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    max_exp_avg_sqs: Tensors | None = None,
    maximize: bool = False,
) -> None:
    """Takes one AdamW step in place, rounded to nearest.

    Args:
        params: Tensors of any shapes and devices, each float32, float16 or bfloat16.
        grads: One for each parameter, with its shape and device, in any float dtype.
        exp_avgs: The first moments, shaped as `grads`.
        exp_avg_sqs: The second moments, shaped as `grads`.
        steps: For each parameter, a tensor of one element that holds t >= 1, the number of the step being taken. It is
            only read.
        lr: The learning rate: a number, or a tensor of one element.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        eps: Added to the root of the second moment.
        weight_decay: Each parameter is first multiplied by `1 - lr * weight_decay`.
        max_exp_avg_sqs: The maxima of the second moments, shaped as `grads`. If given, the step is AMSGrad's.
        maximize: Step along the gradient, not against it.

    Raises:
        ArgumentError: If the lists do not match, a written tensor overlaps another, or a setting is out of range.
    """
    amsgrad = max_exp_avg_sqs is not None
    lists = name_lists(params, grads, exp_avgs, exp_avg_sqs, steps, [] if max_exp_avg_sqs is None else max_exp_avg_sqs)
    for name, tensors in lists.items():
        check_list(name, tensors)
    check_tensors("params", params)
    group = _checked_group(lr, beta1, beta2, eps, weight_decay, maximize)
    if is_unobserved(itertools.chain(*lists.values())):
        step_one_group(lists, group, amsgrad)
        return
    for name, tensors in lists.items():
        check_tensors(name, tensors)
    lr = group.values["lr"]
    with torch.no_grad():
        if any(isinstance(value, Tensor) for value in (beta1, beta2, eps, weight_decay)):  # the op takes only numbers
            step_one_group(lists, group, amsgrad)
            return
        _OP(
            params,
            grads,
            exp_avgs,
            exp_avg_sqs,
            steps,
            lists["max_exp_avg_sqs"],
            lr=0.0 if isinstance(lr, Tensor) else constant(lr),
            lr_tensor=lr if isinstance(lr, Tensor) else None,
            beta1=constant(beta1),
            beta2=constant(beta2),
            eps=constant(eps),
            weight_decay=constant(weight_decay),
            amsgrad=amsgrad,
            maximize=maximize,
        )
