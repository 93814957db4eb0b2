import copy

import pytest
import torch
from support import DEVICE, FLOATS, assert_accurate, assert_near, exact, randn, tensor

import fused_ops
from fused_ops.optim import AccumulatingAdam


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("rows", "part"), [("all", slice(5)), ("upper", slice(2)), ("lower", slice(2, 5))])
def test_follows_the_formula(rows, part, dtype):
    param = randn(5, 300, dtype=dtype).requires_grad_()
    optimizer, m, v = AccumulatingAdam([{"params": [param], "rows": rows}], 0.1, eps=0.01, rounding="nearest"), 0, 0
    for t in (1, 2):
        expected, grads = exact(param), [randn(5, 300, dtype=dtype) for _ in range(3)]
        for grad in grads[:2]:
            param.grad = grad
            optimizer.accumulate()
            assert param.grad is None
        param.grad = grads[2]
        optimizer.step()
        total = sum(map(exact, grads))[part]
        m, v = 0.9 * m + 0.1 * total, 0.999 * v + 0.001 * total**2
        expected[part] -= 0.1 * (m / (1 - 0.9**t)) / (v / (1 - 0.999**t) + 0.01).sqrt()
        assert_accurate(param, expected)
        assert_accurate(optimizer.state[param]["exp_avg"], m)
        assert param.grad is None
        assert set(optimizer.state[param]) == {"exp_avg", "exp_avg_sq"}


@pytest.mark.emulated
def test_one_counter_serves_all_tensors():
    early, late = tensor([0.0]), tensor([0.0])
    optimizer = AccumulatingAdam([early, late], lr=1.0, betas=(0.5, 0.5), eps=0)
    optimizer.step()  # nothing to do, so not counted
    for param in (early, late):
        param.grad = tensor([1.0])
        optimizer.step()
    assert_near(torch.cat([early, late]), [-1, -((2 / 3) ** 0.5)])


def test_resets_and_moments_set_by_hand():
    param = tensor([0.0])
    optimizer = AccumulatingAdam([param], lr=1.0, betas=(0.5, 0.5), eps=0)
    assert optimizer.is_reset
    param.grad = tensor([5.0])
    optimizer.accumulate()
    optimizer.reset()
    optimizer.step()
    assert (param.item(), optimizer.is_reset) == (0, False)
    param.grad = tensor([1.0])
    optimizer.step()
    optimizer.full_reset()
    assert optimizer.is_reset
    optimizer.state[param].update(exp_avg=tensor([3.0]), exp_avg_sq=tensor([3.0]))
    param.grad = tensor([1.0])
    optimizer.step()
    assert_near(param, [-1 - 4 / 2])


def test_resumes_in_the_middle_of_accumulating():
    params = [randn(4, 6, dtype=torch.bfloat16)]
    first = AccumulatingAdam([{"params": params, "rows": "lower"}], lr=0.1)
    for action in (first.step, first.accumulate):
        params[0].grad = torch.randn_like(params[0])
        action()
    second = AccumulatingAdam(copies := copy.deepcopy(params))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    first.step()
    second.step()
    assert torch.equal(params[0], copies[0])
    torch.testing.assert_close(first.state_dict()["state"], second.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("fused_unscale", [False, True])
def test_grad_scaler_works_until_sums_are_held(fused_unscale):
    param = tensor([0.0]).requires_grad_()
    optimizer, scaler = AccumulatingAdam([param], fused_unscale=fused_unscale), torch.amp.GradScaler(DEVICE.type)
    for factor in (float("inf"), 2.0):
        scaler.scale(factor * param.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert_near(optimizer.state[param]["exp_avg"], [0.2])
    scaler.scale(param.sum()).backward()
    optimizer.accumulate()
    scaler.scale(param.sum()).backward()
    with pytest.raises(fused_ops.ArgumentError, match="held sums"):
        scaler.step(optimizer)


@pytest.mark.integration
def test_compiles():
    torch.compiler.reset()
    params = [randn(4, 3) for _ in range(2)]
    params[1].copy_(params[0])
    pair = [AccumulatingAdam([{"params": [param], "rows": "upper"}], lr=0.1) for param in params]
    steps = torch.compile(lambda: pair[0].step(), fullgraph=True), pair[1].step
    for _ in range(3):
        grad = randn(4, 3)
        for param, step in zip(params, steps, strict=True):
            param.grad = grad.clone()
            step()
    assert torch.equal(*params)


def test_the_options_of_other_optimizers_change_nothing():
    param, others = tensor([3.0]), {"weight_decay": 0.5, "max_grad_norm": 0.1, "max_tensor_norm": 0.1, "ema_decay": 0.5}
    optimizer = AccumulatingAdam([{"params": [param], **others}], lr=1.0, betas=(0.5, 0.5), eps=0)
    param.grad = tensor([2.0])
    optimizer.step()
    assert_near(param, [2])
    assert_near(optimizer.state[param]["exp_avg"], [1])
    assert optimizer.state[param].keys() == {"exp_avg", "exp_avg_sq"}
    assert optimizer.defaults.keys() == {"lr", "betas", "eps", "rows"}


@pytest.mark.parametrize(("shape", "rows"), [((2,), "middle"), ((), "upper")])
def test_bad_rows(shape, rows):
    with pytest.raises(fused_ops.ArgumentError, match="rows is"):
        AccumulatingAdam([{"params": [randn(*shape)], "rows": rows}])


def test_a_dry_run_keeps_gradients_sums_and_the_counter():
    optimizer = AccumulatingAdam([param := tensor([0.0])])
    param.grad = tensor([2.0])
    optimizer.accumulate()
    param.grad = tensor([1.0])
    with fused_ops.record_launches(dry_run=True):
        optimizer.step()
    optimizer.step()
    assert_near(optimizer.state[param]["exp_avg"], [0.3])
    assert optimizer.param_groups[0]["step"] == 1
