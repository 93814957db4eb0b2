"""Loading checks what it loads, and what is saved can be loaded."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import DEVICE, ROOT, assert_near, randn, saved_and_loaded, tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from unusual_tensors import freed, negated

from fused_ops import ArgumentError
from fused_ops.optim import AccumulatingAdam, Adam, AdamW, load_planner

KINDS = [Adam, AdamW, AccumulatingAdam]


def step(optimizer):
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.ones_like(param)
    optimizer.step()
    return optimizer


def stepped(kind, **options):
    return step(kind([randn(3), randn(2, 2)], **options))


def last(checkpoint):
    return checkpoint["state"][1]


def with_count(value):
    def damage(checkpoint):
        (last(checkpoint) if "step" in last(checkpoint) else checkpoint["param_groups"][0])["step"] = value

    return damage


def without_count(checkpoint):
    del (last(checkpoint) if "step" in last(checkpoint) else checkpoint["param_groups"][0])["step"]


DAMAGE = {
    "lacks exp_avg_sq": lambda c: last(c).pop("exp_avg_sq"),
    "lacks exp_avg and exp_avg_sq.*mu": lambda c: last(c).update(
        mu=last(c).pop("exp_avg"), nu=last(c).pop("exp_avg_sq")
    ),
    "lacks step": without_count,
    "step is -1": with_count(-1),
    "step is tensor.nan": with_count(torch.tensor(float("nan"))),
    "step is tensor..1., 1": with_count(torch.ones(2)),
    "step is '5'": with_count("5"),
    "exp_avg has dtype uint8": lambda c: last(c).update(exp_avg=torch.ones(2, 2, dtype=torch.uint8)),
    r"exp_avg has shape \[4\]": lambda c: last(c).update(exp_avg=torch.ones(4)),
    "exp_avg is None": lambda c: last(c).update(exp_avg=None),
    "exp_avg is a meta tensor": lambda c: last(c).update(exp_avg=torch.ones(2, 2, device="meta")),
    "exp_avg .* freed": lambda c: last(c).update(exp_avg=freed(torch.ones(2, 2))),
    r"state\[1\] is of type list": lambda c: c["state"].update({1: []}),
    r"state\['1'\] belongs to no parameter": lambda c: c["state"].update({"1": c["state"].pop(1)}),
    "a parameter twice": lambda c: c["param_groups"][0].update(params=[0, 0]),
    r"sizes \[1\]; expected \[2\]": lambda c: c["param_groups"][0].update(params=[0]),
    "lacks params": lambda c: c["param_groups"][0].pop("params"),
    "lacks state": lambda c: c.pop("state"),
    "lr is -1": lambda c: c["param_groups"][0].update(lr=-1),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(kind, message):
    checkpoint, optimizer = stepped(kind, lr=0.5).state_dict(), step(stepped(kind, lr=0.25))
    before = copy.deepcopy(optimizer.state_dict())
    DAMAGE[message](checkpoint)
    with pytest.raises(ArgumentError, match=message):
        optimizer.load_state_dict(checkpoint)
    after = optimizer.state_dict()
    torch.testing.assert_close(after["state"], before["state"], rtol=0, atol=0)
    assert after["param_groups"] == before["param_groups"]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (functools.partial(torch.optim.SGD, momentum=0.5), AdamW),
        (torch.optim.RMSprop, AdamW),
        (torch.optim.Adamax, AdamW),
        (AccumulatingAdam, AdamW),
        (AdamW, AccumulatingAdam),
    ],
)
def test_another_optimizers_checkpoint_is_refused(source, kind):
    with pytest.raises(ArgumentError, match=r"another optimizer|lacks exp_avg"):
        stepped(kind).load_state_dict(stepped(source).state_dict())


def test_state_that_a_new_option_needs_is_made():
    checkpoint = stepped(AdamW).state_dict()
    checkpoint["param_groups"][0].update(amsgrad=True, ema_decay=0.5, rounding="kahan")
    checkpoint["state"][0]["exp_avg"] = negated(tensor([0.1] * 3))
    checkpoint["state"][1] = {}
    optimizer = AdamW([param := randn(3, dtype=torch.bfloat16), other := randn(2, 2)])
    optimizer.load_state_dict(checkpoint)
    state = step(optimizer).state[param]
    assert state.keys() == {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "ema", "compensation"}
    assert (state["step"], optimizer.state[other]["step"]) == (2, 1)
    assert_near(state["exp_avg"], [0.19] * 3)


@pytest.mark.emulated
@pytest.mark.parametrize("kind", KINDS)
def test_numpy_options_train_and_load_under_weights_only(kind):
    ours = kind([param := tensor([1.0])], lr=np.float32(0.5), betas=np.array([0.5, 0.75]), eps=np.float64(0))
    schedule = torch.optim.lr_scheduler.LambdaLR(ours, lambda _: np.cos(0.0))
    ours.param_groups[0].update(weight_decay=np.float32(0), seed=np.int64(3), betas=np.array([0.25, 0.75]))
    step(ours)
    schedule.step()
    assert_near(param, [0.5])
    assert saved_and_loaded(ours.state_dict())["param_groups"][0]["betas"] == (0.25, 0.75)


def test_saving_inside_swap_ema_is_refused():
    optimizer = stepped(AdamW, ema_decay=0.5)
    for save in (optimizer.state_dict, optimizer.float_state_dict, lambda: pickle.dumps(optimizer)):
        with optimizer.swap_ema(), pytest.raises(RuntimeError, match="inside swap_ema"):
            save()


@pytest.mark.parametrize("off", [None, 0])
def test_a_checkpoint_made_without_an_option_does_not_switch_it_off(off):
    options = {"ema_decay": 0.5, "max_grad_norm": 1.0, "state_dtype": torch.bfloat16}
    optimizer = AdamW([param := randn(3), randn(2, 2)], **options)
    optimizer.load_state_dict(stepped(AdamW, lr=0.25, max_grad_norm=off).state_dict())
    before = param.clone()
    group = step(optimizer).param_groups[0]
    assert {name: group[name] for name in options} == options
    assert group["lr"] == 0.25
    assert_near(optimizer.grad_norm, 7**0.5)
    assert_near(optimizer.state[param]["ema"], (before + param) / 2)


def linears(value):
    model = torch.nn.ModuleList([torch.nn.Linear(2, 1, bias=False, device=DEVICE) for _ in range(2)])
    for param in model.parameters():
        torch.nn.init.constant_(param, value)
    return model


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [Adam, AdamW])
def test_a_partial_distributed_load_leaves_no_average_of_the_fresh_weights(kind, tmp_path):
    options = {"lr": 0.5, "weight_decay": 0.25, "ema_decay": 0.75}
    model = linears(5.0)
    optimizer = kind(model.parameters(), **options)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    optimizer.step()
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)

    fresh = linears(-1.0)
    resumed = kind(fresh.parameters(), **options)
    state = dict(zip("mo", get_state_dict(fresh, resumed), strict=True))
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    loose = StateDictOptions(strict=False)
    set_state_dict(fresh, resumed, model_state_dict=state["m"], optim_state_dict=state["o"], options=loose)
    torch.testing.assert_close(resumed.ema_state_dict(fresh), optimizer.ema_state_dict(model), rtol=0, atol=0)
    assert resumed.ema_state_dict(fresh)["1.weight"].eq(5).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_blank_average_follows_the_weights_until_something_is_loaded_into_it(compiled):
    model = linears(-1.0)
    optimizer = AdamW(model.parameters(), lr=1.0, betas=(0.0, 0.0), weight_decay=0, ema_decay=0.75)
    _, handed_out = get_state_dict(model, optimizer)
    model.load_state_dict(linears(5.0).state_dict())
    handed_out["state"]["1.weight"]["ema"].fill_(8)
    if compiled:
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    else:
        assert_near(torch.cat([*optimizer.ema_parameters()]), [[5, 5], [8, 8]])
    assert_near(torch.cat([*step(optimizer).ema_parameters()]), [[4.75, 4.75], [7, 7]])


def test_a_users_own_notes_in_the_state_still_load():
    optimizer = AdamW([param := randn(2)])
    optimizer.state[param]["note"] = 7
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[param] == {"note": 7}


@pytest.mark.parametrize("name", ["AdamW", "AccumulatingAdam"])
def test_groups_have_no_key_that_the_first_release_lacked(name):
    """A distributed checkpoint loads only if it has every key of the live groups."""
    released = torch.load(ROOT / "tests/fixtures/optimizers-0.1.pt", weights_only=True)[name]["optimizer"]
    optimizer = {"AdamW": AdamW, "AccumulatingAdam": AccumulatingAdam}[name]([randn(2)], fused_unscale=False)
    assert optimizer.state_dict()["param_groups"][0].keys() <= released["param_groups"][0].keys()


def test_a_real_first_step_at_a_rate_of_zero_is_not_taken_for_blank():
    optimizer = stepped(AdamW, lr=0.0, ema_decay=0.5)
    for param, saved in zip(optimizer.param_groups[0]["params"], optimizer.state_dict()["state"].values(), strict=True):
        assert torch.equal(saved["ema"], param)
        assert_near(saved["exp_avg"], torch.full_like(param, 0.1))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_held_sums_are_kept_by_our_planner_and_never_dropped(tmp_path):
    model = linears(1.0)
    optimizer = step(AccumulatingAdam(model.parameters()))
    model[1].weight.grad = torch.full_like(model[1].weight, 3)
    optimizer.accumulate()
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)

    def resumed(planner):
        fresh = linears(0.0)
        new = AccumulatingAdam(fresh.parameters())
        state = dict(zip("mo", get_state_dict(fresh, new), strict=True))
        dcp.load(state, checkpoint_id=tmp_path, planner=planner)
        set_state_dict(fresh, new, model_state_dict=state["m"], optim_state_dict=state["o"])
        new.step()
        return fresh

    with pytest.raises(ArgumentError, match="held sums"):
        resumed(planner=None)
    optimizer.step()
    torch.testing.assert_close(resumed(load_planner()).state_dict(), model.state_dict(), rtol=0, atol=0)
