"""Adafactor, against a float64 oracle written from its paper's equations. tests/trainers compares transformers' own."""

import copy

import pytest
import torch
from fused_ops_autotune.benchmarking.memory import peak_growth
from support import DEVICE, Guarded, assert_accurate, exact, randn

import fused_ops
from fused_ops import ArgumentError
from fused_ops.optim import Adafactor

MANUAL = {"lr": 0.01, "scale_parameter": False, "relative_step": False}
SHAPES = [
    *[(20, 1032), (9, 1030), (3, 24, 40), (20, 9, 3, 3), (24, 30, 1, 1)],
    *[(600, 1), (1, 600), (1031,), (), (0, 4)],
]
# A shape, and its dimensions from slowest to fastest in memory
LAYOUTS = [
    ((40, 72), (1, 0)),
    ((1032, 9), (1, 0)),
    ((3, 40, 24), (0, 2, 1)),
    ((6, 32, 3, 3), (0, 2, 3, 1)),
    ((3, 24, 40), (1, 0, 2)),
    ((3, 24, 40), (1, 2, 0)),
    ((2, 3, 4, 5, 24, 32), (3, 1, 4, 0, 2, 5)),
    ((5, 4, 3, 6, 2, 2), (3, 4, 1, 0, 5, 2)),
]


class Oracle:
    def __init__(self, param, **options):
        self.p, self.t, self.options = exact(param), 0, Adafactor([torch.zeros(1)], **options).defaults
        self.rows = self.columns = self.squares = self.moment = 0

    def step(self, grad):
        options, g, self.t = self.options, exact(grad), self.t + 1
        if g.numel() == 0:
            return
        decay, squares = 1 - self.t ** options["decay_rate"], g**2 + options["eps"][0]
        if g.dim() < 2:
            estimate = self.squares = decay * self.squares + (1 - decay) * squares
        else:
            self.rows = decay * self.rows + (1 - decay) * squares.sum(-1, keepdim=True)
            self.columns = decay * self.columns + (1 - decay) * squares.sum(-2, keepdim=True)
            estimate = self.rows @ self.columns / self.rows.sum(-2, keepdim=True)
        lr = options["lr"]
        if options["relative_step"]:
            lr = min(1e-6 * self.t if options["warmup_init"] else 0.01, self.t**-0.5)
        if options["scale_parameter"]:
            lr *= max(options["eps"][1], self.p.square().mean().sqrt())
        update = g / estimate.sqrt()
        update *= lr / max(1, update.square().mean().sqrt() / options["clip_threshold"])
        if options["beta1"] is not None:
            update = self.moment = options["beta1"] * self.moment + (1 - options["beta1"]) * update
        self.p = self.p * (1 - lr * options["weight_decay"]) - update


def uneven(param):
    """Rows, columns and matrices differ in size, so that a statistic in the wrong place shows."""
    grad = torch.randn_like(param)
    for dim, size in enumerate(param.shape):
        grad *= (randn(size) * 0.7).exp().view(-1, *[1] * (param.dim() - dim - 1))
    return grad


def assert_follows_the_oracle(params, steps=3, **options):
    optimizer, oracles = Adafactor(params, **options), [Oracle(param, **options) for param in params]
    starts = [exact(param) for param in params]
    for _ in range(steps):
        for param, oracle in zip(params, oracles, strict=True):
            param.grad = uneven(param)
            oracle.step(param.grad)
        optimizer.step()
    for param, oracle, start in zip(params, oracles, starts, strict=True):
        assert_accurate(param, oracle.p)
        assert (exact(param) - oracle.p).norm() <= 1e-3 * (start - oracle.p).norm() + 1e-7 * start.norm()
    return optimizer


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize(
    "options",
    [{}, MANUAL | {"beta1": 0.8, "weight_decay": 0.3, "clip_threshold": 0.5, "decay_rate": -0.5, "eps": (0.1, 1e-3)}],
    ids=["defaults", "manual"],
)
def test_every_rank(options):
    assert_follows_the_oracle([randn(*shape) if shape else randn(1)[0] for shape in SHAPES], steps=2, **options)


def test_a_warm_up_and_the_least_scale():
    assert_follows_the_oracle([randn(8, 80) * 1e-3], warmup_init=True, eps=(1e-30, 500.0))


@pytest.mark.emulated
def test_every_layout_is_stepped_where_it_lies():
    memory = Guarded()
    params = [memory.make(shape, torch.float32, order) for shape, order in LAYOUTS]
    optimizer = assert_follows_the_oracle(params, steps=2)
    memory.check()
    with fused_ops.record_launches(dry_run=True) as launches:
        optimizer.step()
    assert sum(launch.workspace_bytes for launch in launches) < sum(param.nbytes for param in params) / 20


def test_thin_matrices_of_every_rank():
    """Each backend's tiles are cut short along both axes, at each side of every limit between two of them."""
    ranks = [*range(2, 18), 31, 32, 33, 64, 65, 128, 129]
    memory = Guarded()
    params = [memory.make(shape, torch.float32, (0, 1)) for rank in ranks for shape in [(1061, rank), (rank, 1061)]]
    assert_follows_the_oracle(params, steps=2)
    memory.check()


def test_a_matrix_gets_the_same_bits_whatever_is_stepped_with_it():
    """A step in backward puts it in another list than an ordinary step does."""
    params = [randn(*shape) for shape in [(700, 3), (700, 20), (3, 1061), (40, 1061)]]
    alone = copy.deepcopy(params)
    for param, twin in zip(params, alone, strict=True):
        param.grad = twin.grad = uneven(param)
        Adafactor([twin]).step()
    Adafactor(params).step()
    torch.testing.assert_close(params, alone, rtol=0, atol=0)


def assert_sums_are_accurate(param):
    """The step is clipped, and as large as the weights, so that an error in any sum shows in them."""
    options = {"lr": 1.0, "relative_step": False, "clip_threshold": 0.5}
    optimizer, oracle = Adafactor([param], **options), Oracle(param, **options)
    rms = oracle.p.square().mean().sqrt()
    oracle.step(param.grad)
    optimizer.step()
    state, (height, width) = optimizer.state[param], param.shape[-2:]
    assert_accurate(state["exp_avg_sq_row"], oracle.rows.squeeze(-1) / width)
    assert_accurate(state["exp_avg_sq_col"], oracle.columns.squeeze(-2) / height)
    assert_accurate(state["RMS"], rms)
    assert_accurate(param, oracle.p)


@pytest.mark.parametrize("backend", ["default", "torch"])
@pytest.mark.parametrize("values", ["random", "equal"])  # equal terms are all rounded the same way
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((1, 2, 300, 300), (0, 2, 3, 1)),
        ((2, 20_000, 3), (1, 2, 0)),
        ((128, 1500, 2), (1, 2, 0)),
        ((2, 3, 20_000), (1, 2, 0)),
        ((600, 16, 31), (0, 1, 2)),
        ((150_000, 8), (0, 1)),
        ((8, 150_000), (1, 0)),
        ((1, 4_000_000), (0, 1)),
        ((4_000_000, 1), (0, 1)),
    ],
    ids=str,
)
def test_long_sums(shape, order, values, backend, monkeypatch):
    if backend != "default":
        monkeypatch.setenv("FUSED_OPS_BACKEND", backend)
    param, grad = (torch.empty_permuted(shape, order, device=DEVICE) for _ in range(2))
    param.copy_(randn(*shape) if values == "random" else 0.7)
    param.grad = grad.copy_(randn(*shape) if values == "random" else 0.3)
    assert_sums_are_accurate(param)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
def test_a_large_term_does_not_swallow_the_small_ones():
    """A compiler that took sums to be associative would drop their compensation."""
    param = torch.empty_permuted((2, 64, 2), (1, 2, 0), device=DEVICE).fill_(1)
    param[:, 0] = 4096
    param.grad = param.clone()
    assert_sums_are_accurate(param)


def test_a_parameter_with_gaps():
    assert_follows_the_oracle([randn(40, 160)[:, ::2], randn(64)[::2]], **MANUAL)


def test_a_gradient_of_zeros_moves_nothing():
    params = [randn(40, 72), randn(50, 3, 3), randn(9)]
    before, optimizer = copy.deepcopy(params), Adafactor(params)
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    torch.testing.assert_close(params, before, rtol=0, atol=0)


def test_the_launches_do_not_grow_with_the_tensors():
    def launches_for(copies):
        params = [randn(*shape) for shape in SHAPES[:5] * copies]
        for param in params:
            param.grad = param.clone()
        with fused_ops.record_launches() as launches:
            Adafactor(params).step()
        return len(launches)

    assert launches_for(1) == launches_for(20) <= 14  # four are for the narrow matrices


def test_a_step_makes_no_temporary_of_a_parameters_size():
    params = [randn(1024, 2048, dtype=torch.bfloat16), randn(2048, 1024, dtype=torch.bfloat16).T]
    optimizer = Adafactor(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert peak_growth(optimizer.step, DEVICE) < params[0].nbytes / 100
    assert sum(value.nbytes for state in optimizer.state.values() for value in state.values()) < params[0].nbytes / 100


def test_no_config_or_number_of_threads_changes_a_bit():
    def stepped(threads, **config):
        torch.manual_seed(0)
        params, usual = (
            [randn(*shape, dtype=torch.bfloat16) for shape in [(150, 1040), (4200, 12), *SHAPES[1:5]]],
            torch.get_num_threads(),
        )
        for param in params:
            param.grad = uneven(param)
        torch.set_num_threads(threads)
        with fused_ops.use_config("adafactor_update", **config):
            Adafactor(params, **MANUAL).step()
        torch.set_num_threads(usual)
        return params

    torch.testing.assert_close(stepped(1), stepped(3, block_rows=2, block=64), rtol=0, atol=0)


def test_state_of_another_shape_is_refused_before_any_write():
    params = [randn(8, 80), randn(8, 80)]
    optimizer = assert_follows_the_oracle(params, steps=1)
    optimizer.state[params[1]]["exp_avg_sq_col"] = randn(8)
    before = copy.deepcopy(params)
    with pytest.raises(ArgumentError, match=r"exp_avg_sq_col of params\[1\] has shape \[8\]"):
        optimizer.step()
    torch.testing.assert_close(params, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.1}, "relative_step"),
        (MANUAL | {"warmup_init": True}, "warmup_init"),
        ({"relative_step": False}, "lr is None"),
        ({"eps": 1e-8}, "eps is"),
        ({"decay_rate": 0.8}, "decay_rate"),
        ({"clip_threshold": 0}, "clip_threshold"),
        ({"state_dtype": "int8"}, "state_dtype"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ArgumentError, match=message):
        Adafactor([randn(4)], **options)


@pytest.mark.emulated
def test_the_size_of_a_weight_includes_its_kahan_compensation(every_backend):
    shapes = [(9, 1032), (150, 12), (6, 5, 3, 3), (50,)]
    with_buffers, without = ([randn(*shape).bfloat16() for shape in shapes] for _ in range(2))
    optimizer = Adafactor([{"params": with_buffers, "rounding": "kahan"}, {"params": without}])
    for param in with_buffers + without:
        param.grad = torch.randn_like(param)
    optimizer.step()
    for param in with_buffers:
        optimizer.state[param]["compensation"].copy_(param / 512)
    weights = [exact(param) * (1 + 1 / 512) for param in with_buffers] + [exact(param) for param in without]
    optimizer.step()
    for param, weight in zip(with_buffers + without, weights, strict=True):
        assert_accurate(optimizer.state[param]["RMS"], weight.square().mean().sqrt())
