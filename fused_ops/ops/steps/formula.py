"""A step in plain PyTorch, around a rule's formula, for the `torch` backend. It works in float32, and never waits."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.abi.steps import STEP_LIMIT, STEP_RESTART
from fused_ops.ops.steps.groups import Group, Scheduled, is_on
from fused_ops.ops.steps.records import Control
from fused_ops.ops.steps.rule import Rule


class Decision(NamedTuple):
    skipped: Tensor
    clip: Tensor  # the factor for all the gradients
    grad_norm: Tensor


class NoiseKey(NamedTuple):
    """Holds what a parameter's stochastic rounding depends on, beside the step and the gradient."""

    seed: int
    offset: int


def decide(device: torch.device, control: Control) -> Decision:
    norm = torch.zeros((), dtype=torch.float32, device=device)
    clip = norm + 1
    if control.squares is not None:
        norm = control.squares.reshape(()).sqrt()
        clip = (control.max_norm / (norm + 1e-6)).clamp(max=1)
    skipped = ~norm.isfinite()
    if control.found_inf is not None:
        skipped = skipped | (control.found_inf.reshape(()) != 0)
    return Decision(skipped=skipped, clip=clip, grad_norm=norm)


def gradient_factor(number: int, group: Group, control: Control, decision: Decision) -> Tensor:
    factor = decision.clip * group.values["sign"]
    if control.grad_scale is not None:
        factor = factor / control.grad_scale.reshape(())
    if control.tensor_norms is not None:
        norm = control.tensor_norms[number] * decision.clip
        factor = factor * (group.values["max_tensor_norm"] / (norm + 1e-6)).clamp(max=1)
    return factor


def _scramble(bits: Tensor) -> Tensor:
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x7FEB352D
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * -0x7B935975
    return bits ^ ((bits >> 16) & 0xFFFF)


def _random_bits(param: Tensor, grad: Tensor, t: Tensor, noise: NoiseKey) -> Tensor:
    """Returns the kernel's bits, for a dense parameter."""
    key = _scramble(torch.full((), noise.seed, dtype=torch.int32, device=param.device))
    key = _scramble(key + t.int())
    elements = torch.arange(noise.offset, noise.offset + param.numel(), device=param.device).int()
    count = (key + elements * -0x61C88647).as_strided(param.shape, param.stride()) + grad.float().view(torch.int32)
    return count * count + _scramble(key)


def _rounded(value: Tensor, dtype: torch.dtype, noise: Tensor | None) -> Tensor:
    if noise is not None and dtype == torch.bfloat16:
        bits = (value.view(torch.int32) + (noise & 0xFFFF)) & -0x10000
        value = torch.where(value.isnan(), value, bits.view(torch.float32))
    return value.to(dtype)


def rate_of(decay: Scheduled, like: Tensor) -> Tensor:
    """Returns 1 - decay, formed in double precision if the decay is a number."""
    return 1 - decay if isinstance(decay, Tensor) else torch.full_like(like, 1 - decay)


def step_(
    rule: Rule,
    tensors: Mapping[str, Tensor],
    group: Group,
    factor: Tensor,
    skipped: Tensor,
    key: NoiseKey,
    counts: bool,
) -> None:
    """Steps one parameter, whose tensors are named by their lists. `factor` multiplies its gradient."""
    param, grad, step = tensors["params"], tensors["grads"], tensors["steps"]
    ema, compensation = tensors.get("emas"), tensors.get("compensations")
    t = step.float().reshape(()) + int(counts)
    bits = functools.cache(lambda: _random_bits(param, grad, t, key))

    def store(tensor: Tensor, value: Tensor, stochastic: bool = False) -> None:
        noise = bits() >> 16 if stochastic and tensor.dtype == torch.bfloat16 else None
        tensor.copy_(torch.where(skipped, tensor, _rounded(value.view(tensor.shape), tensor.dtype, noise)))

    p = param.float() if compensation is None else param.float() + compensation.float()
    g = grad.float() * factor
    if is_on(group.values["l2"]):
        g = g + group.values["l2"] * p
    state = rule.read_state(tensors)
    p = rule.formula(p, g, state, group.values, t)

    if compensation is not None:
        store(compensation, torch.where(p.isfinite(), p - p.to(param.dtype).float(), 0), group.stochastic)
    store(param, p, group.stochastic and compensation is None)
    floats = {one.list_name: state[one.key] for one in rule.state if one.key in state}
    for name, value in (rule.coded_state(tensors, state, group, bits) or floats).items():
        store(tensors[name], value, group.stochastic)
    if ema is not None:
        store(ema, ema + rate_of(group.values["ema_decay"], t) * (param.float() - ema))
    if counts:
        step.add_(~skipped)
        if step.dtype == torch.float32:
            step.copy_(torch.where(~skipped & (step >= STEP_LIMIT), STEP_RESTART, step))
