"""Adam and AdamW against torch's."""

import copy
import pickle

import pytest
import torch
from support import DEVICE, assert_near, randn, saved_and_loaded, tensor

import fused_ops
from fused_ops import ArgumentError
from fused_ops.optim import AdamW

both = pytest.mark.parametrize("name", ["Adam", "AdamW"])


def twins(*shapes, dtype=torch.float32):
    params = [randn(*shape, dtype=dtype).requires_grad_() for shape in shapes or [(5, 3), (0,), (40,), ()]]
    return params, copy.deepcopy(params)


def give_gradients(step, *lists, every=1):
    generator = torch.Generator().manual_seed(step)
    for index, params in enumerate(zip(*lists, strict=True)):
        grad = torch.randn(params[0].shape, generator=generator)
        for param in params:
            param.grad = grad.to(param, copy=True) if index or step % every == 0 else None


def train(steps, *optimizers, every=1, schedulers=()):
    for step in steps:
        give_gradients(step, *([p for g in one.param_groups for p in g["params"]] for one in optimizers), every=every)
        for one in (*optimizers, *schedulers):
            one.step()


def assert_same_run(ours, theirs, tolerance=2e-6):
    for group, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        for param, twin in zip(group["params"], other["params"], strict=True):
            assert_near(param, twin, tolerance)
            assert ours.state[param].keys() == theirs.state[twin].keys()
            for key, value in ours.state[param].items():
                assert value.dtype == theirs.state[twin][key].dtype
                assert_near(value, theirs.state[twin][key], tolerance)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@both
def test_groups_missing_gradients_and_added_groups(name):
    pair = []
    for module, params in zip((fused_ops.optim, torch.optim), twins(), strict=True):
        groups = [
            {"params": params[:2], "amsgrad": True},
            {"params": params[2:3], "maximize": True, "betas": (0.5, 0.9)},
        ]
        pair.append(getattr(module, name)(groups, lr=0.05, weight_decay=0.1))
        train(range(3), pair[-1], every=2)
        pair[-1].add_param_group({"params": params[3:], "eps": 0.1, "weight_decay": 0})
    with fused_ops.record_launches() as launches:
        train(range(3, 6), *pair, every=2)
    assert_same_run(*pair)
    each_step = ["adam_update"] if launches[0].backend == "torch" else ["adam_update", "count_steps"]
    assert [launch.kernel for launch in launches] == 3 * each_step
    assert [pair[0].state[group["params"][0]]["step"].item() for group in pair[0].param_groups] == [3, 6, 3]


@both
@pytest.mark.parametrize(
    "options",
    [{}, {"foreach": True}, {"fused": True}, {"capturable": True}, {"lr": torch.tensor(0.1, dtype=torch.float64)}],
    ids=str,
)
def test_one_cycle_schedule(name, options):
    mine, other = twins()
    pair = getattr(fused_ops.optim, name)(mine, **copy.deepcopy(options)), getattr(torch.optim, name)(other)
    train(range(6), *pair, schedulers=[torch.optim.lr_scheduler.OneCycleLR(one, 0.1, total_steps=7) for one in pair])
    assert_same_run(*pair)


@pytest.mark.usefixtures("every_backend")
@both
def test_tensor_lr_and_betas_are_read_on_every_step(name):
    mine, other = twins()
    ours = getattr(fused_ops.optim, name)(mine, tensor(0.5), (tensor(0.5), tensor(0.5)))
    theirs = getattr(torch.optim, name)(other)
    for step, values in enumerate([(0.125, 0.75, 0.875), (0.25, 0.5, 0.9375)]):
        for held, value in zip((ours.param_groups[0]["lr"], *ours.param_groups[0]["betas"]), values, strict=True):
            held.fill_(value)
        theirs.param_groups[0].update(lr=values[0], betas=values[1:])
        train([step], ours, theirs)
    assert_same_run(ours, theirs)


@pytest.mark.emulated
def test_mixed_dtypes():
    params = [tensor([1.0] * 8, dtype).requires_grad_() for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    for param in params:
        param.grad = torch.full_like(param, 1e-4)  # its square underflows in float16
    optimizer = AdamW(params, lr=0.25, weight_decay=0, rounding="nearest")
    optimizer.step()
    for param in params:
        assert_near(param, [0.75] * 8, 1e-4)
    assert [optimizer.state[p]["exp_avg_sq"].dtype for p in params] == [torch.float32, torch.float32, torch.bfloat16]


def test_closure_and_hooks():
    (param,), events = twins((3,))[0], []
    optimizer = AdamW([param])
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))
    optimizer.register_load_state_dict_post_hook(lambda one: events.append(one.state[param]["step"].item()))

    def closure():
        param.sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    optimizer.load_state_dict(optimizer.state_dict())
    assert events == ["before", "after", 1]


@both
@pytest.mark.parametrize("ours_first", [True, False])
def test_checkpoints_cross_both_ways(name, ours_first):
    kinds = [getattr(module, name) for module in (fused_ops.optim, torch.optim)][:: 1 if ours_first else -1]
    params, _ = twins()
    first = kinds[0](params, lr=0.03, amsgrad=True, weight_decay=0.2)
    train(range(2), first)
    second = kinds[1](copy.deepcopy(params))
    second.load_state_dict(saved_and_loaded(first.state_dict()))
    train(range(2, 4), first, second)
    assert_same_run(first, second)


def test_options_that_a_checkpoint_lacks_are_kept():
    mine, other = twins((8,), dtype=torch.bfloat16)
    theirs = torch.optim.AdamW(other, lr=0.5)
    train([0], theirs)
    checkpoint = saved_and_loaded(theirs.state_dict())
    checkpoint["state"][0]["step"] = 1  # as torch 1.11 saved it
    ours = AdamW(mine, ema_decay=0.5, max_grad_norm=2.0, seed=3, state_dtype=torch.float32)
    ours.load_state_dict(checkpoint)
    train([1], ours)
    assert [ours.param_groups[0][key] for key in ("lr", "ema_decay", "max_grad_norm", "seed")] == [0.5, 0.5, 2.0, 3]
    assert ours.state[mine[0]]["step"] == 2
    assert {value.dtype for value in ours.state[mine[0]].values()} == {torch.float32}


EXTRAS = {"lr": 0.01, "max_grad_norm": 1.0, "ema_decay": 0.9, "seed": 2**63 + 5}


@pytest.mark.parametrize("options", [{"state_dtype": torch.float32}, {"rounding": "kahan", "amsgrad": True}], ids=str)
@pytest.mark.parametrize("way", ["state_dict", "pickle", "deepcopy"])
def test_resuming_is_bit_identical(way, options):
    params, _ = twins(dtype=torch.bfloat16)
    unbroken = AdamW(params, **EXTRAS, **options)
    train(range(2), unbroken)
    if way == "state_dict":
        resumed = AdamW(copy.deepcopy(params))
        resumed.load_state_dict(saved_and_loaded(unbroken.state_dict()))
    else:
        resumed = copy.deepcopy(unbroken) if way == "deepcopy" else pickle.loads(pickle.dumps(unbroken))
    train(range(2, 4), unbroken, resumed)
    assert_same_run(unbroken, resumed, 0)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@both
def test_tensor_eps_and_weight_decay(name):
    mine, other = twins()
    ours = getattr(fused_ops.optim, name)(mine, 0.1, eps=tensor(1.0), weight_decay=tensor(0.0))
    theirs = getattr(torch.optim, name)(other, 0.1)
    for step, values in enumerate([{"eps": 0.5, "weight_decay": 0.25}, {"eps": 0.125, "weight_decay": 0.5}]):
        for key, value in values.items():
            ours.param_groups[0][key].fill_(value)
        theirs.param_groups[0].update(values)
        train([step], ours, theirs)
    assert_same_run(ours, theirs)


@pytest.mark.parametrize("name", ["AdamW", "AccumulatingAdam"])
@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01), torch.tensor(0.01, dtype=torch.float64)], ids=repr)
def test_a_schedule_may_end_a_rounding_error_below_zero(name, lr):
    params, _ = twins((3,))
    optimizer = getattr(fused_ops.optim, name)(params, copy.deepcopy(lr))
    train(range(3), optimizer, schedulers=[torch.optim.lr_scheduler.LinearLR(optimizer, 0.3, 0.0, 3)])
    assert optimizer.param_groups[0]["lr"] < 0
    before = params[0].clone()
    train([3], optimizer)
    assert torch.equal(params[0], before)
    optimizer.param_groups[0]["lr"] = lr * -1e-4
    with pytest.raises(ArgumentError, match="lr is -"):
        train([4], optimizer)


def test_tables_follow_replaced_tensors():
    mine, other = twins()
    pair = AdamW(mine, lr=0.1), torch.optim.AdamW(other, lr=0.1)
    train([0], *pair)
    retired = mine[0].data
    before = retired.clone()
    mine[0].data = retired.t().contiguous().t()
    pair[0].state[mine[2]]["exp_avg"] = pair[0].state[mine[2]]["exp_avg"].clone()
    train([1], *pair)
    assert_same_run(*pair)
    assert torch.equal(retired, before)

    model = torch.nn.Linear(4, 4, bias=False, device=DEVICE)
    optimizer = AdamW(model.parameters(), lr=0.25, weight_decay=0)
    for dtype in (torch.float32, torch.float16):
        torch.nn.init.ones_(model.to(dtype).weight)
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
        assert_near(model.weight, torch.full((4, 4), 0.75))


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("clip", [None, 0.5])
def test_grad_scaler(unscale, clip):
    mine, other = twins((9,), (4,))
    ours = AdamW(mine, lr=0.1, max_grad_norm=clip, ema_decay=0.5, fused_unscale=True)
    theirs = torch.optim.AdamW(other, lr=0.1)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
    for factor in (1.0, float("inf"), 1.0):
        before = copy.deepcopy((mine, list(ours.state.values())))
        ours.zero_grad()
        scaler.scale(mine[0].square().sum() + factor * mine[1].sum()).backward()
        if unscale:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        assert ours.step_skipped.item() == (factor != 1)
        if factor != 1:
            torch.testing.assert_close((mine, list(ours.state.values())), before, rtol=0, atol=0)
            continue
        theirs.zero_grad()
        (other[0].square().sum() + other[1].sum()).backward()
        torch.nn.utils.clip_grad_norm_(other, clip or 1e9)
        theirs.step()
    for param, twin in zip(mine, other, strict=True):
        assert_near(param, twin)
        assert_near(ours.state[param]["exp_avg"], theirs.state[twin]["exp_avg"])


@pytest.mark.integration
def test_compiled_step_is_not_recompiled():
    torch.compiler.reset()
    pair = [
        AdamW(
            [{"params": ps[:2], "amsgrad": True}, {"params": ps[2:]}],
            tensor(0.1),
            ema_decay=tensor(0.5),
            max_grad_norm=1.0,
        )
        for ps in twins(dtype=torch.bfloat16)
    ]
    compiled = torch.compile(lambda: pair[0].step(), fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for step in range(4):
            for one in pair:
                one.param_groups[0]["lr"].fill_(0.1 / (step + 1))
                one.param_groups[0]["ema_decay"].fill_(0.2 * step)
                give_gradients(step, [p for group in one.param_groups for p in group["params"]])
            compiled()
            pair[1].step()
            assert pair[0].grad_norm == pair[1].grad_norm
    assert_same_run(*pair, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"eps": -1},
        {"weight_decay": float("nan")},
        {"differentiable": True},
        {"max_grad_norm": -1},
        {"ema_decay": 1.5},
        {"rounding": "up"},
        {"state_dtype": torch.float16},
        {"seed": 0.5},
    ],
    ids=str,
)
def test_bad_options_are_refused_wherever_they_are_set(options):
    (name,), (params, other) = options, twins((3,))
    with pytest.raises(ArgumentError, match=name[:4]):
        AdamW(params, **options)
    optimizer = AdamW(params)
    with pytest.raises(ArgumentError, match=name[:4]):
        optimizer.add_param_group({"params": other, **options})
    optimizer.param_groups[0].update(options)
    with pytest.raises(ArgumentError, match=name[:4]):
        train([0], optimizer)
    assert len(optimizer.param_groups) == 1
    assert torch.equal(params[0], other[0])


def test_sparse_and_complex_are_refused():
    for param, message in [(torch.ones(2, dtype=torch.complex64), "complex64"), (torch.ones(2).to_sparse(), "sparse")]:
        with pytest.raises(ArgumentError, match=message):
            AdamW([param])
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ArgumentError, match="sparse"):
        AdamW(table.parameters()).step()


def test_frozen_integer_parameters_are_passed_over():
    mine, other = twins((3,))
    quantised = torch.nn.Parameter(tensor([7], torch.uint8), requires_grad=False)
    give_gradients(0, mine, other)
    AdamW([quantised, *mine]).step()
    torch.optim.AdamW(other).step()
    assert_near(mine[0], other[0])


@pytest.mark.parametrize("name", ["Adam", "AdamW", "AdamW8bit", "AccumulatingAdam"])
def test_defaults_can_be_passed_back_in(name):
    optimizer = getattr(fused_ops.optim, name)([randn(2)], lr=0.25, seed=3)
    optimizer.load_state_dict(optimizer.state_dict())
    assert type(optimizer)([randn(2)], **optimizer.defaults).defaults == optimizer.defaults


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float64, torch.int8], ids=str)
def test_a_frozen_parameter_may_have_any_dtype(dtype):
    frozen, trained = torch.nn.Parameter(randn(2).to(dtype), requires_grad=False), tensor([1.0])
    optimizer, trained.grad = AdamW([frozen, trained], lr=0.25, weight_decay=0), tensor([1.0])
    optimizer.step()
    assert_near(trained, [0.75])


def _moved_by_the_optimizer(rate):
    optimizer = AdamW([param := tensor([0.0])], betas=(0.0, 0.0), weight_decay=0)
    param.grad = tensor([-1.0])

    def step(number):
        optimizer.param_groups[0]["lr"] = rate(number)
        param.zero_()
        optimizer.step()
        return param.clone()

    return step


def _moved_by_the_function(rate):
    def step(number):
        param, m, v = (torch.zeros(1, device=DEVICE) for _ in range(3))
        fused_ops.adamw_step_([param], [param - 1], [m], [v], [torch.ones(())], lr=rate(number))
        return param

    return step


def _found_from_a_norm(eps):
    x = tensor([[1.0]])
    return lambda number: fused_ops.ada_rms_norm(x, None, None, eps=eps(number))[0] ** -2 - 1


@pytest.mark.integration
@pytest.mark.parametrize("measure", [_moved_by_the_optimizer, _moved_by_the_function, _found_from_a_norm])
def test_a_number_computed_in_compiled_code_does_not_go_stale(measure):
    torch.compiler.reset()
    measured, one = measure(lambda number: 0.5 * number), tensor([1.0])
    compiled = torch.compile(lambda number: (measured(number), one * number))
    assert_near(torch.cat([compiled(number)[0] for number in (0.2, 0.4, 0.6, 0.8)]), [0.1, 0.2, 0.3, 0.4], 1e-5)
