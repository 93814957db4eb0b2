"""The Adam kernels' formulas in plain PyTorch, for the `torch` backend. It computes in float32, and never waits."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.abi.adam import SCALE_LISTS, STEP_LIMIT, STEP_RESTART
from fused_ops.ops.adam import moment_codes
from fused_ops.ops.adam.groups import Group
from fused_ops.ops.adam.records import Control


class Verdict(NamedTuple):
    skipped: Tensor
    grad_factor: Tensor  # unscales and clips
    grad_norm: Tensor


class NoiseKey(NamedTuple):
    """What a parameter's stochastic rounding depends on, beside the step and the gradient."""

    seed: int
    offset: int


def verdict_on(device: torch.device, control: Control) -> Verdict:
    norm = torch.zeros((), dtype=torch.float32, device=device)
    factor = norm + 1
    if control.squares is not None:
        norm = control.squares.reshape(()).sqrt()
        factor = (control.max_norm / (norm + 1e-6)).clamp(max=1)
    if control.grad_scale is not None:
        factor = factor / control.grad_scale.reshape(())
    skipped = ~norm.isfinite()
    if control.found_inf is not None:
        skipped = skipped | (control.found_inf.reshape(()) != 0)
    return Verdict(skipped=skipped, grad_factor=factor, grad_norm=norm)


def _scramble(bits: Tensor) -> Tensor:
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x7FEB352D
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * -0x7B935975
    return bits ^ ((bits >> 16) & 0xFFFF)


def _random_bits(param: Tensor, grad: Tensor, t: Tensor, noise: NoiseKey) -> Tensor:
    """The kernel's bits, for a dense parameter."""
    key = _scramble(torch.full((), noise.seed, dtype=torch.int32, device=param.device))
    key = _scramble(key + t.int())
    elements = torch.arange(noise.offset, noise.offset + param.numel(), device=param.device).int()
    count = (key + elements * -0x61C88647).as_strided(param.shape, param.stride()) + grad.float().view(torch.int32)
    return count * count + _scramble(key)


def _remixed(bits: Tensor) -> Tensor:
    return (bits * 0x2C1B3C6D) >> 16


def _rounded(value: Tensor, dtype: torch.dtype, noise: Tensor | None) -> Tensor:
    if noise is not None and dtype == torch.bfloat16:
        bits = (value.view(torch.int32) + (noise & 0xFFFF)) & -0x10000
        value = torch.where(value.isnan(), value, bits.view(torch.float32))
    return value.to(dtype)


def _rate(decay: float | Tensor, like: Tensor) -> Tensor:
    return 1 - decay if isinstance(decay, Tensor) else torch.full_like(like, 1 - decay)


def step_(tensors: Mapping[str, Tensor], group: Group, control: Control, verdict: Verdict, key: NoiseKey) -> None:
    """One parameter, whose tensors are named by their lists."""
    param, grad, step = tensors["params"], tensors["grads"], tensors["steps"]
    exp_avg, exp_avg_sq = tensors["exp_avgs"], tensors["exp_avg_sqs"]
    max_exp_avg_sq, ema, compensation = (tensors.get(name) for name in ("max_exp_avg_sqs", "emas", "compensations"))
    skipped = verdict.skipped

    def store(tensor: Tensor, value: Tensor, noise: Tensor | None = None) -> None:
        tensor.copy_(torch.where(skipped, tensor, _rounded(value, tensor.dtype, noise)))

    t = step.float().reshape(()) + int(control.count_steps)
    rate1, rate2 = _rate(group.beta1, t), _rate(group.beta2, t)
    correction1, correction2 = (-torch.expm1(t * torch.log1p(-rate)) for rate in (rate1, rate2))
    p = param.float() if compensation is None else param.float() + compensation.float()
    g = grad.float() * (-verdict.grad_factor if group.maximize else verdict.grad_factor)
    if group.decoupled:
        p = p * (1 - group.lr * group.weight_decay)
    elif isinstance(group.weight_decay, Tensor) or group.weight_decay:
        g = g + group.weight_decay * p
    coded = None
    if exp_avg.dtype == torch.int8:
        coded = moment_codes.Coded(exp_avg, exp_avg_sq, *[tensors[name] for name in SCALE_LISTS])
    m, v = (exp_avg.float(), exp_avg_sq.float()) if coded is None else moment_codes.decode(coded)
    m = (1 - rate1) * m + rate1 * g
    v = (1 - rate2) * v + rate2 * g * g
    v_max = v if max_exp_avg_sq is None else torch.maximum(max_exp_avg_sq.float(), v)
    if control.eps_in_root:
        root = (v_max / correction2 + group.eps).sqrt()
    else:
        root = v_max.sqrt() / correction2.sqrt() + group.eps
    p = p - group.lr / correction1 * (m / root)

    noise = None
    rounded_tensors = (param, exp_avg, exp_avg_sq, max_exp_avg_sq, compensation)
    if group.stochastic and any(tensor is not None and tensor.dtype == torch.bfloat16 for tensor in rounded_tensors):
        noise = _random_bits(param, grad, t, key) >> 16
    if compensation is None:
        store(param, p, noise)
    else:
        store(compensation, torch.where(p.isfinite(), p - p.to(param.dtype).float(), 0), noise)
        store(param, p)
    if coded is None:
        store(exp_avg, m, noise)
        store(exp_avg_sq, v, noise)
    else:
        bits = _random_bits(param, grad, t, key)
        for tensor, value in zip(coded, moment_codes.encode(m, v, bits >> 16, _remixed(bits), group.eps), strict=True):
            store(tensor, value.view(tensor.shape))
    if max_exp_avg_sq is not None:
        store(max_exp_avg_sq, v_max, noise)
    if ema is not None:
        store(ema, ema + _rate(group.ema_decay, t) * (param.float() - ema))
    if control.count_steps:
        step.add_(~skipped)
        if step.dtype == torch.float32:
            step.copy_(torch.where(~skipped & (step >= STEP_LIMIT), STEP_RESTART, step))
