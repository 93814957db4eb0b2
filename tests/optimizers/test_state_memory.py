"""The gate for raw memory, as the optimizers meet it."""

import copy

import pytest
import torch
from support import assert_near, tensor
from unusual_tensors import freed, negated, shrunk, wrapped

from fused_ops import ArgumentError
from fused_ops.optim import AccumulatingAdam, AdamW

pytestmark = pytest.mark.usefixtures("every_backend")
EVERYTHING = {"amsgrad": True, "ema_decay": 0.5, "rounding": "kahan", "max_grad_norm": 1.0}


def ones(dtype=torch.float32):
    param = tensor([1.0] * 4, dtype).requires_grad_()
    param.grad = torch.ones_like(param)
    return param


@pytest.mark.parametrize("kind", [AdamW, AccumulatingAdam])
def test_a_zero_tensor_is_a_gradient_of_zero(kind):
    params = [tensor([1.0, -2.0]).requires_grad_(), ones()]
    torch.sgn(params[0]).sum().backward()
    assert params[0].grad._is_zerotensor()
    kind(params, lr=0.5, **({"weight_decay": 0, "max_grad_norm": 9.0} if kind is AdamW else {})).step()
    assert_near(torch.cat(params), [1.0, -2.0, 0.5, 0.5, 0.5, 0.5])


@pytest.mark.parametrize("disguise", [wrapped, negated, torch.nn.Parameter])
def test_settings_need_not_be_plain(disguise):
    optimizer = AdamW([param := ones()], disguise(tensor(0.1)), weight_decay=0, ema_decay=disguise(tensor(0.75)))
    optimizer.grad_scale, optimizer.found_inf = disguise(tensor(4.0)), disguise(tensor(0.0))
    optimizer.step()
    assert_near(param, [0.9] * 4)
    assert_near(optimizer.state[param]["ema"], [0.975] * 4)
    assert_near(optimizer.state[param]["exp_avg"], [0.025] * 4)


@pytest.mark.parametrize("disguise", [wrapped, torch.nn.Parameter])
def test_a_disguised_setting_is_checked_too(disguise):
    with pytest.raises(ArgumentError, match="lr is -1"):
        AdamW([ones()], disguise(torch.tensor(-1.0)))


@pytest.mark.parametrize("spoil", [freed, shrunk])
def test_any_short_storage_stops_the_step_whole(spoil):
    optimizer = AdamW([ones(), ones(torch.bfloat16)], tensor(0.1), **EVERYTHING)
    optimizer.step()
    for name in [*next(reversed(optimizer.state.values())), "data", "grad", "lr", "grad_scale", "found_inf"]:
        trial = copy.deepcopy(optimizer)
        first, second = trial.param_groups[0]["params"]
        before = first.detach().clone()
        if name in ("data", "grad"):
            setattr(second, name, spoil(getattr(second, name)))
        elif name == "lr":
            trial.param_groups[0]["lr"] = spoil(tensor(0.1))
        elif name in ("grad_scale", "found_inf"):
            setattr(trial, name, spoil(tensor(1.0)))
        else:
            trial.state[second][name] = spoil(trial.state[second][name])
        with pytest.raises(ArgumentError, match="freed or shrunk"):
            trial.step()
        assert torch.equal(first, before), name


def test_a_freed_parameter_is_never_copied():
    optimizer = AdamW([param := ones()], ema_decay=0.5)
    param.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="freed"):
        optimizer.step()
    param.data = tensor([1.0] * 4)
    optimizer.step()
    param.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="freed"), optimizer.swap_ema():
        pass


def test_nor_is_it_under_compile_and_nor_is_a_freed_average():
    optimizer = AdamW([param := ones()], lr=0.0, ema_decay=0.5)
    param.untyped_storage().resize_(0)
    with pytest.raises((ArgumentError, torch._dynamo.exc.TorchDynamoException), match="freed"):
        torch.compile(optimizer.step, backend="aot_eager")()
    optimizer = AdamW([param := ones()], lr=0.0, ema_decay=0.5)
    optimizer.step()
    optimizer.state[param]["ema"].untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="freed"):
        optimizer.state_dict()


@pytest.mark.parametrize("rows", ["all", "lower"])
def test_a_freed_gradient_is_not_accumulated(rows):
    optimizer = AccumulatingAdam([{"params": [param := ones()], "rows": rows}])
    param.grad = freed(param.grad)
    with pytest.raises(ArgumentError, match="freed"):
        optimizer.accumulate()


def test_the_default_device_changes_nothing():
    optimizer = AdamW([param := ones()], lr=0.25, weight_decay=0, ema_decay=0.5, max_grad_norm=9.0)
    with torch.device("meta"):
        optimizer.step()
        checkpoint = optimizer.state_dict()
        checkpoint["state"][0]["step"] = 1
        optimizer.load_state_dict(checkpoint)
        optimizer.step()
    assert_near(param, [0.5] * 4)
