"""What released versions stored opens whole, and goes on as they did. The fixtures are never made again."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from eight_bit import parameters
from support import DEVICE, ROOT
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fused_ops
from fused_ops.optim import AdamW8bit, load_planner

FIXTURES = ROOT / "tests/fixtures"


def fixture(name, weights_only=True):
    return torch.load(FIXTURES / name, weights_only=weights_only, map_location=DEVICE)


def assert_goes_on_the_same(optimizer, saved, atol=1e-6):
    """The random bits of stochastic rounding are no part of a format, so bfloat16 may round the other way."""
    for param, grad in zip(parameters(optimizer), saved["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    for param, expected in zip(parameters(optimizer), saved["params_after_step"], strict=True):
        rtol = 2**-7 if param.dtype == torch.bfloat16 else 1e-6
        torch.testing.assert_close(param, expected, rtol=rtol, atol=atol)


def float_state(optimizer):
    return getattr(optimizer, "float_state_dict", optimizer.state_dict)()["state"]


@pytest.mark.parametrize("name", ["AdamW", "AccumulatingAdam"])
def test_a_checkpoint_of_0_1(name):
    saved = fixture("optimizers-0.1.pt")[name]
    params = saved["params"]
    optimizer = getattr(fused_ops.optim, name)([{"params": params[:1]}, {"params": params[1:]}])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    assert_goes_on_the_same(optimizer, saved)


def test_an_8_bit_checkpoint_of_0_2():
    saved = fixture("optimizer-8bit-0.2.pt")
    optimizer = AdamW8bit([{"params": saved["params"][:1]}, {"params": saved["params"][1:]}])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    torch.testing.assert_close(float_state(optimizer), saved["float_state"], rtol=0, atol=0, check_device=False)
    assert_goes_on_the_same(optimizer, saved)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "AdamW8bit", "AccumulatingAdam"])
def test_a_pickled_optimizer_of_0_2(name):
    saved = fixture("pickled-optimizers-0.2.pt", weights_only=False)[name]
    optimizer = saved["optimizer"]
    assert type(optimizer) is getattr(fused_ops.optim, name)
    assert optimizer._step_supports_amp_scaling == (name != "Adam")
    torch.testing.assert_close(float_state(optimizer), saved["float_state"], rtol=0, atol=0, check_device=False)
    assert_goes_on_the_same(optimizer, saved)
    type(optimizer)(saved["params"], **optimizer.defaults)


@pytest.mark.parametrize("name", ["Adafactor", "Lion"])
def test_a_checkpoint_of_0_3(name):
    saved = fixture("optimizers-0.3.pt")[name]
    optimizer = getattr(fused_ops.optim, name)([{"params": saved["params"][:1]}, {"params": saved["params"][1:]}])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    assert_goes_on_the_same(optimizer, saved)


@pytest.mark.parametrize("name", ["Adafactor", "Lion"])
def test_a_pickled_optimizer_of_0_3(name):
    saved = fixture("pickled-optimizers-0.3.pt", weights_only=False)[name]
    optimizer = saved["optimizer"]
    assert type(optimizer) is getattr(fused_ops.optim, name)
    assert optimizer._step_supports_amp_scaling == (name == "Lion")
    torch.testing.assert_close(float_state(optimizer), saved["float_state"], rtol=0, atol=0, check_device=False)
    assert_goes_on_the_same(optimizer, saved)


SAVED_WITH = {
    "Adafactor": {"lr": 0.01, "relative_step": False, "beta1": 0.9, "ema_decay": 0.5, "max_tensor_norm": 2.0},
    "Lion": {"ema_decay": 0.5},
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", SAVED_WITH)
@pytest.mark.parametrize("planner", [load_planner, dcp.DefaultLoadPlanner])
def test_a_distributed_checkpoint_of_0_3(name, planner):
    """torch's planner needs an optimizer with the same keys."""
    saved = fixture("distributed-0.3-expected.pt")[name]
    model = torch.nn.Sequential(torch.nn.Linear(16, 9), torch.nn.Linear(9, 5)).to(DEVICE)
    optimizer = getattr(fused_ops.optim, name)(
        model.parameters(), **{} if planner is load_planner else SAVED_WITH[name]
    )
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=FIXTURES / f"distributed-{name.lower()}-0.3", planner=planner())
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.testing.assert_close(float_state(optimizer), saved["float_state"], rtol=0, atol=0, check_device=False)
    assert_goes_on_the_same(optimizer, saved)


def from_two_ranks(planner):
    """Release 0.2 gave the second weight float moments, since its rows are not whole blocks."""
    model = torch.nn.Sequential(torch.nn.Linear(128, 33), torch.nn.Linear(64, 65)).to(DEVICE)
    optimizer = AdamW8bit(model.parameters(), ema_decay=0.5)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=FIXTURES / "distributed-8bit-0.2", planner=planner)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return optimizer


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_8_bit_checkpoint_of_0_2():
    saved, optimizer = fixture("distributed-8bit-0.2-expected.pt"), from_two_ranks(load_planner())
    got, expected = float_state(optimizer), saved["float_state"]
    # Coding moves a second moment by less than a step of its block's range, and a first one by 1/127 of its largest.
    for key, rtol, atol in [("exp_avg_sq", 0.03, 0), ("exp_avg", 0, 0.02)]:
        torch.testing.assert_close(got[2].pop(key), expected[2].pop(key), rtol=rtol, atol=atol, check_device=False)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)
    assert_goes_on_the_same(optimizer, saved, atol=0.05 * optimizer.param_groups[0]["lr"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_partial_load_of_it_names_the_planner():
    with pytest.raises(fused_ops.ArgumentError, match="load_planner"):
        from_two_ranks(dcp.DefaultLoadPlanner(allow_partial_load=True))
