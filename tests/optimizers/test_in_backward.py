"""`step_in_backward` against `backward()`, `step()` and `zero_grad()`."""

import copy
import gc
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from eight_bit import assert_same_state
from fused_ops_autotune.benchmarking.memory import peak_growth
from support import DEVICE, randn
from torch.utils.checkpoint import checkpoint

import fused_ops
from fused_ops import ArgumentError
from fused_ops.errors import warn_once
from fused_ops.optim import Adam, AdamW, AdamW8bit
from fused_ops.torch_internals import is_in_compiled_autograd


class Model(torch.nn.Module):
    """It has tied weights, a weight that is used twice, one that is unused and one that is frozen."""

    def __init__(self, dtype=torch.float32, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64, dtype=dtype, device=DEVICE) for _ in range(6))
        self.layers[4].weight = self.layers[0].weight
        self.layers[1].bias.requires_grad_(False)
        self.reentrant = reentrant

    def block(self, index, x):
        return x + self.layers[index](fused_ops.ada_layer_norm(x, self.layers[3].bias, None)).tanh()

    def forward(self, seed, indices=(0, 1, 2, 1, 3, 4)):
        x = torch.randn(5, 64, generator=torch.Generator().manual_seed(seed)).to(self.layers[0].weight)
        x.requires_grad_()
        for index in indices:
            if self.reentrant is None:
                x = self.block(index, x)
            else:
                x = checkpoint(self.block, index, x, use_reentrant=self.reentrant)
        return x.float().square().mean()


def plain_step(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def fused_step(optimizer, loss, bucket_bytes=0):
    with optimizer.step_in_backward(bucket_bytes):
        loss.backward()


def two_groups(kind, model, **options):
    params = list(model.parameters())
    return kind([{"params": params[:4]}, {"params": params[4:], "lr": 0.02, "seed": 4}], lr=0.01, **options)


OPTIMIZERS = {
    "float32": (torch.float32, AdamW, {"amsgrad": True}),
    "bfloat16": (torch.bfloat16, Adam, {"weight_decay": 0.1, "ema_decay": 0.5}),
    "8-bit": (torch.bfloat16, AdamW8bit, {"rounding": "kahan"}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("bucket_bytes", [0, 20_000, 2**28])
@pytest.mark.parametrize("reentrant", [None, False])
def test_it_gives_the_same_bits(name, bucket_bytes, reentrant):
    dtype, kind, options = OPTIMIZERS[name]
    plain, fused = Model(dtype, reentrant), Model(dtype, reentrant)
    expected, optimizer = two_groups(kind, plain, **options), two_groups(kind, fused, **options)
    for seed in range(3):
        for model in (plain, fused):  # the last layer has only this gradient, and in the first step none
            model(seed + 10, indices=(2, 5) if seed else (2,)).backward()
        plain_step(expected, plain(seed))
        fused_step(optimizer, fused(seed), bucket_bytes)
        assert all(param.grad is None for param in fused.parameters())
        assert_same_state(optimizer, expected)
        assert optimizer.state_dict()["param_groups"] == expected.state_dict()["param_groups"]


@pytest.mark.integration
def test_a_compiled_model_gives_the_same_bits():
    def trained(step):
        model = Model()
        optimizer, block = AdamW(model.parameters(), lr=0.01), torch.compile(model.block, backend="aot_eager")
        model.block = block
        for seed in range(2):
            step(optimizer, model(seed, indices=(0, 1, 4)))
        return optimizer

    assert_same_state(trained(fused_step), trained(plain_step))


def test_gradients_take_about_one_bucket():
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False, device=DEVICE) for _ in range(16)))
    optimizer, x = AdamW(model.parameters()), randn(1, 512)
    plain_step(optimizer, model(x).sum())
    assert peak_growth(lambda: plain_step(optimizer, model(x).sum()), DEVICE) >= 16 * 2**20
    assert peak_growth(lambda: fused_step(optimizer, model(x).sum(), 2 * 2**20), DEVICE) < 3.5 * 2**20


def test_schedulers_and_hooks_see_one_step():
    model, seen = Model(), []
    optimizer = AdamW(model.parameters(), lr=0.01)
    first = model.layers[0].weight
    optimizer.register_step_pre_hook(lambda *_: seen.append(("before", len(optimizer.state))))
    optimizer.register_step_post_hook(lambda *_: seen.append(("after", int(optimizer.state[first]["step"]))))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    fused_step(optimizer, model(0))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert seen == [("before", 0), ("after", 1)]
    assert optimizer.param_groups[0]["lr"] == 0.005
    assert not optimizer.step_skipped


def test_the_hooks_end_with_the_block():
    model = Model()
    optimizer = AdamW(model.parameters())
    fused_step(optimizer, model(0))
    before = copy.deepcopy(optimizer)
    model(1).backward()
    assert model.layers[0].weight.grad is not None
    assert_same_state(optimizer, before)


def test_two_optimizers_share_one_backward():
    plain, fused = Model(), Model()
    expected, optimizers = (
        [AdamW(params[:4], lr=0.01), AdamW(params[4:], lr=0.02)]
        for params in (list(plain.parameters()), list(fused.parameters()))
    )
    plain(0).backward()
    with optimizers[0].step_in_backward(0), optimizers[1].step_in_backward(0):
        fused(0).backward()
    for optimizer, other in zip(optimizers, expected, strict=True):
        other.step()
        assert_same_state(optimizer, other)


def assert_refused(optimizer, message, backward):
    before = copy.deepcopy(optimizer)
    with pytest.raises(ArgumentError, match=message), optimizer.step_in_backward(0):
        backward()
    assert_same_state(optimizer, before)


def test_clipping_is_refused():
    model = Model()
    assert_refused(AdamW(model.parameters(), max_grad_norm=1.0), "every gradient before any update", model(0).backward)


@pytest.mark.parametrize("bucket_bytes", [0, 2**28])
def test_an_overflow_never_reaches_the_weights(bucket_bytes):
    model = Model()
    optimizer = AdamW(model.parameters())
    fused_step(optimizer, model(0))
    before = copy.deepcopy(optimizer)
    fused_step(optimizer, model(1) * 2.0**127 * 2**20, bucket_bytes)
    assert optimizer.step_skipped
    assert_same_state(optimizer, before)


@pytest.mark.parametrize("scale", [4.0, 2.0**127])
def test_a_scaled_loss_is_refused_every_time(scale):
    model, scaler = Model(), torch.amp.GradScaler(DEVICE.type, init_scale=scale)
    optimizer = AdamW(model.parameters())
    for seed in range(2):
        assert_refused(optimizer, "GradScaler", (scaler.scale(model(seed)) / 2).backward)
    fused_step(optimizer, model(0) * torch.tensor(scale / 2**126, device=DEVICE))
    assert not optimizer.step_skipped


def test_a_run_of_skipped_steps_is_an_error_and_single_ones_are_not():
    optimizer = AdamW([weight := randn(3).requires_grad_()])

    def train(factors):
        for factor in factors:
            fused_step(optimizer, (weight * factor).sum())

    train(([math.inf] * 7 + [1.0]) * 2 + [1.0])
    assert optimizer.state[weight]["step"] == 3
    with pytest.raises(RuntimeError, match="8 steps in a row"):
        train([math.nan] * 20)


@pytest.mark.parametrize("option", ["max_grad_norm", "max_tensor_norm"])
def test_step_warns_of_a_run_of_skipped_steps(option):
    optimizer = AdamW([weight := randn(3)], **{option: 1.0})
    weight.grad = torch.full_like(weight, math.nan)

    def train():
        for _ in range(20):
            optimizer.step()

    with pytest.warns(UserWarning, match="8 steps in a row"):
        train()


def test_one_skipped_bucket_is_reported():
    finite, overflowing = randn(3).requires_grad_(), randn(3).requires_grad_()
    optimizer = AdamW([finite, overflowing])
    fused_step(optimizer, finite.sum() + (overflowing * float("inf")).sum())
    assert optimizer.step_skipped
    assert [optimizer.state[param]["step"] for param in (finite, overflowing)] == [1, 0]


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("in_another_thread", [False, True])
def test_the_step_is_whole_when_backward_returns(reentrant, in_another_thread):
    plain, fused = Model(reentrant=reentrant), Model(reentrant=reentrant)
    expected, optimizer = AdamW(plain.parameters()), AdamW(fused.parameters())
    for model in (plain, fused):  # one layer's gradient is all from before, and another's is partly
        model.layers[3].requires_grad_(False)  # reentrant checkpoints may not share it
        model(0, indices=(0, 5)).backward()

    def backward(model):
        loss = model(1, indices=(0, 1))
        return ThreadPoolExecutor(1).submit(loss.backward).result() if in_another_thread else loss.backward()

    backward(plain)
    expected.step()
    with optimizer.step_in_backward():
        backward(fused)
        fused.zero_grad()
        assert_same_state(optimizer, expected)
    assert_same_state(optimizer, expected)


def clip_by_hand(params, limit):
    for param in params:
        if param.grad is not None:
            param.grad.data.clamp_(-limit, limit)


CLIPPERS = [fused_ops.clip_grad_norm_, torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_, clip_by_hand]


@pytest.mark.parametrize("clip", CLIPPERS)
def test_clipping_is_refused_inside_the_block(clip):
    model, other = Model(), torch.nn.Linear(2, 2)
    other(torch.ones(2)).sum().backward()
    with AdamW(model.parameters()).step_in_backward():
        model(0).backward()
        clip(other.parameters(), 100.0)
        with pytest.raises(ArgumentError, match="inside step_in_backward"):
            clip(model.parameters(), 1.0)
        model.zero_grad(set_to_none=False)
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("clip", CLIPPERS)
def test_a_step_pre_hook_that_clips_is_refused(clip):
    model = Model()
    optimizer = AdamW(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: clip(model.parameters(), 1.0))
    model(1, indices=(2,)).backward()
    earlier = model.layers[2].weight.grad
    assert_refused(optimizer, "pre-hook", model(0).backward)
    assert model.layers[2].weight.grad is earlier
    assert model.layers[0].weight.grad is None


def captured_by_a_checkpoint(early, alias):
    return checkpoint(lambda x: (x * alias).exp(), early, use_reentrant=False)


def captured_by_a_reentrant_checkpoint(early, alias):
    return checkpoint(lambda x: (x * alias).exp(), early, use_reentrant=True)


def saved_on_the_cpu(early, alias):
    with torch.autograd.graph.save_on_cpu():
        return (early * alias).exp()


def saved_by_autograd(early, alias):
    return (early * alias).exp()


@pytest.mark.parametrize(
    "use", [captured_by_a_checkpoint, captured_by_a_reentrant_checkpoint, saved_on_the_cpu, saved_by_autograd]
)
@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda weight: weight.data[:]])
def test_a_weight_with_an_alias_waits_until_backward_ends(use, alias):
    def trained(step):
        torch.manual_seed(0)
        weight, early, last = (torch.nn.Parameter(randn(size)) for size in (8, 8, 64))
        optimizer, freed = AdamW([weight, early, last], lr=1.0), []
        early.register_hook(lambda _: freed.append(last.grad is None))
        step(optimizer, ((use(early, alias(weight)) * weight).sum() * last).sum())
        return optimizer, all(freed)

    optimizer, others_did_not_wait = trained(fused_step)
    assert_same_state(optimizer, trained(plain_step)[0])
    assert others_did_not_wait


def test_an_alias_among_the_optimizers_own_parameters_counts_too():
    def trained(step, alias_is_trained=False):
        weight, early = (torch.nn.Parameter(torch.ones(4, device=DEVICE)) for _ in range(2))
        alias = torch.nn.Parameter(weight.data, requires_grad=alias_is_trained)
        optimizer = AdamW([weight, early, alias], lr=0.5)
        step(optimizer, ((early * alias).exp() * weight).sum())
        return optimizer

    assert_same_state(trained(fused_step), trained(plain_step))
    for step in (plain_step, fused_step):
        with pytest.raises(ArgumentError, match="share memory"):
            trained(step, alias_is_trained=True)


def test_neighbours_in_a_flat_buffer_do_not_wait():
    early, last = map(torch.nn.Parameter, randn(8).chunk(2))
    freed = []
    early.register_hook(lambda _: freed.append(last.grad is None))
    fused_step(AdamW([early, last]), (early.sum() * last).sum())
    assert freed == [True]


def test_looking_for_a_scaler_does_not_run_a_checkpointed_region_again():
    gc.collect()  # the scalers of other tests
    weight, factor, runs = randn(3).requires_grad_(), torch.tensor(2.0, device=DEVICE), []

    def region(x):
        runs.append(None)
        return x.sum() * factor

    fused_step(AdamW([weight]), checkpoint(region, weight, use_reentrant=False))
    assert len(runs) == 2


def test_the_averages_are_not_stepped_in_place_of_the_weights():
    model = Model()
    optimizer = AdamW(model.parameters(), ema_decay=0.5)
    fused_step(optimizer, model(0))
    before = copy.deepcopy(optimizer)
    with pytest.raises(RuntimeError, match="inside swap_ema"), optimizer.step_in_backward(), optimizer.swap_ema():
        model(1).backward()
    assert_same_state(optimizer, before)


def test_it_says_when_aliases_keep_most_weights_waiting():
    model = Model()
    held = model.state_dict()
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="state dict that is still held"):
        fused_step(AdamW(model.parameters()), model(0))
    del held


def with_compiled_autograd(backward):
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: backward(), backend="aot_eager")()


@pytest.mark.integration
@pytest.mark.parametrize("bucket_bytes", [0, 2**28])
def test_compiled_autograd_gives_the_same_bits_and_refuses_clipping(bucket_bytes):
    torch.compiler.reset()
    plain = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(DEVICE)
    fused, x = copy.deepcopy(plain), randn(3, 4)
    expected, optimizer = AdamW(plain.parameters(), lr=0.5), AdamW(fused.parameters(), lr=0.5)
    compiled = []
    fused[0].bias.register_hook(torch.compiler.disable(lambda _: compiled.append(is_in_compiled_autograd())))
    for _ in range(2):
        plain_step(expected, plain(x).square().sum())
        loss = fused(x).square().sum()
        with optimizer.step_in_backward(bucket_bytes):
            with_compiled_autograd(loss.backward)
            with pytest.raises(ArgumentError, match="inside step_in_backward"):
                torch.nn.utils.clip_grad_norm_(fused.parameters(), 1.0)
            fused.zero_grad()
        assert_same_state(optimizer, expected)
    assert compiled == [True, True]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("read", [torch.Tensor.detach, lambda weight: weight.data, torch.no_grad()(torch.sin)])
def test_a_checkpointed_region_cannot_read_a_stepped_weight(read, reentrant):
    weight, early = torch.nn.Parameter(randn(8)), torch.nn.Parameter(randn(8))
    optimizer, before = AdamW([weight, early]), early.detach().clone()

    def loss():
        region = checkpoint(lambda x: (x.to(weight) * read(weight)).exp(), early, use_reentrant=reentrant)
        return (region * weight).sum()

    with pytest.raises(RuntimeError, match="already been stepped"):
        fused_step(optimizer, loss())
    assert torch.equal(early, before)
    assert type(weight) is torch.nn.Parameter
    fused_step(optimizer, loss(), bucket_bytes=2**28)
    assert not torch.equal(early, before)


@pytest.mark.integration
def test_a_model_that_is_compiled_whole_gets_a_warning():
    torch.compiler.reset()
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, device=DEVICE) for _ in range(4)))
    with pytest.warns(UserWarning, match="regional compilation"):
        fused_step(AdamW(model.parameters()), torch.compile(model, backend="aot_eager")(randn(4)).sum())
    regional = torch.nn.Sequential(*(torch.compile(layer, backend="aot_eager") for layer in model))
    loss = regional(randn(4)).sum()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fused_step(AdamW(model.parameters()), loss)


def test_a_gradient_that_is_put_back_is_not_used_again():
    """A reducer puts one back, when the caller has said that the gradients are final."""
    weight = randn(3).requires_grad_()
    optimizer = AdamW([weight])

    def backward_and_reduce():
        with optimizer.step_in_backward(0):
            weight.sum().backward()
            weight.grad = torch.ones_like(weight)

    with pytest.raises(RuntimeError, match="after its step"):
        backward_and_reduce()
    assert optimizer.state[weight]["step"] == 1


@pytest.mark.parametrize("bucket_bytes", [0, 2**28])
def test_a_second_gradient_is_refused(bucket_bytes):
    model = Model()
    optimizer = AdamW(model.parameters())
    first, second = model(0), model.layers[0].bias.sum()

    def twice():
        with optimizer.step_in_backward(bucket_bytes):
            first.backward()
            second.backward()

    with pytest.raises(RuntimeError, match="second gradient"):
        twice()


def test_reentrant_checkpointing_of_shared_weights_is_refused():
    model = Model(reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        fused_step(AdamW(model.parameters()), model(0))


def test_step_is_refused_inside_the_block():
    optimizer = AdamW(Model().parameters())
    with pytest.raises(RuntimeError, match="takes the step itself"), optimizer.step_in_backward():
        optimizer.step()


def test_an_exception_leaves_full_buckets_stepped_and_the_rest_untouched():
    def fail(gradient):
        raise OverflowError

    first, waiting, last = (randn(size).requires_grad_() for size in (8, 8, 1024))
    optimizer, before = AdamW([first, waiting, last]), [param.detach().clone() for param in (first, waiting, last)]
    hidden = 2 * first
    hidden.register_hook(fail)
    with pytest.raises(OverflowError):
        fused_step(optimizer, ((hidden * waiting).sum() * last).sum(), bucket_bytes=4096)
    assert [torch.equal(*pair) for pair in zip((first, waiting, last), before, strict=True)] == [True, True, False]
    assert [param.grad is None for param in (first, waiting, last)] == [True, False, True]
    optimizer.zero_grad()
    plain_step(optimizer, first.sum())
    assert optimizer.state[first]["step"] == 1
