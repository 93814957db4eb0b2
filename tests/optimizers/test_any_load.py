"""Whatever a checkpoint holds arrives, or the load is refused and changes nothing."""

import copy
import functools
import random
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from eight_bit import assert_same_state, parameters, stepped
from support import DEVICE, assert_near, randn, saved_and_loaded
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import fused_ops
from fused_ops import ArgumentError
from fused_ops.optim import AccumulatingAdam, Adafactor, Adam, AdamW, AdamW8bit, Lion, load_planner

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SHARED = {
    "max_grad_norm": 3.0,
    "max_tensor_norm": 2.0,
    "ema_decay": 0.75,
    "rounding": "kahan",
    "state_dtype": torch.float32,
    "seed": 5,
    "weight_decay": 0.25,
}
ADAM = {"lr": 0.01, "betas": (0.5, 0.75), "eps": 0.01, "maximize": True}
CHOICES = {
    Adam: SHARED | ADAM | {"amsgrad": True},
    AdamW: SHARED | ADAM | {"amsgrad": True, "lr": torch.tensor(0.01)},
    AdamW8bit: SHARED | ADAM | {"state_dtype": torch.int8},
    Lion: SHARED | {"lr": 0.01, "betas": (0.5, 0.875), "state_dtype": torch.bfloat16},
    Adafactor: SHARED | {"beta1": 0.5, "scale_parameter": False, "decay_rate": -0.5},
    AccumulatingAdam: {"lr": 0.01, "rows": "lower", "rounding": "nearest", "seed": 5},
}


def new_model():
    """The first weight is large enough for 8-bit moments."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(128, 32, dtype=torch.bfloat16), torch.nn.Linear(3, 2)]
    return torch.nn.Sequential(*layers).to(DEVICE)


class Side(NamedTuple):
    kind: type
    options: dict

    def optimizer(self, model):
        groups = [{"params": list(layer.parameters())} for layer in model]
        return self.kind(groups, **copy.deepcopy(self.options))


def draw_side(rng, kind=None):
    kind = kind or rng.choice(list(CHOICES))
    return Side(kind, {name: value for name, value in CHOICES[kind].items() if rng.random() < 0.35})


def by_load_state_dict(source, target, folder):
    target[1].load_state_dict(saved_and_loaded(source[1].state_dict()))


def by_planner(planner, source, target, folder, options=None):
    dcp.save({"optimizer": get_optimizer_state_dict(*source, options=options)}, checkpoint_id=folder)
    state = {"optimizer": get_optimizer_state_dict(*target, options=options)}
    dcp.load(state, checkpoint_id=folder, planner=planner())
    set_optimizer_state_dict(*target, state["optimizer"], options=options)


by_our_planner = functools.partial(by_planner, load_planner)
by_torchs_planner = functools.partial(by_planner, dcp.DefaultLoadPlanner)
LOADS = {"load_state_dict": by_load_state_dict, "our planner": by_our_planner, "torch's planner": by_torchs_planner}
EVERY_LOAD = pytest.mark.parametrize("load", LOADS.values(), ids=LOADS.keys())
WHOLE_LOADS = pytest.mark.parametrize("load", [by_load_state_dict, by_our_planner], ids=["whole", "our planner"])


def trained(make, steps=2):
    model = new_model()
    optimizer = stepped(make(model), steps)
    model.zero_grad()
    return model, optimizer


def converts_on_purpose(saving, loading):
    """An option that only the loading side has switched on stays on, and an 8-bit optimizer stays one."""
    kept = ["max_grad_norm", "max_tensor_norm", "ema_decay", "state_dtype"]
    if saving.kind is AccumulatingAdam:
        kept = [] if saving.options.keys() & {"rounding", "seed"} else ["rounding", "seed"]
    is_newly_on = any(name in loading.options and name not in saving.options for name in kept)
    return is_newly_on or (loading.kind is AdamW8bit and saving.kind is not AdamW8bit)


def is_the_same_rule(saving, loading):
    if issubclass(saving.kind, Adam) and issubclass(loading.kind, Adam):
        has_l2 = saving.kind is Adam and "weight_decay" in saving.options
        return not (has_l2 and loading.kind is not Adam) and not (
            "amsgrad" in saving.options and loading.kind is AdamW8bit
        )
    return saving.kind is loading.kind


@EVERY_LOAD
@pytest.mark.parametrize("seed", range(6))
def test_a_run_goes_on_exactly_or_the_load_is_refused(load, seed, tmp_path):
    rng = random.Random(seed)
    for attempt in range(12):
        saving = draw_side(rng)
        loading = draw_side(rng, saving.kind if rng.random() < 0.5 else None)
        with fused_ops.use_backend("torch"):  # loading is what is tested, and this backend has nothing to compile
            check_load(load, saving, loading, rng.choice([0, 2]), tmp_path / str(attempt))


def check_load(load, saving, loading, steps_before, folder):
    source, target = trained(saving.optimizer), trained(loading.optimizer, steps_before)
    target[0].load_state_dict(source[0].state_dict())
    if load is not by_load_state_dict:
        get_optimizer_state_dict(*target)  # it makes the state that the load writes into
    before = copy.deepcopy(target[1])
    try:
        load(source, target, folder)
    except (ArgumentError, dcp.CheckpointException):
        if load is not by_torchs_planner:  # which cannot read other keys, and overwrites what it does read
            assert not is_the_same_rule(saving, loading), (saving, loading)
            assert_is_unchanged(target[1], before)
        return
    if load is by_torchs_planner and loading.kind is Lion and issubclass(saving.kind, Adam) and steps_before:
        return  # the manual names this limit: AdamW's checkpoint has every key of Lion's
    assert is_the_same_rule(saving, loading), (saving, loading)
    if not converts_on_purpose(saving, loading):
        assert_same_state(stepped(target[1], 2, first=2), stepped(source[1], 2, first=2))


def assert_is_unchanged(optimizer, before):
    got, expected = optimizer.state_dict(), before.state_dict()
    torch.testing.assert_close(got["state"], expected["state"], rtol=0, atol=0, equal_nan=True)
    assert got["param_groups"] == expected["param_groups"]


def of_all(kind, **options):
    return lambda model: kind(model.parameters(), **options)


@pytest.mark.parametrize(
    ("kind", "options", "left_out"),
    [
        (AdamW, {"ema_decay": 0.5}, "ema"),
        (AdamW, {"amsgrad": True}, "max_exp_avg_sq"),
        (AdamW, {"rounding": "kahan"}, "compensation"),
        (AdamW, {"state_dtype": torch.float32}, "exp_avg in float32"),
        (Lion, {"max_tensor_norm": 1.0}, "max_tensor_norm"),
        (Adafactor, {"beta1": 0.5}, "exp_avg"),
        (AccumulatingAdam, {"rounding": "nearest"}, "rounding"),
    ],
)
def test_what_the_constructor_did_not_ask_for_arrives_or_is_named(kind, options, left_out, tmp_path):
    source, target = trained(of_all(kind, **options)), trained(of_all(kind), steps=0)
    with pytest.raises(ArgumentError, match=f"{left_out}, which the load .*load_planner"):
        by_torchs_planner(source, target, tmp_path / "first")
    target[0].load_state_dict(source[0].state_dict())
    by_our_planner(source, target, tmp_path / "second")
    assert_same_state(stepped(target[1], 1), stepped(source[1], 1))


def test_our_planner_writes_into_blank_state_and_makes_no_second_copy(tmp_path):
    source, target = trained(of_all(AdamW)), trained(of_all(AdamW), steps=0)
    blank = get_optimizer_state_dict(*target)["state"]["0.weight"]["exp_avg"]
    by_our_planner(source, target, tmp_path)
    assert target[1].state[target[0][0].weight]["exp_avg"] is blank


def test_our_planner_loads_a_plain_state_dict_with_a_parameter_that_was_never_stepped(tmp_path):
    def make(model):
        return AdamW8bit([*model.parameters(), torch.zeros(2, device=DEVICE)])

    source, target = make(new_model()), trained(make)[1]
    for param in parameters(source)[:-1]:
        param.grad = torch.ones_like(param)
    source.step()
    dcp.save({"optimizer": source}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": target}, checkpoint_id=tmp_path, planner=load_planner())
    assert_is_unchanged(target, source)


def test_our_planner_refuses_other_groups(tmp_path):
    source, target = trained(Side(AdamW, {}).optimizer), trained(of_all(AdamW))
    with pytest.raises(ArgumentError, match=r"lacks the parameters \['1.weight', '1.bias'\]"):
        by_our_planner(source, target, tmp_path)


def test_our_planner_leaves_out_saved_parameters_only_by_name_and_if_allowed(tmp_path):
    source, target = trained(of_all(AdamW)), trained(lambda model: AdamW(model[1].parameters()), steps=0)
    with pytest.raises(dcp.CheckpointException, match="which the optimizer lacks"):
        by_our_planner(source, target, tmp_path / "refused")
    by_planner(functools.partial(load_planner, allow_partial_load=True), source, target, tmp_path / "allowed")
    got, expected = (optimizer.state[model[1].weight] for model, optimizer in (target, source))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)

    saving = stepped(AdamW([randn(2), randn(2)]), 1)
    dcp.save({"optimizer": saving}, checkpoint_id=tmp_path / "numbered")
    with pytest.raises(dcp.CheckpointException, match="which the optimizer lacks"):
        dcp.load(
            {"optimizer": AdamW(parameters(saving)[1:])},
            checkpoint_id=tmp_path / "numbered",
            planner=load_planner(True),
        )


def test_flattened_state_arrives_or_is_refused(tmp_path):
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    source, target = trained(of_all(AdamW, ema_decay=0.5)), trained(of_all(AdamW, ema_decay=0.5), steps=0)
    by_our_planner(source, target, tmp_path / "same", flat)
    assert_is_unchanged(target[1], source[1])
    for kind in (AdamW, Lion):
        with pytest.raises(dcp.CheckpointException, match="cannot bring new keys"):
            by_our_planner(source, trained(of_all(kind), steps=0), tmp_path / kind.__name__, flat)


@EVERY_LOAD
@pytest.mark.parametrize("saving", [AdamW, AdamW8bit, torch.optim.AdamW])
def test_lion_refuses_adams_checkpoint(load, saving, tmp_path):
    with pytest.raises((ArgumentError, dcp.CheckpointException), match=r"another optimizer|Missing key|lacks exp_avg"):
        load(trained(of_all(saving)), trained(of_all(Lion), steps=0), tmp_path)


OTHER_RULES = [getattr(torch.optim, name) for name in ("SGD", "RMSprop", "NAdam", "RAdam", "Adadelta", "Adafactor")]


@pytest.mark.parametrize("saving", [*OTHER_RULES, AdamW, Lion, Adafactor, AccumulatingAdam])
@pytest.mark.parametrize("kind", [AdamW, Lion, Adafactor, AccumulatingAdam])
def test_another_rules_checkpoint_is_refused_even_before_its_first_step(saving, kind):
    checkpoint, optimizer = saving([randn(2)]).state_dict(), kind([randn(2)])
    if saving is kind:
        optimizer.load_state_dict(checkpoint)
    else:
        with pytest.raises(ArgumentError):
            optimizer.load_state_dict(checkpoint)


def test_a_momentum_that_a_warm_up_wrote_to_the_groups_loads():
    saving, loading = AdamW([randn(2)], lr=0.5), AdamW([randn(2)])
    saving.param_groups[0]["momentum"] = 0.9
    loading.load_state_dict(saving.state_dict())
    assert loading.param_groups[0]["lr"] == 0.5


def test_another_librarys_lion_loads():
    group = {"lr": 0.5, "betas": (0.5, 0.75), "weight_decay": 0.0, "maximize": False, "params": [0]}
    checkpoint = {"state": {0: {"exp_avg": torch.tensor([4.0, -4.0])}}, "param_groups": [group]}
    optimizer = Lion([param := torch.zeros(2, device=DEVICE)])
    optimizer.load_state_dict(checkpoint)
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert_near(param, [-0.5, 0.5])
    assert_near(optimizer.state[param]["exp_avg"], [3.25, -2.75])
    group["maximize"] = True
    with pytest.raises(ArgumentError, match="maximize, which Lion does not take"):
        optimizer.load_state_dict(checkpoint)


def test_bitsandbytes_decay_stays_decoupled_in_adam():
    state = {"step": 1, "state1": torch.zeros(2), "state2": torch.ones(2)}
    group = {"lr": 0.5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.5, "alpha": 0.0, "params": [0]}
    optimizer = Adam([param := torch.ones(2, device=DEVICE)])
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    param.grad = torch.zeros_like(param)
    optimizer.step()
    assert_near(param, [0.75, 0.75])


@WHOLE_LOADS
def test_an_l2_penalty_does_not_become_decoupled(load, tmp_path):
    with pytest.raises(ArgumentError, match="L2 penalty"):
        load(trained(of_all(torch.optim.Adam, weight_decay=0.1)), trained(of_all(AdamW), steps=0), tmp_path)


def test_making_state_for_a_load_leaves_the_weights_alone():
    model = new_model()
    get_optimizer_state_dict(model, Adafactor(model.parameters(), weight_decay=0.5, scale_parameter=False))
    torch.testing.assert_close(model.state_dict(), new_model().state_dict(), rtol=0, atol=0)


def test_adafactor_takes_a_rate_from_each_group():
    param = torch.ones(2, device=DEVICE)
    optimizer = Adafactor([{"params": [param], "lr": 0.25}], relative_step=False, scale_parameter=False)
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert_near(param, [0.75, 0.75])
    with pytest.raises(ArgumentError, match="lr is None"):
        Adafactor([param], relative_step=False)
