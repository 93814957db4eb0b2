"""A step in plain PyTorch, around a rule's formula, for the `torch` backend. It works in float32, and never waits."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from fused_ops.multi_tensor.engine import Batch
from fused_ops.optim.groups import Group, Scheduled, folded_seed, is_on
from fused_ops.optim.rule import STEP_LIMIT, STEP_RESTART, Step


def _scramble(bits: Tensor) -> Tensor:
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x7FEB352D
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * -0x7B935975
    return bits ^ ((bits >> 16) & 0xFFFF)


def _random_bits(param: Tensor, grad: Tensor, t: Tensor, seed: int, offset: int) -> Tensor:
    """Returns the kernel's bits, for a dense parameter."""
    key = _scramble(torch.full((), seed, dtype=torch.int32, device=param.device))
    key = _scramble(key + t.int())
    elements = torch.arange(offset, offset + param.numel(), device=param.device).int()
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


def _decide(step: Step, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the norm of all the gradients, the factor that clips them, and whether the step is skipped."""
    norm = torch.zeros((), dtype=torch.float32, device=device)
    clip = norm + 1
    if step.squares is not None:
        norm = step.squares.reshape(()).sqrt()
        clip = (step.max_norm / (norm + 1e-6)).clamp(max=1)
    skipped = ~norm.isfinite()
    if step.found_inf is not None:
        skipped = skipped | (step.found_inf.reshape(()) != 0)
    return norm, clip, skipped


def _gradient_factor(step: Step, entry: int, group: Group, clip: Tensor) -> Tensor:
    """Returns what unscales the entry's gradient, clips it, and turns it round to maximize."""
    factor = clip * group.values["sign"]
    if step.grad_scale is not None:
        factor = factor / step.grad_scale.reshape(())
    if step.tensor_norms is not None:
        norm = step.tensor_norms[entry] * clip
        factor = factor * (group.values["max_tensor_norm"] / (norm + 1e-6)).clamp(max=1)
    return factor


def _step_entry(step: Step, entry: int, tensors: Mapping[str, Tensor], clip: Tensor, skipped: Tensor) -> None:
    """Steps one parameter, whose tensors are named by their lists."""
    rule, group = step.rule, step.groups[step.group_indices[entry]]
    param, grad, count = tensors["params"], tensors["grads"], tensors["steps"]
    ema, compensation = tensors.get("emas"), tensors.get("compensations")
    t = count.float().reshape(()) + int(step.count_steps)
    bits = functools.cache(lambda: _random_bits(param, grad, t, folded_seed(group.seed), step.offsets[entry]))

    def store(tensor: Tensor, value: Tensor, stochastic: bool = False) -> None:
        noise = bits() >> 16 if stochastic and tensor.dtype == torch.bfloat16 else None
        tensor.copy_(torch.where(skipped, tensor, _rounded(value.view(tensor.shape), tensor.dtype, noise)))

    p = param.float() if compensation is None else param.float() + compensation.float()
    g = grad.float() * _gradient_factor(step, entry, group, clip)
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
    if step.count_steps:
        count.add_(~skipped)
        if count.dtype == torch.float32:
            count.copy_(torch.where(~skipped & (count >= STEP_LIMIT), STEP_RESTART, count))


def step_in_torch(step: Step, batch: Batch) -> None:
    """Steps the batch's entries, and fills in the step's `skipped` and `grad_norm`."""
    norm, clip, skipped = _decide(step, batch.context.device)
    for entry, tensors in batch.entries():
        _step_entry(step, entry, tensors, clip, skipped)
    if step.skipped is not None:
        step.skipped.copy_(skipped)
    if step.grad_norm is not None:
        step.grad_norm.copy_(norm)
