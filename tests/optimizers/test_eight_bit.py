"""8-bit moments: each step against torch's in float64, and their size, layouts and extreme values."""

import collections
import copy
import math

import pytest
import torch
from eight_bit import BLOCK, assert_same_state, block_dims, give_gradients, moments, stepped
from fused_ops_autotune.benchmarking.memory import bytes_of, peak_growth
from fused_ops_autotune.cases.lists import PARAMETER_SHAPES
from support import DEVICE, FLOATS, Guarded, adamw_oracle, assert_accurate, exact, randn

import fused_ops
from fused_ops import ArgumentError
from fused_ops.optim import Adam, AdamW, AdamW8bit

SIZES = [(4096,), (4097,), (33, 129), (3, 5, 7, 41), (70_001,)]


def assert_next_step_is_right(optimizer, param, **options):
    """The parameter is as accurate as with float moments, and each moment is within one code of the exact one."""
    state = optimizer.state[param]
    t = int(state["step"]) + 1
    expected, exact_state = adamw_oracle(param, param.grad, *moments(state), t, **options)
    optimizer.step()
    assert_accurate(param, expected)
    m, v = moments(state)
    order = block_dims(state)
    by_block = [
        values.permute(order).reshape(-1).split(BLOCK)
        for values in (m, v, exact_state["exp_avg"], exact_state["exp_avg_sq"])
    ]
    for m, v, exact_m, exact_v in zip(*by_block, strict=True):
        octaves_per_code = (exact_v.max() / exact_v.min()).log2() / 255
        assert (v / exact_v).log2().abs().max() <= 1.6 * octaves_per_code + 1e-6  # bits are not quite logarithms
        largest_step = (exact_m.abs() / v.sqrt()).max()
        assert ((m - exact_m).abs() / v.sqrt()).max() <= 4 / 127 * largest_step


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_any_size(every_backend, dtype):
    for shape in SIZES:
        param = randn(*shape, dtype=dtype)
        optimizer = stepped(AdamW8bit([param], lr=0.01, rounding="nearest"), 2)
        give_gradients([param], seed=5)
        assert_next_step_is_right(optimizer, param, lr=0.01)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "layout", [{"order": (0, 2, 3, 1)}, {"order": (3, 2, 1, 0)}, {"padding": 1}, {"step": 2}, {"offset": 3}], ids=str
)
@pytest.mark.parametrize("gradient_layout", ["same", "contiguous"])
def test_any_layout(layout, gradient_layout):
    guarded, shape = Guarded(), (9, 11, 7, 6)
    param = guarded.make(shape, torch.float32, **layout)
    optimizer = stepped(AdamW8bit([param], lr=0.01, ema_decay=0.5), 2)
    param.grad = guarded.make(shape, torch.float32, **(layout if gradient_layout == "same" else {}))
    average = exact(optimizer.state[param]["ema"])
    assert_next_step_is_right(optimizer, param, lr=0.01)
    assert_accurate(optimizer.state[param]["ema"], (average + exact(param)) / 2)
    guarded.check()


def test_the_moments_follow_a_parameter_to_another_layout():
    param = randn(9, 11, 7, 6)
    optimizer = stepped(AdamW8bit([param], lr=0.01), 2)
    param.data = param.to(memory_format=torch.channels_last)
    give_gradients([param], seed=5)
    assert_next_step_is_right(optimizer, param, lr=0.01)


@pytest.mark.emulated
@pytest.mark.parametrize("size", [1e-15, 1.0, 1e15])
def test_gradients_of_any_size_give_the_same_steps(size):
    ours, theirs = torch.zeros(4096, device=DEVICE), torch.zeros(4096, dtype=torch.float64)
    optimizers = [AdamW8bit([ours], eps=1e-20), torch.optim.AdamW([theirs], eps=1e-20)]
    for _ in range(8):
        theirs.grad = size * (torch.randn(4096, dtype=torch.float64) + 1)
        ours.grad = theirs.grad.to(ours)
        for optimizer in optimizers:
            optimizer.step()
    assert (exact(ours) - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.emulated
def test_zero_gradients_move_nothing(every_backend):
    param = randn(4096)
    before, optimizer = param.clone(), AdamW8bit([param], weight_decay=0)
    is_idle = (torch.arange(4096, device=DEVICE) < 1000) | (torch.arange(4096, device=DEVICE) % 3 == 0)
    for _ in range(3):
        param.grad = randn(4096).masked_fill(is_idle, 0)
        optimizer.step()
    assert torch.equal(param[is_idle], before[is_idle])
    assert (param != before)[~is_idle].all()


def step_ratios(gradient, steps, count=8192):
    """Returns each element's last hundred steps, by their root mean square, over those of exact Adam."""
    ours, theirs = torch.zeros(count, device=DEVICE), torch.zeros(count, dtype=torch.float64)
    seed = int(torch.randint(2**31, ()))
    optimizers = [AdamW8bit([ours], weight_decay=0, seed=seed), torch.optim.AdamW([theirs], weight_decay=0)]
    squares = torch.zeros(2, count, dtype=torch.float64)
    for step in range(steps):
        theirs.zero_().grad = gradient(step, torch.randn(count, dtype=torch.float64))
        ours.zero_().grad = theirs.grad.to(ours)
        for optimizer in optimizers:
            optimizer.step()
        if step >= steps - 100:
            squares += torch.stack([exact(ours), theirs]).square()
    return (squares[0] / squares[1]).sqrt()


@pytest.mark.integration
def test_elements_whose_gradients_fade_do_not_stall():
    fades = torch.arange(8192) % 2 == 0
    ratios = step_ratios(lambda step, noise: noise * torch.where(fades & (step >= 300), 0.01, 1), steps=4000)
    assert abs(ratios[fades].median() - 1) < 0.15
    assert abs(ratios[~fades].median() - 1) < 0.15


@pytest.mark.parametrize("outlier", [1e4, 1e15])
def test_an_outlier_leaves_its_neighbours_their_steps(outlier):
    is_hit = torch.arange(8192) % BLOCK == 7
    ratios = step_ratios(lambda step, noise: torch.where(is_hit & (step == 50), outlier, 1e-3 * noise), steps=1000)
    assert abs(ratios[~is_hit].median() - 1) < 0.15
    assert ratios[~is_hit].quantile(0.99) < 3


@pytest.mark.emulated
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_gradient_that_is_not_finite_spoils_only_its_own_element(every_backend, value):
    param = randn(4096)
    optimizer = stepped(AdamW8bit([param]), 2)
    clean = copy.deepcopy(optimizer)
    (clean_param,) = clean.param_groups[0]["params"]
    give_gradients([param], seed=5)
    param.grad[200] = value
    optimizer.step()
    give_gradients([clean_param], seed=5)
    clean.step()
    stepped(optimizer, 2, first=6), stepped(clean, 2, first=6)
    others = torch.arange(4096, device=DEVICE) != 200
    assert param[200].isnan()
    torch.testing.assert_close(param[others], clean_param[others], rtol=0, atol=2e-4)


@pytest.mark.emulated
def test_every_config_gives_the_same_bits():
    def run(**config):
        torch.manual_seed(0)
        params = [randn(*shape, dtype=torch.bfloat16) for shape in SIZES[:4]]
        with fused_ops.use_config("adam8_update", **config):
            return stepped(AdamW8bit(params, lr=0.01), 3)

    expected = run(block=512)
    assert_same_state(run(block=128, blocks_per_program=3), expected)
    assert_same_state(run(block=2048, blocks_per_program=1, num_warps=4), expected)


def test_a_tile_must_hold_whole_blocks():
    param = randn(4096)
    before = param.clone()
    with fused_ops.use_config("adam8_update", block=64), pytest.raises(ArgumentError, match="block"):
        stepped(AdamW8bit([param]), 1)
    assert torch.equal(param, before)


@pytest.mark.emulated
@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
def test_the_first_step_equals_that_with_float_moments_under_every_option(rounding):
    """Moments are rounded only after they have been used."""

    def run(state_dtype):
        torch.manual_seed(0)
        groups = [
            {"params": [randn(4100, dtype=torch.bfloat16), randn(7, dtype=torch.bfloat16)], "ema_decay": 0.5},
            {"params": [randn(50, 100, dtype=torch.bfloat16)], "lr": 0.3, "maximize": True, "weight_decay": 0.1},
        ]
        optimizer = Adam(groups, lr=0.1, eps=1e-3, max_grad_norm=1.0, rounding=rounding, state_dtype=state_dtype)
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0, device=DEVICE), torch.zeros((), device=DEVICE)
        stepped(optimizer, 1)
        return [param for group in groups for param in group["params"]], list(optimizer.ema_parameters())

    torch.testing.assert_close(run(torch.int8), run(torch.float32), rtol=0, atol=0)


@pytest.mark.emulated
def test_a_skipped_step_changes_no_code():
    param = randn(4100)
    optimizer = stepped(AdamW8bit([param], max_grad_norm=1.0), 2)
    before = copy.deepcopy(optimizer)
    param.grad = torch.full_like(param, math.inf)
    optimizer.step()
    assert optimizer.step_skipped
    assert_same_state(optimizer, before)


def test_launches_do_not_grow_with_tensors_or_groups():
    groups = [{"params": [randn(4096), randn(5000)], "lr": 0.1 / number} for number in range(1, 9)]
    with fused_ops.record_launches() as launches:
        stepped(AdamW8bit(groups), 1)
    assert [launch.kernel for launch in launches] == ["adam8_update", "count_steps"]


def test_small_tensors_keep_float32_moments():
    small, large = randn(4095, dtype=torch.bfloat16), randn(4096, dtype=torch.bfloat16)
    optimizer = stepped(AdamW8bit([small, large]), 1)
    assert optimizer.state[small]["exp_avg"].dtype == torch.float32
    assert not optimizer.state[large].keys() & {"exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("name", PARAMETER_SHAPES)
def test_the_real_lists_take_at_most_2_15_bytes_a_parameter(name):
    counts, state_bytes = collections.Counter(PARAMETER_SHAPES[name]), 0
    for shape, count in counts.items():
        param = torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE)
        param.grad, optimizer = param.detach(), AdamW8bit([param])
        optimizer._init_group()
        state_bytes += count * bytes_of(optimizer.state[param].values())
    assert 2 < state_bytes / sum(count * math.prod(shape) for shape, count in counts.items()) <= 2.15


def test_no_float_moments_exist_on_the_first_step():
    param = randn(2**20)
    give_gradients([param], seed=0)
    assert 2 * param.numel() < peak_growth(AdamW8bit([param]).step, DEVICE) < 2.2 * param.numel()


@pytest.mark.integration
def test_a_compiled_step_gives_the_same_bits():
    def optimizer():
        torch.manual_seed(0)
        params = [randn(4100), randn(9), randn(9, 11, 7, 6).to(memory_format=torch.channels_last)]
        return AdamW8bit(params, lr=0.01, max_grad_norm=1.0, ema_decay=0.5)

    compiled = optimizer()
    compiled.step = torch.compile(compiled.step, backend="inductor")
    assert_same_state(stepped(compiled, 3), stepped(optimizer(), 3))


@pytest.mark.parametrize("key", ["exp_avg_sq_codes", "exp_avg_units", "block_order"])
def test_codes_that_lack_a_part_are_refused(key):
    optimizer = stepped(AdamW8bit([param := randn(4096)]), 1)
    before = param.clone()
    del optimizer.state[param][key]
    with pytest.raises(ArgumentError, match="state lacks a key"):
        stepped(optimizer, 1)
    assert torch.equal(param, before)


def test_what_is_refused():
    with pytest.raises(ArgumentError, match="amsgrad is not supported with 8-bit"):
        AdamW([randn(3)], amsgrad=True, state_dtype=torch.int8)
    with pytest.raises(ArgumentError, match=r"expected torch\.int8"):
        AdamW8bit([randn(3)], state_dtype=torch.float32)
    codes = [torch.zeros(4096, dtype=torch.int8, device=DEVICE) for _ in range(2)]
    with pytest.raises(ArgumentError, match=r"exp_avgs.*int8"):
        fused_ops.adamw_step_([randn(4096)], [randn(4096)], codes[:1], codes[1:], [torch.ones(())], lr=0.1)
