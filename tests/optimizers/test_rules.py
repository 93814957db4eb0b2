"""Lion, and the shared options with every rule."""

import ast
import copy
import functools
import importlib
import io
import sys

import pytest
import torch
from support import DEVICE, ROOT, assert_accurate, exact, randn

from fused_ops import ArgumentError
from fused_ops.optim import Adafactor, AdamW, AdamW8bit, Lion

RULES = {
    "adamw": functools.partial(AdamW, lr=0.01, eps=1.0),  # with this eps, the gradient's size matters
    "lion": functools.partial(Lion, lr=0.01),
    "adafactor": functools.partial(Adafactor, lr=0.01, eps=(1.0, 1e-3), relative_step=False, scale_parameter=False),
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=list(RULES))
new_rules = pytest.mark.parametrize("rule", list(RULES.values())[1:], ids=list(RULES)[1:])


def make_params(dtype=torch.float32):
    torch.manual_seed(0)
    return [randn(*shape, dtype=dtype).requires_grad_() for shape in [(24, 40), (30, 3, 3), (50,)]]


def loss_of(params, step):
    """The gradients' norms differ between the tensors, and from step to step."""
    sizes = [(10.0, 0.01, 1.0), (0.5, 3.0, 0.02)][step % 2]
    return sum(size * (param.float() + step).sin().sum() for size, param in zip(sizes, params, strict=True))


def train(optimizer, steps=range(4), before_step=lambda params: None):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        loss_of(params, step).backward()
        before_step(params)
        optimizer.step()
        optimizer.zero_grad()
    return params


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
def test_lion():
    param = randn(3000)
    optimizer, p, m = Lion([param], lr=0.1, betas=(0.8, 0.6), weight_decay=0.5), exact(param), 0
    for _ in range(3):
        param.grad = randn(3000).sign() * (2 if isinstance(m, int) else 3)  # so that no blend is near zero
        param.grad[0] = 0
        optimizer.step()
        p = p * 0.95 - 0.1 * (0.8 * m + 0.2 * exact(param.grad)).sign()
        m = 0.6 * m + 0.4 * exact(param.grad)
    assert_accurate(param, p)
    assert_accurate(optimizer.state[param]["exp_avg"], m)


@pytest.mark.usefixtures("every_backend")
def test_a_nan_gradient_shows_in_lions_weight():
    param = randn(64, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param).index_fill(0, torch.tensor([5], device=DEVICE), float("nan"))
    Lion([param]).step()
    assert param.isnan().nonzero().tolist() == [[5]]


@every_rule
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("max_grad_norm", [None, 20.0])
def test_max_tensor_norm_clips_as_torch_does_tensor_by_tensor(rule, max_grad_norm):
    def clip(params):
        torch.nn.utils.clip_grad_norm_(params, max_grad_norm or float("inf"))
        for param in params:
            torch.nn.utils.clip_grad_norm_([param], 2.0)

    optimizer = rule(make_params(), max_tensor_norm=2.0, max_grad_norm=max_grad_norm)
    ours = train(optimizer)
    torch.testing.assert_close(ours, train(rule(make_params()), before_step=clip))
    assert not torch.allclose(ours[0], train(rule(make_params(), max_grad_norm=max_grad_norm))[0])
    assert (optimizer.grad_norm is None) == (max_grad_norm is None)


@pytest.mark.emulated
def test_max_tensor_norm_is_a_groups_own():
    first, second = torch.zeros(2, 400, device=DEVICE).unbind()
    first.grad, second.grad = torch.ones(2, 400, device=DEVICE)
    AdamW([{"params": [first], "max_tensor_norm": 2.0}, {"params": [second]}], lr=1.0, eps=1.0).step()
    torch.testing.assert_close([first[0].item(), second[0].item()], [-0.1 / 1.1, -0.5], rtol=1e-5, atol=0)


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_stepping_in_backward_with_clipping_and_an_average(rule, dtype):
    plain, early = (rule(make_params(dtype), max_tensor_norm=2.0, ema_decay=0.5) for _ in range(2))
    params = early.param_groups[0]["params"]
    for step in range(4):
        with early.step_in_backward(bucket_bytes=1):
            loss_of(params, step).backward()
    assert_identical(params, train(plain))
    assert_identical(list(early.ema_parameters()), list(plain.ema_parameters()))


@every_rule
@pytest.mark.parametrize("option", ["max_grad_norm", "max_tensor_norm"])
def test_a_gradient_that_is_not_finite_skips_the_whole_step(rule, option):
    optimizer = rule(make_params(), ema_decay=0.5, **{option: 1.0})
    before = copy.deepcopy([train(optimizer), optimizer.state_dict()["state"]])
    params = train(optimizer, [4], before_step=lambda params: params[1].grad[0, 0].fill_(float("inf")))
    assert optimizer.step_skipped
    assert_identical([params, optimizer.state_dict()["state"]], before)


@new_rules
def test_the_average_follows_the_weights(rule):
    optimizer = rule(make_params(), ema_decay=0.75)
    expected = [exact(param) for param in make_params()]
    for step in range(3):
        expected = [old.lerp(exact(new), 0.25) for old, new in zip(expected, train(optimizer, [step]), strict=True)]
    for got, average in zip(optimizer.ema_parameters(), expected, strict=True):
        assert_accurate(got, average)


@every_rule
def test_unscaling_inside_the_step_comes_before_clipping(rule):
    optimizer = rule(params := make_params(), max_tensor_norm=2.0, fused_unscale=True)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024.0)
    for step in range(4):
        scaler.scale(loss_of(params, step)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    torch.testing.assert_close(params, train(rule(make_params(), max_tensor_norm=2.0)))


@pytest.mark.parametrize("shape", [(128, 128), (2048, 3, 3), (16384,)], ids=str)
@pytest.mark.parametrize(("rounding", "moved"), [("auto", 0.01), ("kahan", 0.01), ("nearest", 0)])
@pytest.mark.parametrize("rule", [Lion, functools.partial(Adafactor, relative_step=False, scale_parameter=False)])
def test_small_updates_of_bfloat16_add_up(rule, rounding, moved, shape):
    """Each step is 1e-4. The mean of the random roundings has a deviation of 5e-5, and the bound is ten times that."""
    param = torch.ones(shape, dtype=torch.bfloat16, device=DEVICE)
    optimizer = rule([param], lr=1e-4, rounding=rounding)
    param.grad = torch.ones_like(param)
    for _ in range(100):
        optimizer.step()
    whole = exact(param) + exact(optimizer.state[param].get("compensation", torch.zeros(())))
    assert abs(1 - whole.mean() - moved) < 5e-4


@new_rules
def test_resuming_and_pickling_are_exact(rule):
    optimizer = rule(make_params(torch.bfloat16), ema_decay=0.5, max_tensor_norm=2.0, seed=3)
    params = train(optimizer)
    torch.save(optimizer.state_dict(), saved := io.BytesIO())
    resumed, copied = rule(copy.deepcopy(params)), copy.deepcopy(optimizer)
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    for other in (optimizer, resumed, copied):
        train(other, range(4, 6))
        assert_identical(other.param_groups[0]["params"], params)


@new_rules
def test_a_checkpoint_of_another_rule_is_refused(rule):
    theirs = torch.optim.SGD(make_params(), momentum=0.9)
    train(theirs)
    with pytest.raises(ArgumentError, match="of another optimizer"):
        rule(make_params()).load_state_dict(theirs.state_dict())


@every_rule
def test_the_step_is_one_graph(rule):
    torch.compiler.reset()
    optimizer = rule(make_params(), max_tensor_norm=2.0)
    graphs = []
    optimizer.step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    torch.testing.assert_close(train(optimizer), train(rule(make_params(), max_tensor_norm=2.0)))
    assert len(graphs) == 1


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="max_norm"):
        Lion([randn(3)], max_norm=1.0)


@pytest.mark.parametrize("name", ["int8", "torch.int8"])
def test_a_trainers_config_can_choose_8_bit_moments(name):
    """kohya's trainers import a dotted name, and read each option with `literal_eval`."""
    module, _, kind = "fused_ops.optim.AdamW".rpartition(".")
    options = {key: ast.literal_eval(value) for key, value in [f"state_dtype='{name}'".split("=")]}
    param = randn(64, 128).requires_grad_()
    optimizer = getattr(importlib.import_module(module), kind)([{"params": [param]}], lr=1e-4, **options)
    param.sum().backward()
    optimizer.step()
    assert optimizer.state[param]["exp_avg_codes"].dtype == torch.int8
    with pytest.raises(ArgumentError, match="state_dtype is 'int9'"):
        AdamW([param], state_dtype="int9")


def bitsandbytes_run():
    """bitsandbytes 0.51.0 saved this after 30 steps of its AdamW8bit, with the gradients and results of one more."""
    return torch.load(ROOT / "tests/fixtures/bitsandbytes_adamw8bit.pt", weights_only=True, map_location=DEVICE)


@pytest.mark.parametrize("kind", [AdamW8bit, AdamW])
@pytest.mark.parametrize("is_nested", [True, False], ids=["new", "old"])
def test_a_checkpoint_of_bitsandbytes_gives_its_next_step(kind, is_nested):
    run = bitsandbytes_run()
    for state in () if is_nested else run["optimizer"]["state"].values():
        state.update(state.pop("__bnb_optimizer_quant_state__"))
    params = [param.clone() for param in run["params"]]
    params[2] = params[2].to(memory_format=torch.channels_last)
    optimizer = kind(params)
    optimizer.load_state_dict(run["optimizer"])
    assert ("exp_avg_codes" in optimizer.state[params[0]]) == (kind is AdamW8bit)
    for param, grad in zip(params, run["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    for ours, start, theirs in zip(params, run["params"], run["stepped"], strict=True):
        assert (ours - theirs).norm() < (0.02 if kind is AdamW8bit else 1e-3) * (theirs - start).norm()
    assert "bitsandbytes" not in sys.modules


@pytest.mark.parametrize("key", ["state2", "qmap1", "absmax2"])
@pytest.mark.parametrize("is_missing", [True, False])
def test_a_damaged_checkpoint_of_bitsandbytes_is_refused(key, is_missing):
    run = bitsandbytes_run()
    entries = run["optimizer"]["state"][0]["__bnb_optimizer_quant_state__"]
    value = entries.pop(key)
    if not is_missing:
        entries[key] = value[1:]
    optimizer = AdamW8bit(run["params"])
    with pytest.raises(ArgumentError, match=key):
        optimizer.load_state_dict(run["optimizer"])
    assert not optimizer.state
