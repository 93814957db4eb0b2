"""The backends against each other, over the optimizers' options."""

import copy
import itertools

import pytest
import torch
from support import DEVICE, FLOATS

import fused_ops
from fused_ops.optim import AccumulatingAdam, Adam

SWITCHES = {"amsgrad": True, "maximize": True, "decoupled_weight_decay": True, "ema_decay": 0.9}
# Groups share a launch, so one compilation covers all their combinations.
GROUPS = [
    {"rounding": rounding, "seed": size} | {name: SWITCHES[name] for name in names}
    for rounding in ("nearest", "stochastic", "kahan")
    for size in range(len(SWITCHES) + 1)
    for names in itertools.combinations(SWITCHES, size)
]


def gradients(params):
    generator = torch.Generator().manual_seed(1)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param)


def stepped(optimizer, backend, device):
    """Returns a copy's tensors after one more step, on that backend."""
    optimizer = copy.deepcopy(optimizer)
    params = [group["params"][0] for group in optimizer.param_groups]
    for param in params:
        param.data = param.to(device)
        optimizer.state[param] = {name: value.to(device) for name, value in optimizer.state[param].items()}
    gradients(params)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0, device=device), torch.tensor(0.0, device=device)
    with fused_ops.use_backend(backend), fused_ops.record_launches() as launches:
        optimizer.step()
    assert {launch.backend for launch in launches} == {backend}
    return [{"param": param} | optimizer.state[param] for param in params]


def assert_agree(optimizer):
    cpu, default = torch.device("cpu"), fused_ops.runtime.scope.context_for(DEVICE).backend.name
    params = [group["params"][0] for group in optimizer.param_groups]
    gradients(params)
    with fused_ops.use_backend("torch"):
        optimizer.step()
    expected = stepped(optimizer, "torch", cpu)
    for backend, device in [("interpreter", cpu), (default, DEVICE)]:
        for group, got, wanted in zip(
            optimizer.param_groups, stepped(optimizer, backend, device), expected, strict=True
        ):
            assert got.keys() == wanted.keys()
            for name in got:
                # float32's own error now and then tips a rounding. Other noise would tip a third of them.
                close = torch.isclose(got[name].cpu().float(), wanted[name].float(), rtol=2e-6, atol=1e-7)
                least = 1.0 if got[name].dtype == torch.float32 and name != "ema" else 0.95
                assert close.float().mean() >= least, (backend, name, group | {"params": ()})


def weights(dtype):
    return [(torch.randn(256) / 4).to(dtype)]


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("state_dtype", "limit"), [(None, None), (torch.float32, 1.0), (torch.bfloat16, 1.0)], ids=str)
def test_adam(dtype, state_dtype, limit):
    groups = [{"params": weights(dtype), **options} for options in GROUPS]
    assert_agree(Adam(groups, 0.01, eps=1e-3, weight_decay=0.1, state_dtype=state_dtype, max_grad_norm=limit))


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_accumulating_adam(dtype):
    choices = itertools.product(("all", "upper", "lower"), ("nearest", "stochastic"))
    assert_agree(AccumulatingAdam([{"params": weights(dtype), "rows": r, "rounding": how} for r, how in choices], 0.01))
