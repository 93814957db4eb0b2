"""The functional AdamW step."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.checks import check_list, check_tensors
from fused_ops.multi_tensor.layout import check_metas
from fused_ops.multi_tensor.snapshots import meta_of
from fused_ops.ops.adam.counts import check_steps
from fused_ops.ops.adam.groups import Group, check_ranges, zero_if_rounded_below
from fused_ops.ops.adam.step import ROLES, Control, Entries, Lists, Report, adam_step_
from fused_ops.ops.registration import is_unobserved, register

Tensors = Sequence[Tensor]


def step_one_group(lists: Lists, group: Group, amsgrad: bool) -> None:
    everyone = list(range(len(lists.params)))
    zeros = [0] * len(everyone)
    adam_step_(lists, Entries(zeros, everyone, zeros, everyone if amsgrad else ()), [group], Control(), Report())


def _implementation(*arguments: Any) -> None:
    *lists, lr, lr_tensor, beta1, beta2, eps, weight_decay, amsgrad, maximize = arguments
    lr = zero_if_rounded_below("lr", lr if lr_tensor is None else lr_tensor)
    group = Group(lr, beta1, beta2, 0.0, eps, weight_decay, maximize=maximize)
    check_ranges(group)
    step_one_group(Lists(*lists), group, amsgrad)


def _fake(*arguments: Any) -> None:
    check_metas(ROLES[False][:4], [meta_of(tensors) for tensors in arguments[:4]], (None,) * 4)
    check_steps(arguments[4], len(arguments[0]))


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
    """One AdamW step in place, rounded to nearest. It is AMSGrad if `max_exp_avg_sqs` is given.

    `steps[i]` is a one-element tensor that holds t >= 1, the number of the step being taken. It is only read.
    """
    amsgrad = max_exp_avg_sqs is not None
    lists = (params, grads, exp_avgs, exp_avg_sqs, steps, [] if max_exp_avg_sqs is None else max_exp_avg_sqs)
    for name, tensors in zip(Lists._fields, lists, strict=False):
        check_list(name, tensors)
    check_tensors("params", params)
    lr = zero_if_rounded_below("lr", lr)
    group = Group(lr, beta1, beta2, 0.0, eps, weight_decay, maximize=maximize)
    check_ranges(group)
    if is_unobserved(itertools.chain(*lists)):
        step_one_group(Lists(*lists), group, amsgrad)
        return
    for name, tensors in zip(Lists._fields, lists, strict=False):
        check_tensors(name, tensors)
    if any(isinstance(value, Tensor) for value in (beta1, beta2, eps, weight_decay)):  # the op takes them as numbers
        with torch.no_grad():
            step_one_group(Lists(*lists), group, amsgrad)
        return
    rates = (0.0, lr) if isinstance(lr, Tensor) else (lr, None)
    with torch.no_grad():
        _OP(*lists, *rates, beta1, beta2, eps, weight_decay, amsgrad, maximize)
