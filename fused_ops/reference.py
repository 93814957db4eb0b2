"""The kernels' formulas in plain PyTorch: the `torch` backend. Like them it computes in float32, and never waits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.runtime.table_format import STEP_LIMIT, STEP_RESTART


def _wide(tensor: Tensor | None, absent: float) -> Any:
    return absent if tensor is None else tensor.float()


def rows_forward(norm: str | None, eps: float, *operands: Any) -> tuple[Any, Any, Any, Any]:
    """(out, summed, mean, rstd). The operands have x's rank."""
    x, branch, gate, scale, shift, weight, bias = operands
    summed = x if branch is None else (x.float() + _wide(gate, 1) * branch.float()).to(x.dtype)
    unit, mean, rstd = summed.float(), None, None
    if norm == "layer":
        mean = unit.mean(-1, keepdim=True)
        unit = unit - mean
    if norm:
        rstd = torch.rsqrt(unit.square().mean(-1, keepdim=True) + eps)
        unit = unit * rstd
    if weight is not None or bias is not None:
        unit = unit * _wide(weight, 1) + _wide(bias, 0)
    return unit * (1 + _wide(scale, 0)) + _wide(shift, 0), summed, mean, rstd


def rows_backward(norm: str | None, *inputs: Any) -> list[Callable[[], Tensor]]:
    """For each operand, a function that gives its gradient at x's shape, before any summing."""
    d_out, d_summed, x, branch, gate, scale, weight, bias, mean, rstd = inputs
    dy = _wide(d_out, 0)
    unit = (_wide(x, 0) - _wide(mean, 0)) * _wide(rstd, 1)
    d_affine = dy * (1 + _wide(scale, 0))
    dx = d_affine * _wide(weight, 1)
    if norm:
        level = dx.mean(-1, keepdim=True) if norm == "layer" else 0
        dx = (dx - level - unit * (dx * unit).mean(-1, keepdim=True)) * rstd
    dx = dx + _wide(d_summed, 0)
    return [
        lambda: dx,
        lambda: dx * _wide(gate, 1),
        lambda: dx * branch.float(),
        lambda: dy * (unit * _wide(weight, 1) + _wide(bias, 0)),
        lambda: dy,
        lambda: d_affine * unit,
        lambda: d_affine,
    ]


def addcmul(x1: Tensor, x2: Tensor, x3: Tensor, scalar: Tensor) -> Tensor:
    dtype = torch.float32 if x1.is_floating_point() else x1.dtype
    return x1.to(dtype) + scalar.to(dtype) * (x2.to(dtype) * x3.to(dtype))


def sum_of_squares(grads: Sequence[Tensor], grad_scale: Tensor | None, device: torch.device) -> Tensor:
    sums = [(grad.float() / _wide(grad_scale, 1)).square().sum() for grad in grads]
    return torch.stack(sums).sum() if sums else torch.zeros((), dtype=torch.float32, device=device)


def verdict(device: torch.device, max_norm: float, *scalars: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Whether the step is skipped, the factor that unscales and clips the gradients, and their norm."""
    squares, grad_scale, found_inf = (None if scalar is None else scalar.reshape(()) for scalar in scalars)
    zero = torch.zeros((), dtype=torch.float32, device=device)
    norm = zero if squares is None else squares.sqrt()
    factor = zero + 1 if squares is None else (max_norm / (norm + 1e-6)).clamp(max=1)
    return ~norm.isfinite() | (zero + _wide(found_inf, 0) != 0), factor / _wide(grad_scale, 1), norm


def _scramble(bits: Tensor) -> Tensor:
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x7FEB352D
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * -0x7B935975
    return bits ^ ((bits >> 16) & 0xFFFF)


def _random_bits(param: Tensor, t: Tensor, seed: int, number: int, offset: int) -> Tensor:
    """The kernel's bits, for a dense parameter."""
    key = _scramble(torch.full((), seed, dtype=torch.int32, device=param.device))
    key = _scramble(_scramble(key + number) + t.int())
    elements = torch.arange(offset, offset + param.numel(), device=param.device).int()
    return _scramble(key + elements).as_strided(param.shape, param.stride())


def _rounded(value: Tensor, dtype: torch.dtype, noise: Tensor | None) -> Tensor:
    if noise is not None and dtype == torch.bfloat16:
        bits = (value.view(torch.int32) + (noise & 0xFFFF)) & -0x10000
        value = torch.where(value.isnan(), value, bits.view(torch.float32))
    return value.to(dtype)


def _rate(decay: float | Tensor, like: Tensor) -> Tensor:
    return 1 - decay if isinstance(decay, Tensor) else torch.full_like(like, 1 - decay)


def adam_step_(
    tensors: Sequence[Any],
    group: Any,
    stream: tuple[int, int, int],
    skipped: Tensor,
    grad_factor: Tensor,
    count_steps: bool,
    eps_in_root: bool,
) -> None:
    """One parameter. `stream` is the seed, the parameter's number and its first element's, for rounding."""
    param, grad, exp_avg, exp_avg_sq, step, max_exp_avg_sq, ema, compensation = tensors

    def store(tensor: Tensor, value: Tensor, noise: Tensor | None = None) -> None:
        tensor.copy_(torch.where(skipped, tensor, _rounded(value, tensor.dtype, noise)))

    t = step.float().reshape(()) + int(count_steps)
    rate1, rate2 = _rate(group.beta1, t), _rate(group.beta2, t)
    correction1, correction2 = (-torch.expm1(t * torch.log1p(-rate)) for rate in (rate1, rate2))
    p = param.float() + _wide(compensation, 0)
    g = grad.float() * (-grad_factor if group.maximize else grad_factor)
    if group.decoupled:
        p = p * (1 - group.lr * group.weight_decay)
    elif isinstance(group.weight_decay, Tensor) or group.weight_decay:
        g = g + group.weight_decay * p
    m = (1 - rate1) * exp_avg.float() + rate1 * g
    v = (1 - rate2) * exp_avg_sq.float() + rate2 * g * g
    v_max = v if max_exp_avg_sq is None else torch.maximum(max_exp_avg_sq.float(), v)
    root = (v_max / correction2 + group.eps).sqrt() if eps_in_root else v_max.sqrt() / correction2.sqrt() + group.eps
    p = p - group.lr / correction1 * (m / root)

    p_noise = m_noise = v_noise = None
    rounded_tensors = (param, exp_avg, exp_avg_sq, max_exp_avg_sq, compensation)
    if group.stochastic and any(tensor is not None and tensor.dtype == torch.bfloat16 for tensor in rounded_tensors):
        v_noise = _random_bits(param, t, *stream)
        p_noise, m_noise = v_noise >> 16, (v_noise * 0x2C1B3C6D) >> 16
    if compensation is None:
        store(param, p, p_noise)
    else:
        store(compensation, torch.where(p.isfinite(), p - p.to(param.dtype).float(), 0), p_noise)
        store(param, p)
    store(exp_avg, m, m_noise)
    store(exp_avg_sq, v, v_noise)
    if max_exp_avg_sq is not None:
        store(max_exp_avg_sq, v_max, v_noise)
    if ema is not None:
        store(ema, ema + _rate(group.ema_decay, t) * (param.float() - ema))
    if count_steps:
        step.add_(~skipped)
        if step.dtype == torch.float32:
            step.copy_(torch.where(~skipped & (step >= STEP_LIMIT), STEP_RESTART, step))
