"""`checkpoint_budget` changes what is held and what is computed again, and nothing else."""

import copy
import dataclasses
import functools
import gc
import math
import pickle
import types
import weakref

import own_models as own
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from own_models import inputs, loss_of
from support import DEVICE
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fused_ops

TOKENS = 8
STREAM = 2 * TOKENS * own.WIDTH * 4
BUDGETS = [0, 3 * STREAM, 9 * STREAM, math.inf]
pytestmark = pytest.mark.filterwarnings("error:fused_ops")


@pytest.fixture(autouse=True)
def _formulas(monkeypatch):
    monkeypatch.setenv("FUSED_OPS_BACKEND", "torch")


class Counter(TorchDispatchMode):
    """Counts attentions and the layers' products, and follows the memory of every result."""

    def __init__(self):
        super().__init__()
        self.attentions, self.products, self.storages = 0, 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.name()
        self.attentions += "scaled_dot_product" in name and "backward" not in name
        self.products += name == "aten::addmm"  # backward's have no bias
        for leaf in tree_leaves(result) if not func.is_view else ():
            if torch.is_tensor(leaf):
                self.storages[StorageWeakRef(leaf.untyped_storage())] = leaf.untyped_storage().nbytes()
        return result

    @property
    def held(self):
        return sum(nbytes for storage, nbytes in self.storages.items() if not storage.expired())


def counted(model, given=None):
    """Returns the bytes that forward left beyond the blocks' results, and the counter after backward."""
    given = given or inputs(tokens=TOKENS)
    with Counter() as counter:
        out = model(*given)
        held = counter.held - len(model.blocks) * out.nbytes
        out.sum().backward()
    return held, counter


def gradients(model, given=None):
    given = given or inputs(tokens=TOKENS)
    loss = loss_of(model, given)
    leaves = [leaf for leaf in (*given, *model.parameters()) if leaf.requires_grad]
    found = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [loss, *found, torch.get_rng_state(), torch.rand(4, device=DEVICE)]


def attention_bytes():
    """Returns the size of an attention's result and statistics. Each of torch's kernels pads those in its own way."""
    given = [torch.ones(2, own.HEADS, TOKENS, own.HEAD, device=DEVICE, requires_grad=True) for _ in "qkv"]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        F.scaled_dot_product_attention(*given)
    return sum(one.untyped_storage().nbytes() for one in saved) - sum(one.nbytes for one in given)


def assert_nothing_changes(model, run=gradients, budgets=BUDGETS):
    fused_ops.patch(model)
    expected = run(model)
    for budget in budgets:
        report = fused_ops.patch(model, checkpoint_budget=budget)
        torch.testing.assert_close(run(model), expected, rtol=0, atol=0)
        assert report.checkpoints.kept_bytes <= budget
    return report.checkpoints


def denoiser(block=own.Block, **options):
    return own.Denoiser(block, **options).to(DEVICE)


def with_adapters(model):
    model.requires_grad_(False)
    layers = [layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and "mod" not in name]
    model.adapters = nn.ModuleList(own.Adapter(layer) for layer in layers).to(DEVICE)
    return model


def with_a_break(model):
    for block in model.blocks:
        block.attention.v.register_forward_hook(lambda *_: None)
    return model


class FlaggedAttention(own.Attention):
    def attend(self, x, angles):
        return self.processor(self, x, angles)

    def forward(self, x, angles):
        if self.gradient_checkpointing:
            return checkpoint(self.attend, x, angles, use_reentrant=False)
        return self.attend(x, angles)


class FlaggedBlock(own.Layers):
    """Its forward names a module, as Z-Image's does, and so is traced and checkpointed whole."""

    def __init__(self):
        super().__init__(FlaggedAttention)
        self.gradient_checkpointing = self.attention.gradient_checkpointing = True

    def forward(self, x, time, angles):
        if self.gradient_checkpointing:
            return checkpoint(self.compute, x.to(self.up.weight.device), time, angles, use_reentrant=False)
        return self.compute(x, time, angles)


class UnflaggedBlock(FlaggedBlock):
    def forward(self, x, time, angles):
        return checkpoint(self.compute, x.to(self.up.weight.device), time, angles, use_reentrant=False)


MODELS = {
    "full fine-tuning": denoiser,
    "adapters": lambda: with_adapters(denoiser()),
    "frozen": lambda: denoiser().requires_grad_(False),
    "a graph break": lambda: with_a_break(denoiser()),
    "adapters and a graph break": lambda: with_a_break(with_adapters(denoiser())),
    "diffusers' style": lambda: denoiser(reentrant=False),
    "kohya's style": lambda: denoiser(functools.partial(own.SelfCheckpointingBlock, own.SelfCheckpointingAttention)),
    "nested flags": lambda: denoiser(FlaggedBlock),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS.keys())
def test_gradients_and_the_random_state_are_the_same_bits(make):
    assert assert_nothing_changes(make()).kept["attention"] == 2


@pytest.mark.parametrize("name", ["full fine-tuning", "adapters"])
def test_under_autocast_with_backward_outside_it(name):
    def run(model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            losses = [loss_of(model, inputs(tokens=tokens)) for tokens in (TOKENS, 5)]
        trained = [param for param in model.parameters() if param.requires_grad]
        return [torch.autograd.grad(sum(losses), trained, retain_graph=True) for _ in range(2)]

    spending = assert_nothing_changes(MODELS[name](), run)
    assert spending.kept_bytes < 2 * 10 * STREAM / 2  # so no cast of a weight is among them


def test_frozen_first_blocks_keep_nothing():
    model = denoiser(depth=3)
    model.blocks[0].requires_grad_(False)
    x, time, angles = inputs(tokens=TOKENS)
    spending = assert_nothing_changes(model, lambda model: gradients(model, (x.detach(), time, angles)))
    assert spending.kept["attention"] == 2


@pytest.mark.parametrize("name", ["frozen", "diffusers' style", "kohya's style", "nested flags"])
def test_the_budget_holds_and_is_spent_in_order_and_nothing_runs_three_times(name):
    model, attention, seen = MODELS[name]().requires_grad_(False), attention_bytes(), []
    # Then the first of two attentions; both; and every product that is needed.
    for budget in (0, attention, 2 * attention, math.inf):
        report = fused_ops.patch(model, checkpoint_budget=budget)
        held, counter = counted(model)
        assert held == report.checkpoints.kept_bytes <= budget
        seen.append((counter.attentions, counter.products))
    # A block has seven products. No gradient needs the result of its last.
    assert seen == [(4, 14 + 12), (3, 14 + 12), (2, 14 + 12), (2, 14)]
    assert (report.checkpoints.saved_share, report.checkpoints.not_needed) == (1, 2)
    assert "100% of the recomputation was saved" in str(report)


def test_a_product_that_narrows_is_kept_before_the_others():
    model = denoiser()
    report = fused_ops.patch(model, checkpoint_budget=2 * (STREAM + attention_bytes()))
    counted(model)
    assert report.checkpoints.kept == {"attention": 2, "product": 2}
    # In multiplications for each token of a block, at a width of 1: attention's, q, k, v, out, up and down.
    attention, products = 2 * TOKENS / own.WIDTH, 4 + 4 + 2 + 6 / TOKENS
    assert report.checkpoints.saved_share == pytest.approx((attention + 2) / (attention + products))


def test_a_larger_image_keeps_less_with_no_new_trace_and_two_forwards_share_the_budget():
    model = denoiser()
    report = fused_ops.patch(model, checkpoint_budget=f"{8 * STREAM / 1024} KiB")
    counted(model)
    small = sum(report.checkpoints.kept.values())
    with fused_ops.record_fusions() as traced, Counter() as counter:
        outs = [model(*inputs(tokens=2 * TOKENS))]
        assert 0 < sum(report.checkpoints.kept.values()) < small
        outs.append(model(*inputs(tokens=2 * TOKENS)))
    assert traced.graphs == 0
    assert counter.held <= 8 * STREAM + 2 * (3 * outs[0].nbytes + 512)  # and each forward's inputs and results


def test_a_forward_with_no_backward_leaks_nothing():
    model = denoiser()
    report = fused_ops.patch(model, checkpoint_budget=9 * STREAM)
    given, kept = inputs(tokens=TOKENS), []
    model(*given)
    gc.disable()
    try:
        with Counter() as counter:
            for _ in range(3):
                model(*given)
                kept.append(report.checkpoints.kept_bytes)
        assert counter.held == 0
        weight = weakref.ref(model.blocks[0].up.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert kept == [kept[0]] * 3 != [0] * 3


def test_without_gradients_there_is_no_checkpoint_and_unpatch_gives_the_models_own_back():
    model = denoiser(reentrant=False)
    report = fused_ops.patch(model, checkpoint_budget=math.inf)
    with torch.no_grad():
        model(*inputs())
    assert report.checkpoints.kept == {}
    assert counted(pickle.loads(pickle.dumps(model)))[1].attentions == 2
    fused_ops.unpatch(model)
    assert counted(model)[1].attentions == 4


def test_a_reentrant_checkpoint_stays_and_the_report_says_so():
    def run(model):
        model.zero_grad()
        loss_of(model, inputs()).backward()
        return [param.grad for param in model.parameters()]

    assert_nothing_changes(model := denoiser(reentrant=True), run, budgets=[math.inf])
    assert "use_reentrant=False" in str(fused_ops.patch(model))


def test_a_checkpoint_with_no_flag_around_one_that_has_a_flag():
    assert_nothing_changes(denoiser(UnflaggedBlock), budgets=[0, math.inf])


def test_results_of_a_tensor_subclass_are_computed_again_and_reported():
    class Tagged(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    tagged = torch.compiler.disable(lambda q: q.as_subclass(Tagged))
    model = attending_with(lambda q, k, v: FlashAttention.apply(tagged(q), k, v))
    assert assert_nothing_changes(model, budgets=[math.inf]).unsafe == 2


def test_a_checkpoint_around_several_blocks_and_other_work():
    class Grouped(own.Denoiser):
        def forward(self, *given):
            return checkpoint(lambda *given: super(Grouped, self).forward(*given).sin(), *given, use_reentrant=False)

    assert_nothing_changes(Grouped().to(DEVICE), budgets=[0, math.inf])


@dataclasses.dataclass
class Given:
    x: torch.Tensor
    time: torch.Tensor
    angles: torch.Tensor


class BoxedBlock(own.Layers):
    def forward(self, box):
        return self.compute(box.x, box.time, box.angles)


class BoxedDenoiser(own.Denoiser):
    box = Given

    def forward(self, x, time, angles):
        for block in self.blocks:
            x = block(self.box(x=x, time=time, angles=angles))
        return x


@pytest.mark.parametrize("box", [Given, types.SimpleNamespace])
def test_tensors_inside_an_object_get_their_devices_dropout_and_autocast_again(box):
    def run(model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = loss_of(model, inputs())
        return torch.autograd.grad(loss, list(model.parameters()))

    model = BoxedDenoiser(BoxedBlock).to(DEVICE)
    model.box = box
    assert assert_nothing_changes(model, run, budgets=[0, math.inf]).kept["attention"] == 2


def test_a_write_to_an_input_inside_a_dataclass_is_refused():
    fused_ops.patch(model := BoxedDenoiser(BoxedBlock).to(DEVICE), checkpoint_budget=0)
    x, time, angles = inputs()
    loss = loss_of(model, (x, time, angles))
    angles.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class FlashAttention(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, q, k, v):
        FlashAttention.calls += 1
        out = (q * k + v) * torch.rand(q.shape[-1], device=q.device)
        ctx.save_for_backward(q, k, out, out.sum(-1))
        return out

    @staticmethod
    def backward(ctx, gradient):
        q, k, out, sums = ctx.saved_tensors
        return gradient * k, gradient * q * sums[..., None], gradient * out


def attending_with(attend):
    def process(attention, x, angles):
        q, k, v = (layer(x).unflatten(-1, (own.HEADS, -1)) for layer in (attention.q, attention.k, attention.v))
        return attention.out(attend(q, k, v).flatten(2))

    model = denoiser()
    for block in model.blocks:
        block.attention.processor = process
    return model


@torch.library.custom_op("test_budget::fusion_attention", mutates_args=())
def fusion_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    FlashAttention.calls += 1
    return q * k + v, q.sum(-1)


fusion_attention.register_fake(lambda q, k, v: (torch.empty_like(q), q.sum(-1)))
fusion_attention.register_autograd(
    lambda ctx, d, _: (d * ctx.saved_tensors[0], d * ctx.saved_tensors[1][..., None], d),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1], output[1]),
)
ATTENTIONS = {
    "a custom function": lambda q, k, v: FlashAttention.apply(q, k, v),
    "a custom op": lambda q, k, v: torch.ops.test_budget.fusion_attention(q, k, v)[0],
    "dropout": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.5),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_any_attention_is_kept_and_later_draws_are_the_same(name):
    model = attending_with(ATTENTIONS[name])
    assert assert_nothing_changes(model).kept["attention"] == 2
    FlashAttention.calls = 0
    gradients(model)
    assert FlashAttention.calls == (0 if name == "dropout" else 2)


def test_a_result_that_is_overwritten_is_computed_again_and_reported():
    model = attending_with(lambda q, k, v: F.scaled_dot_product_attention(q.mul_(2), k, v))
    spending = assert_nothing_changes(model)
    assert spending.unsafe == 2
    assert "2 results were not safe to keep" in str(spending)


class ScalingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, scratch):
        scratch.mul_(2)
        return v.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def test_an_attention_that_writes_to_an_argument_is_computed_again():
    def attend(q, k, v):
        scratch = k.detach().clone()
        return ScalingAttention.apply(v, scratch) * scratch

    assert assert_nothing_changes(attending_with(attend), budgets=[math.inf]).unsafe == 2


def test_an_attention_that_is_first_traced_between_a_forward_and_its_backward():
    class LateAttention(ScalingAttention):
        pass

    def attend(q, k, v):
        return LateAttention.apply(v, k.detach().clone())

    untraced = torch.compiler.disable(attend)
    model = attending_with(lambda q, k, v: untraced(q, k, v))
    model.blocks[1] = attending_with(attend).blocks[1]
    fused_ops.patch(plain := copy.deepcopy(model))
    fused_ops.patch(model, checkpoint_budget=math.inf)
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=0, atol=0)


def test_a_weight_that_is_overwritten_is_refused_after_a_graph_break_too():
    fused_ops.patch(model := with_a_break(denoiser()), checkpoint_budget=0)
    out = model(*inputs())
    with torch.no_grad():
        model.blocks[0].up.weight.add_(1)
    with pytest.raises(RuntimeError, match="input or weight has been modified"):
        out.sum().backward()


def test_a_product_that_is_only_written_to_the_users_tensor_is_needed():
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.cache = nn.Linear(4, 4, device=DEVICE).requires_grad_(False), torch.zeros(3, 4).to(DEVICE)

        def forward(self, x):
            torch.add(self.layer(x.detach()), 1, out=self.cache)
            return F.silu(x) * x.sin()

    report = fused_ops.patch(model := Caching(), checkpoint_budget=0)
    x = torch.ones(3, 4, device=DEVICE, requires_grad=True)
    model(x).sum().backward()
    assert report.checkpoints.not_needed == 0
    torch.testing.assert_close(model.cache, model.layer(x.detach()) + 1)


def test_an_input_that_is_overwritten_is_refused():
    fused_ops.patch(model := denoiser(), checkpoint_budget=0)
    x, time, angles = inputs()
    out = model(x, time, angles)
    time.add_(1)
    with pytest.raises(RuntimeError, match="input or weight has been modified"):
        out.sum().backward()


def test_a_block_of_one_graph_is_recomputed_with_the_numbers_of_its_forward():
    def run(model):
        for adapter in model.adapters:
            adapter.multiplier = 0.5
        loss = loss_of(model, inputs())
        for adapter in model.adapters:
            adapter.multiplier = 2.0
        model.eval()
        found = torch.autograd.grad(loss, list(model.adapters.parameters()))
        model.train()
        return found

    assert_nothing_changes(with_adapters(denoiser()), run)


def test_weights_that_are_swapped_between_forward_and_backward():
    def run(model):
        loss, moved = loss_of(model, inputs()), []
        for param in model.blocks.parameters():
            moved.append(StorageWeakRef(param.untyped_storage()))
            param.data = param.data.clone()
        assert all(storage.expired() for storage in moved)
        return torch.autograd.grad(loss, list(model.adapters.parameters()))

    model = with_adapters(denoiser())
    fused_ops.patch(model)
    expected = torch.autograd.grad(loss_of(model, inputs()), list(model.adapters.parameters()))
    fused_ops.patch(model, checkpoint_budget=math.inf)
    torch.testing.assert_close(run(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", ["FSDP2", "DDP", "step_in_backward"])
def test_whole_steps(wrapper):
    def trained(model, budget):
        fused_ops.patch(model, checkpoint_budget=budget)
        for module in (*model.blocks, model) if wrapper == "FSDP2" else ():
            fully_shard(module, mesh=dist.init_device_mesh(DEVICE.type, (1,)), reshard_after_forward=True)
        run = nn.parallel.DistributedDataParallel(model) if wrapper == "DDP" else model
        optimizer = fused_ops.optim.AdamW(model.parameters(), lr=0.1)
        for _ in range(2):
            loss = loss_of(run, inputs(tokens=TOKENS))
            if wrapper == "step_in_backward":
                with optimizer.step_in_backward(0):
                    loss.backward()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return [getattr(param, "_local_tensor", param) for param in model.parameters()]

    model = denoiser()
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        expected, *others = (trained(copy.deepcopy(model), budget) for budget in (None, *BUDGETS))
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(others, [expected] * len(others), rtol=0, atol=0)


@pytest.mark.parametrize(("size", "nbytes"), [("6GiB", 6 * 2**30), ("1.5 MB", 1.5e6), ("12", 12), ("inf", math.inf)])
def test_sizes(size, nbytes):
    assert fused_ops.patch(denoiser(), checkpoint_budget=size).checkpoints.budget == nbytes


@pytest.mark.parametrize("size", [-1, math.nan, True, "6 gigs", "", "6G", [1]], ids=repr)
def test_a_bad_size_is_refused_before_anything_is_patched(size):
    model = denoiser()
    with pytest.raises(fused_ops.ArgumentError, match="checkpoint_budget is"):
        fused_ops.patch(model, checkpoint_budget=size)
    assert b"fused_ops" not in pickle.dumps(model)
