"""Clipping, EMA, rounding and state dtypes."""

import copy

import pytest
import torch
from fused_ops_autotune.cases.adam import adam_variants
from fused_ops_autotune.cases.catalog import build
from support import DEVICE, FLOATS, assert_accurate, assert_near, exact, randn, tensor

import fused_ops
from fused_ops.optim import AdamW


def with_gradient(value, grad=None):
    value.grad = torch.randn_like(value) if grad is None else torch.full_like(value, grad)
    return value


def ones(size, grad=1.0):
    return with_gradient(torch.ones(size, dtype=torch.bfloat16, device=DEVICE), grad)


@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("case", adam_variants("small", [(3000,), (0,), (7, 3)]), ids=str)
def test_accuracy_standard(case):
    verdicts = build(case, DEVICE).verdicts()
    assert all(verdict.passed for verdict in verdicts), verdicts


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("limit", [0.5, 1e4, float("inf")])
def test_clipping_covers_all_groups_and_dtypes(limit):
    params = [with_gradient(randn(size, dtype=dtype)) for size, dtype in zip((70000, 100, 33), FLOATS, strict=True)]
    grads, wide = [param.grad.clone() for param in params], [exact(param) for param in params]
    for twin, grad in zip(wide, grads, strict=True):
        twin.grad = exact(grad)
    optimizer = AdamW([{"params": [param]} for param in params], max_grad_norm=limit, state_dtype=torch.float32)
    optimizer.step()
    assert_accurate(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(wide, limit))
    for param, twin, grad in zip(params, wide, grads, strict=True):
        assert_accurate(optimizer.state[param]["exp_avg"], 0.1 * twin.grad)
        assert torch.equal(param.grad, grad)
    assert not optimizer.step_skipped


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_norm_skips_the_whole_step(bad):
    params = [with_gradient(randn(50, dtype=dtype)) for dtype in FLOATS]
    optimizer = AdamW(params, max_grad_norm=1.0, ema_decay=0.5, rounding="kahan")
    optimizer.step()
    before, first_norm = copy.deepcopy((params, optimizer.state_dict()["state"])), optimizer.grad_norm
    params[1].grad[7] = bad
    optimizer.step()
    torch.testing.assert_close((params, optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert (optimizer.step_skipped.item(), optimizer.grad_norm.isfinite().item()) == (True, False)
    assert first_norm.isfinite()


@pytest.mark.emulated
@pytest.mark.parametrize("eps", [0.0, 1e-30])
def test_a_subnormal_second_moment_has_its_true_root_under_a_tiny_eps(eps):
    """A GPU's approximate root would be zero, and the step huge. A first step moves by the learning rate."""
    param = ones(64, grad=2.0**-62)
    AdamW([param], lr=0.25, eps=eps, weight_decay=0, state_dtype=torch.float32, rounding="nearest").step()
    assert param.tolist() == [0.75] * 64


def test_the_norms_total_is_not_tunable_and_has_one_limit():
    with pytest.raises(fused_ops.ArgumentError, match="not a kernel with a block config"):
        fused_ops.use_config("total_squares", programs_per_core=1).__enter__()
    with pytest.raises(fused_ops.ArgumentError, match="expected one value"):
        AdamW([{"params": [ones(2)], "max_grad_norm": 1.0}, {"params": [ones(2)]}]).step()


@pytest.mark.emulated
def test_groups_with_different_options_share_launches_and_keep_their_own():
    options = [{"ema_decay": 0.5}, {"amsgrad": True, "rounding": "nearest"}, {"rounding": "kahan"}, {"seed": 4}]
    params = [with_gradient(randn(500, dtype=torch.bfloat16)) for _ in options]
    start = copy.deepcopy(params)
    with fused_ops.record_launches() as launches:
        AdamW([{"params": [p], **own} for p, own in zip(params, options, strict=True)], max_grad_norm=1e9).step()
    assert [launch.kernel for launch in launches] == ["chunk_squares", "total_squares", "adam_update", "count_steps"]
    for index, own in enumerate(options):
        alone = copy.deepcopy(start)
        AdamW(alone, **own).step()
        assert torch.equal(params[index], alone[index])


@pytest.mark.emulated
def test_ema():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(DEVICE, torch.bfloat16)
    groups = [{"params": model[0].parameters(), "ema_decay": 0.75}, {"params": model[1].parameters()}]
    optimizer, average = AdamW(groups, lr=0.1), exact(model[0].weight)
    assert all(a is b for a, b in zip(optimizer.ema_parameters(), model.parameters(), strict=True))
    assert not optimizer.state
    for decay in (0.75, 0.5, tensor(0.25)):
        optimizer.param_groups[0]["ema_decay"] = decay
        list(map(with_gradient, model.parameters()))
        optimizer.step()
        average = average.lerp(exact(model[0].weight), 1 - float(decay))
    averages = list(optimizer.ema_parameters())
    assert_accurate(averages[0], average)
    assert averages[2] is model[1].weight

    trained, sampler = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    sampler.load_state_dict(optimizer.ema_state_dict(model))
    assert not torch.equal(sampler[0].weight, model[0].weight)
    with optimizer.swap_ema():
        torch.testing.assert_close(model.state_dict(), sampler.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="inside swap_ema"), optimizer.swap_ema():
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)


def test_bfloat16_training_does_not_stall():
    """The cases are rows of one optimizer, so that a thousand interpreted steps are paid for once."""
    groups = {
        "auto": {},
        "kahan": {"rounding": "kahan"},
        "nearest": {"rounding": "nearest"},
        "tiny kahan": {"rounding": "kahan", "lr": 1e-6},
    }
    params = {name: ones(2048) for name in groups}
    optimizer = AdamW([{"params": [params[name]], **own} for name, own in groups.items()], lr=1e-4, weight_decay=0)
    for _ in range(1000):
        optimizer.step()
    means = {name: (p.float().mean(), optimizer.state[p]["exp_avg_sq"].float().mean()) for name, p in params.items()}
    for name in ("auto", "kahan"):
        assert_near(torch.stack(means[name]), [0.900, 0.632], 2e-3)
    assert_near(torch.stack(means["nearest"]), [1.0, 0.25], 0)
    tiny = params["tiny kahan"]
    assert_near(1e3 * (1 - (exact(tiny) + exact(optimizer.state[tiny]["compensation"])).mean()), 1.0, 0.01)


def test_bfloat16_second_moment_decays():
    optimizer = AdamW([param := ones(8192, 0.1)], lr=0)
    optimizer.step()
    optimizer.state[param]["exp_avg_sq"].fill_(1)
    for _ in range(100):
        optimizer.step()
    assert_near(optimizer.state[param]["exp_avg_sq"].float().mean(), 0.01 + 0.99 * 0.999**100, 1e-3)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("share", [0.01, 0.3, 0.5, 0.9])
@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_is_unbiased(share, sign):
    param = ones(2**18, sign).mul_(sign)
    AdamW([param], lr=share / 256, weight_decay=0).step()
    assert set((param * sign).tolist()) == {1, 1 - 1 / 256}
    moved = (param.abs() < 1).double()
    noise = (share * (1 - share) / 2**18) ** 0.5
    # Chance passes seven standard deviations less than once in 10**8.
    assert abs(moved.mean() - share) < 7 * noise
    assert abs(torch.corrcoef(torch.stack([moved[1:], moved[:-1]]))[0, 1]) < 7 / 2**9


@pytest.mark.emulated
def test_random_bits_depend_on_seed_step_gradient_and_element_alone():
    def stepped(seed=0, step=0, shift=0):
        params = [with_gradient(ones(5000 + shift)[shift:], gradient) for gradient in (1.0, 2.0)]
        optimizer = AdamW(params, lr=1 / 512, betas=(0.0, 0.0), weight_decay=0, seed=seed)
        for param in params:
            optimizer.state[param]["step"] = tensor(float(step))
        generator = torch.get_rng_state()
        optimizer.step()
        assert torch.equal(generator, torch.get_rng_state())
        return torch.stack(params)

    usual = stepped()
    torch.manual_seed(5)
    with fused_ops.use_config("adam_update", block=256, blocks_per_program=3):
        assert torch.equal(stepped(), usual)
    with fused_ops.use_backend("torch"):
        assert torch.equal(stepped(), usual)
    assert torch.equal(stepped(shift=1), usual)
    for other in (stepped(seed=1), stepped(seed=2**32), stepped(step=1), usual.flip(0)):
        assert 0.45 < (other == usual).double().mean() < 0.55


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_rounding_keeps_nan_and_infinity(rounding):
    param = with_gradient(tensor([float("nan"), float("inf"), -float("inf")] * 50, torch.bfloat16), 0.0)
    before, optimizer = param.clone(), AdamW([param], rounding=rounding)
    optimizer.step()
    optimizer.step()
    torch.testing.assert_close(param, before, equal_nan=True)


def test_swap_inside_autocast_leaves_no_cached_weights():
    model, x = torch.nn.Linear(1, 1, bias=False, device=DEVICE), tensor([1.0])
    torch.nn.init.ones_(model.weight)
    optimizer = AdamW([with_gradient(model.weight, 1.0)], lr=0.5, weight_decay=0, ema_decay=0.5)
    optimizer.step()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        before = model(x).item()
        with optimizer.swap_ema():
            inside = model(x).item()
        assert [before, inside, model(x).item()] == [0.5, 0.75, 0.5]


def test_an_average_survives_a_warm_up_from_zero_and_a_reload():
    optimizer = AdamW([param := with_gradient(tensor([1.0]), 1.0)], lr=0.0, weight_decay=0, ema_decay=0.5)
    for optimizer.param_groups[0]["lr"] in (0.0, 0.5):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert_near(optimizer.state[param]["ema"], [0.75])


@pytest.mark.usefixtures("every_backend")
def test_a_float16_kahan_buffer_keeps_tiny_updates():
    param = with_gradient(torch.ones(2048, dtype=torch.float16, device=DEVICE), 1.0)
    optimizer = AdamW([param], lr=2e-7, weight_decay=0, rounding="kahan")
    optimizer.state[param]["compensation"] = torch.full_like(param, -2e-4, dtype=torch.bfloat16)
    start = exact(param) + exact(optimizer.state[param]["compensation"])
    for _ in range(50):
        optimizer.step()
    moved = start - exact(param) - exact(optimizer.state[param]["compensation"])
    # float32 itself rounds each step of 2e-7 to three of its units at 1, which is 1.8e-7.
    assert_near(1e5 * moved.mean(), 50 * 3 * 2**-24 * 1e5, 0.02)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("start", [2**24 - 3, 2**24, 2**30])
def test_rounding_noise_goes_on_changing_where_float32_cannot_count(start):
    optimizer = AdamW([param := ones(4096)], lr=1 / 1024, betas=(0.0, 0.0), weight_decay=0)
    optimizer.state[param]["step"] = tensor(float(start))
    for _ in range(16):
        optimizer.step()
    # Each step moves a weight with a chance of a quarter, so 1% have stayed. With frozen noise, 75% would.
    assert param.eq(1).float().mean() < 0.05
    assert 2**24 - 2**20 < optimizer.state[param]["step"] < 2**24


def test_accumulating_adam_rounds_stochastically_by_default():
    params = [ones(8192) for _ in range(3)]
    groups = [{"params": params[:2]}, {"params": params[2:], "rounding": "nearest"}]
    optimizer = fused_ops.optim.AccumulatingAdam(groups)
    for _ in range(30):
        list(map(with_gradient, params, [1.0, 2.0, 1.0]))
        optimizer.step()
    assert_near(torch.stack(params).float().mean(1), [0.97, 0.97, 1.0], 1e-3)
    assert not torch.equal(params[0], params[1])


def test_the_noise_does_not_depend_on_a_parameters_place():
    grads = [randn(4096, dtype=torch.bfloat16) for _ in range(3)]

    def stepped(*lists):
        params = [ones(4096) for _ in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.abs() + 1
        for places in lists:
            AdamW([params[place] for place in places], lr=1 / 512, weight_decay=0).step()
        return torch.stack(params)

    together = stepped([0, 1, 2])
    assert torch.equal(stepped([2, 0, 1]), together)
    assert torch.equal(stepped([0], [1], [2]), together)
    assert 0.43 < (together[0] == together[1]).double().mean() < 0.57


def test_a_limit_of_zero_clips_nothing():
    optimizer = AdamW([param := with_gradient(tensor([1.0]), 8.0)], lr=0.25, weight_decay=0, max_grad_norm=0)
    optimizer.step()
    assert_near(optimizer.state[param]["exp_avg"], [0.8])
    assert optimizer.grad_norm is None
    with optimizer.step_in_backward():
        pass
    assert_near(param, [0.5])


def test_raw_weights_never_pass_for_averages():
    model = torch.nn.Linear(2, 2, device=DEVICE)
    without, optimizer = AdamW(model.parameters()), AdamW(model.parameters(), ema_decay=0.5)
    model(randn(2)).sum().backward()
    optimizer.step()
    for call in (without.ema_parameters, without.swap_ema().__enter__, lambda: without.ema_state_dict(model)):
        with pytest.raises(fused_ops.ArgumentError, match="ema_decay"):
            call()
    with pytest.raises(fused_ops.ArgumentError, match="not a copy"):
        optimizer.ema_state_dict(copy.deepcopy(model))
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"].clone()))
    with pytest.raises(fused_ops.ArgumentError, match="not a copy"):
        optimizer.ema_state_dict(model)
