"""Saving and loading 8-bit moments, and converting them from and to floats."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from eight_bit import assert_same_state, moments, parameters, stepped
from fused_ops_autotune.benchmarking.memory import peak_growth
from support import DEVICE, exact, randn, saved_and_loaded
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from fused_ops import ArgumentError
from fused_ops.optim import Adam, AdamW, AdamW8bit, load_planner


def weights(dtype=torch.float32):
    torch.manual_seed(0)
    channels_last = randn(9, 11, 7, 6, dtype=dtype).to(memory_format=torch.channels_last)
    return [randn(33, 129, dtype=dtype), randn(16, 256, dtype=dtype), channels_last, randn(9, dtype=dtype)]


def resumed(kind, optimizer, checkpoint, **options):
    new = kind([param.clone() for param in parameters(optimizer)], **options)
    new.load_state_dict(saved_and_loaded(checkpoint))
    return new


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [AdamW, AdamW8bit])
def test_resuming_is_bit_identical(kind, dtype):
    optimizer = stepped(AdamW8bit(weights(dtype), lr=0.01, ema_decay=0.9, rounding="kahan", seed=3), 3)
    new = resumed(kind, optimizer, optimizer.state_dict())
    assert_same_state(stepped(new, 3, first=3), stepped(optimizer, 3, first=3))


def test_a_checkpoint_loads_into_parameters_of_another_layout():
    optimizer = stepped(AdamW8bit(weights(), lr=0.01), 3)
    new = AdamW8bit([param.clone(memory_format=torch.contiguous_format) for param in parameters(optimizer)])
    new.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert_same_state(stepped(new, 2, first=3), stepped(optimizer, 2, first=3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, AdamW])
def test_float_moments_become_codes(kind, dtype):
    source = stepped(kind(weights(dtype), lr=0.01), 20)
    new = resumed(AdamW8bit, source, source.state_dict())
    assert (new.param_groups[0]["lr"], new.param_groups[0]["state_dtype"]) == (0.01, torch.int8)
    for old, param in list(zip(parameters(source), parameters(new), strict=True))[:3]:
        m, v = moments(new.state[param])
        assert new.state[param]["step"] == 20
        torch.testing.assert_close(v, exact(source.state[old]["exp_avg_sq"]), rtol=0.02, atol=0)
        torch.testing.assert_close(m, exact(source.state[old]["exp_avg"]), rtol=0, atol=0.02)
    stepped(new, 1)


def test_loading_float_moments_makes_no_copy_of_them():
    param = randn(2**24)
    checkpoint = stepped(AdamW([param]), 1).state_dict()
    optimizer = AdamW8bit([param])
    # The codes, and 16 MB for a piece being converted. One float moment alone would take 4 bytes a parameter.
    assert peak_growth(lambda: optimizer.load_state_dict(checkpoint), DEVICE) < 3.5 * param.numel()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, AdamW])
def test_a_float_state_dict_goes_on_in_another_optimizer(kind):
    optimizer = stepped(AdamW8bit(weights(), lr=0.01), 3)
    before = copy.deepcopy(optimizer)
    new = resumed(kind, optimizer, optimizer.float_state_dict())
    assert_same_state(optimizer, before)
    assert optimizer.param_groups[0]["state_dtype"] == torch.int8
    for old, param in list(zip(parameters(optimizer), parameters(new), strict=True))[:3]:
        got = exact(new.state[param]["exp_avg"]), exact(new.state[param]["exp_avg_sq"])
        torch.testing.assert_close(got, moments(optimizer.state[old]), rtol=1e-6, atol=0)
    torch.testing.assert_close(parameters(stepped(new, 1)), parameters(stepped(optimizer, 1)))


def test_torch_cannot_take_the_codes_for_moments():
    optimizer = stepped(AdamW8bit(weights()), 1)
    new = resumed(torch.optim.AdamW, optimizer, optimizer.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        stepped(new, 1)


def test_a_second_moment_that_underflowed_does_not_spoil_its_block():
    source = stepped(AdamW([randn(32, 128)]), 3)
    checkpoint = saved_and_loaded(source.state_dict())
    checkpoint["state"][0]["exp_avg_sq"][:, 0] = 0
    new = resumed(AdamW8bit, source, checkpoint)
    m, _ = moments(new.state[parameters(new)[0]])
    torch.testing.assert_close(m[:, 1:], exact(checkpoint["state"][0]["exp_avg"])[:, 1:], rtol=0, atol=0.02)


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(128, 64, device=DEVICE)


@pytest.mark.parametrize("state_dtype", [torch.int8, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("option", ["full_state_dict", "cpu_offload", "flatten_optimizer_state_dict"])
def test_torchs_state_dict_options(option, state_dtype):
    model, options = layer(), StateDictOptions(**{option: True})
    optimizer = stepped(AdamW(model.parameters(), state_dtype=state_dtype), 3)
    checkpoint = saved_and_loaded(get_optimizer_state_dict(model, optimizer, options=options))
    twin = copy.deepcopy(model)
    new = AdamW(twin.parameters(), state_dtype=state_dtype)
    set_optimizer_state_dict(twin, new, checkpoint, options=options)
    assert new.param_groups[0]["state_dtype"] == state_dtype
    assert_same_state(stepped(new, 1, first=3), stepped(optimizer, 1, first=3))


def test_the_first_releases_state_dtype_loads():
    source = stepped(AdamW(weights(), state_dtype=torch.bfloat16), 1)
    checkpoint = source.state_dict()
    checkpoint["param_groups"][0]["state_dtype"] = torch.bfloat16
    assert_same_state(stepped(resumed(AdamW, source, checkpoint), 1), stepped(source, 1))


def partly_loaded(source_kind, kind, folder, planner=dcp.DefaultLoadPlanner):
    model = layer()
    dcp.save(get_optimizer_state_dict(model, stepped(source_kind(model.parameters()), 3)), checkpoint_id=folder)
    model.zero_grad()
    optimizer = kind(model.parameters())
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder, planner=planner(allow_partial_load=True))
    set_optimizer_state_dict(model, optimizer, state)
    return optimizer


def with_l2(params):
    return Adam(params, weight_decay=0.1, state_dtype=torch.int8)


@pytest.mark.parametrize(("source", "kind"), [(torch.optim.AdamW, AdamW8bit), (AdamW8bit, AdamW), (AdamW, with_l2)])
def test_a_distributed_checkpoint_of_the_other_kind_is_refused(source, kind, tmp_path):
    with pytest.raises(ArgumentError, match="not the moments"):
        partly_loaded(source, kind, tmp_path)


@pytest.mark.parametrize(
    ("source", "kind"), [(torch.optim.AdamW, AdamW8bit), (AdamW8bit, AdamW), (AdamW8bit, AdamW8bit)]
)
def test_our_planner_loads_either_kind(source, kind, tmp_path):
    optimizer = partly_loaded(source, kind, tmp_path, load_planner)
    expected = stepped(torch.optim.AdamW(layer().parameters()), 3).state_dict()["state"][0]["exp_avg_sq"]
    torch.testing.assert_close(
        moments(optimizer.state[parameters(optimizer)[0]])[1], exact(expected), rtol=0.15, atol=0
    )


def test_moments_that_only_ever_had_zero_gradients_load():
    optimizer = AdamW8bit([param := randn(64, 64)], lr=0.0)
    param.grad = torch.zeros_like(param)
    for _ in range(3):
        optimizer.step()
    assert_same_state(resumed(AdamW8bit, optimizer, optimizer.state_dict()), optimizer)


@pytest.mark.parametrize("saves_first", [False, True])
def test_moments_assigned_by_hand_take_effect(saves_first):
    optimizer = stepped(AdamW8bit([param := randn(64, 64)]), 5)
    optimizer.state[param].update(exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
    if saves_first:
        optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    param.grad = torch.ones_like(param)
    optimizer.step()
    m, v = moments(optimizer.state[param])
    torch.testing.assert_close((m, v), (torch.full_like(m, 0.1), torch.full_like(v, 0.001)), rtol=0.02, atol=0)


DAMAGE = {
    "lacks exp_avg_sq_tops": lambda state: state.pop("exp_avg_sq_tops"),
    "lacks step": lambda state: state.pop("step"),
    "both 8-bit and float": lambda state: state.update(exp_avg=torch.zeros(33, 129)),
    "exp_avg_codes has dtype float32": lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].float()),
    "exp_avg_units has dtype bfloat16": lambda state: state.update(exp_avg_units=state["exp_avg_units"].bfloat16()),
    r"exp_avg_sq_spacings has shape \[3\]": lambda state: state.update(exp_avg_sq_spacings=torch.ones(3)),
    "block_order is": lambda state: state.update(block_order=11),
    r"exp_avg_codes has shape \[33, 129\]": lambda state: state.update(block_order=21),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(message):
    optimizer = stepped(AdamW8bit(weights()), 1)
    checkpoint, before = saved_and_loaded(optimizer.state_dict()), copy.deepcopy(optimizer)
    DAMAGE[message](checkpoint["state"][0])
    with pytest.raises(ArgumentError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same_state(optimizer, before)


def test_an_amsgrad_checkpoint_is_refused():
    source = stepped(torch.optim.AdamW(weights(), amsgrad=True), 1)
    with pytest.raises(ArgumentError, match="amsgrad"):
        resumed(AdamW8bit, source, source.state_dict())


@pytest.mark.parametrize("key", ["exp_avg_codes", "exp_avg_sq_tops"])
def test_state_of_the_wrong_size_is_refused_before_the_step(key):
    optimizer = stepped(AdamW8bit(weights()), 1)
    state = optimizer.state[parameters(optimizer)[0]]
    state[key] = state[key][:-1].clone()
    before = copy.deepcopy(optimizer)
    with pytest.raises(ArgumentError):
        stepped(optimizer, 1)
    assert_same_state(optimizer, before)
