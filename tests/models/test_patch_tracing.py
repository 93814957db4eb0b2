"""What `patch` promises about tracing: the user's code always runs, and nothing about Dynamo stops a run."""

import concurrent.futures
import contextlib
import copy
import enum
import functools
import pickle
import types
import typing
import warnings

import own_models as own
import pytest
import torch
import torch.nn.functional as F
from own_models import FUSED, compare, inputs, loss_of, make, outcome
from support import DEVICE, randn
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.jit._trace import trace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fused_ops
from fused_ops.patching import attention

pytestmark = [pytest.mark.filterwarnings("error:fused_ops"), pytest.mark.usefixtures("_formulas")]


@pytest.fixture
def _formulas(monkeypatch):
    """These tests are of tracing. Those of the families run the kernels."""
    monkeypatch.setenv("FUSED_OPS_BACKEND", "torch")


def new_class(base=own.Block):
    """Returns a class that has never been traced."""

    class Fresh(base):
        def forward(self, x, time, angles):
            return self.compute(x, time, angles)

    return Fresh


def test_blocks_share_one_graph_and_a_new_size_traces_nothing():
    model, twin, report = make(new_class(), depth=3)
    assert (report.blocks, report.fused, report.skipped) == (["blocks.0", "blocks.1", "blocks.2"], {}, {})
    with fused_ops.record_fusions() as traced:
        # At first, the tokens are as many as the batch, and then as a head's elements.
        for sizes in [(2, 2), (2, own.HEAD), (3, 11)]:
            assert compare(model, twin, inputs(*sizes)) == 3 * FUSED
    assert traced.graphs == 1
    assert report.fused == {name: list(dict.fromkeys(FUSED)) for name in report.patched}


def halved(self, x):
    return x / 2


def doubled(module, given, result):
    return 2 * result


def of_attention(model):
    return model.blocks[1].attention


INSTANCE_CHANGES = {
    "a forward hook": lambda model: of_attention(model).norm_q.register_forward_hook(doubled),
    "a pre-hook": lambda model: model.blocks[1].norm2.register_forward_pre_hook(lambda _, given: given[0].flip(1)),
    "a backward hook": lambda model: of_attention(model).q.register_full_backward_hook(lambda _, d, __: (2 * d[0],)),
    "a hook on a container": lambda model: of_attention(model).register_forward_hook(doubled),
    "forward": lambda model: setattr(norm := of_attention(model).norm_k, "forward", types.MethodType(halved, norm)),
    "a method": lambda model: setattr(of_attention(model).norm_k, "scaled", torch.tanh),
    "a module": lambda model: setattr(model.blocks[1], "norm1", nn.Tanh()),
    "a number": lambda model: setattr(of_attention(model).norm_k, "eps", 0.5),
    "eval": lambda model: model.eval(),
    "frozen weights": lambda model: of_attention(model).requires_grad_(False),
}


@pytest.mark.parametrize("change", INSTANCE_CHANGES.values(), ids=INSTANCE_CHANGES.keys())
def test_a_change_to_one_block_after_the_first_call_is_seen(change):
    model, twin, _ = make()
    before, _ = outcome(twin)
    for one in (model, twin):
        change(one)
    assert compare(model, twin)[: len(FUSED)] == FUSED
    with pytest.raises(AssertionError):
        torch.testing.assert_close(outcome(twin)[0], before)


def test_a_weight_that_changes_its_dtype_in_place_is_seen():
    class Casting(own.Layers):
        def forward(self, x, time, angles):
            return self.norm1(x) * (1 + self.down.bias.to(x.dtype)) @ self.attention.q.weight.to(x.dtype)

    model, twin, _ = make(Casting)
    compare(model, twin)
    for one in (model, twin):
        of_attention(one).q.bfloat16()
    torch.testing.assert_close(twin(*inputs()), model(*inputs()))


class Side(enum.Enum):
    LEFT, RIGHT = 1, -1


class Settings:
    factor, is_doubled, offsets, side = 1.0, False, (0, 1), Side.LEFT


@pytest.mark.every_part
def test_a_setting_that_lives_on_a_class_is_seen_when_it_changes(monkeypatch):
    class Reading(own.Layers):
        def forward(self, x, time, angles):
            x = x * Settings.factor * (2 if Settings.is_doubled else 1) + Settings.offsets[0]
            return self.norm1(x if Settings.side is Side.LEFT else -x) * (1 + time[:, None]) + x

    model, twin, _ = make(Reading, depth=1)
    compare(model, twin)
    for name, value in {"factor": 3.0, "is_doubled": True, "offsets": (2, 1), "side": Side.RIGHT}.items():
        monkeypatch.setattr(Settings, name, value)
        assert compare(model, twin) == ["ada_layer_norm"]


def test_an_input_of_any_type_can_be_searched_for_classes():
    """From Python 3.12 on, a TypeVar has room for attributes but no `__dict__`."""

    class Typed(own.Layers):
        def forward(self, x, time, angles, kind=typing.TypeVar("T")):  # noqa: B008
            return self.compute(x, time, angles)

    model, twin, _ = make(Typed, depth=1)
    assert compare(model, twin) == FUSED


def test_cudnns_backward_gets_every_gradient_in_one_layout(monkeypatch):
    """Any attention that runs here stands in for cuDNN's."""

    class Joining(own.Layers):
        def forward(self, x, time, angles):
            heads = (self.norm1(x) * (1 + time[:, None])).unflatten(-1, (own.HEADS, -1)).transpose(1, 2)
            return torch.cat([F.scaled_dot_product_attention(heads, heads, heads), heads], -1)

    def gradient_is_laid_out_as_the_result(model):
        joined, seen = model(*inputs()), []
        node = joined.grad_fn.next_functions[0][0]
        monkeypatch.setattr(attention, "_CUDNN_BACKWARD", node.name())
        node.register_hook(lambda _, given: seen.append(given[0].transpose(1, 2).is_contiguous()))
        joined.square().sum().backward()
        return seen == [True]

    model, twin, _ = make(Joining, depth=1)
    assert [gradient_is_laid_out_as_the_result(one) for one in (model, twin)] == [False, True]
    compare(model, twin)


CODE_CHANGES = {
    "a method of a class": (own.Norm, "scaled", halved),
    "forward of a class": (own.Norm, "forward", halved),
    "forward of one of torch's classes": (nn.LayerNorm, "forward", halved),
    "a processor": (own.Processor, "__call__", lambda self, layers, x, angles: layers.q(x)),
    "a global function": (own, "rotated", lambda x, angles: x.flip(-1)),
    "one of torch's functions": (F, "scaled_dot_product_attention", lambda q, k, v: q * k + v),
    "a function of torch itself": (torch, "square", torch.abs),
    "a method of tensors": (torch.Tensor, "cos", lambda x: x.tanh()),
}


@pytest.mark.parametrize("change", CODE_CHANGES.values(), ids=CODE_CHANGES.keys())
def test_code_that_is_replaced_after_the_first_call_runs(change, monkeypatch):
    model, twin, _ = make()
    compare(model, twin)
    monkeypatch.setattr(*change)
    assert "gated_residual" in compare(model, twin)


def test_a_hook_for_all_modules_sees_every_call():
    (model, twin, report), calls = make(), []
    outcome(twin)
    for one in (model, twin):
        calls.append([])
        with nn.modules.module.register_module_forward_hook(lambda module, *_: calls[-1].append(type(module))):
            outcome(one)
    assert calls[1] == calls[0] != []
    assert "a hook for all modules" in str(report)


def test_a_function_mode_sees_every_call():
    class Names(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls[-1].append(func.__name__)
            return func(*args, **kwargs or {})

    (model, twin, _), calls, given = make(), [], inputs()
    outcome(twin)
    for one in (model, twin):
        calls.append([])
        with Names():
            one(*given)
    assert calls[1] == calls[0] != []


def test_a_hook_that_keeps_state_runs_as_it_is_and_costs_no_more_traces():
    model, twin, report = make()
    calls = []
    for block in twin.blocks:
        block.attention.v.register_forward_hook(lambda *_: calls.append(len(calls)))
    compare(model, twin)
    with fused_ops.record_fusions() as traced:
        assert compare(model, twin, inputs(3, 7)).count("norm_rope") == 4
    assert (calls, traced.graphs) == ([0, 1, 2, 3], 0)
    assert report.skipped == {f"blocks.{number}.attention.v": "it has hooks" for number in range(2)}


def cast_layer_by_layer(model):
    """Keeps the weights in float8, and wraps each layer's forward to cast them, as diffusers' hooks do."""

    def forward(layer, x):
        layer.to(torch.float32)
        result = nn.Linear.forward(layer, x)
        layer.to(torch.float8_e4m3fn)
        return result

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.requires_grad_(False).to(torch.float8_e4m3fn).forward = functools.partial(forward, layer)


def test_every_fusion_survives_a_wrapper_on_each_linear_layer():
    model, twin, _ = make()
    for one in (model, twin):
        cast_layer_by_layer(one)
    with torch.no_grad(), fused_ops.record_launches() as launches:
        torch.testing.assert_close(twin.eval()(*inputs()), model.eval()(*inputs()))
    assert [launch.kernel.removesuffix("_forward") for launch in launches] == 2 * FUSED


def break_at(layer):
    layer.forward = torch.compiler.disable(layer.forward)


CHECKPOINTS = {
    "around the block": {"reentrant": False},
    "reentrant": {"reentrant": True},
    "of its own method": {"block": own.SelfCheckpointingBlock},
    "in its attention too": {"block": functools.partial(own.SelfCheckpointingBlock, own.SelfCheckpointingAttention)},
    "of a part": {"block": own.PartlyCheckpointingBlock},
}


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS.keys())
def test_all_around_a_graph_break_in_a_checkpoint_is_fused(options, breaks):
    model, twin, report = make(**options)
    twin = pickle.loads(pickle.dumps(twin)) if options.get("block") else twin
    for block in twin.blocks if breaks else ():
        break_at(block.attention.v)
    with fused_ops.record_launches() as launches:
        launched = compare(model, twin)
    is_partly = options.get("block") is own.PartlyCheckpointingBlock
    assert launched == 2 * (FUSED + ["ada_layer_norm"] * is_partly)
    assert [launch.kernel for launch in launches].count("norm_rope_backward") == 4
    assert not report.skipped


BETWEEN = {
    "a hook is added": lambda twin, stack: of_attention(twin).norm_q.register_forward_hook(lambda *_: None),
    "a hook for all modules is added": lambda twin, stack: stack.enter_context(
        nn.modules.module.register_module_forward_hook(lambda *_: None)
    ),
    "flops are counted": lambda twin, stack: stack.enter_context(FlopCounterMode(display=False)),
    "it is unpatched": lambda twin, stack: fused_ops.unpatch(twin),
    "Dynamo is reset": lambda twin, stack: torch.compiler.reset(),
}


@pytest.mark.parametrize("change", BETWEEN.values(), ids=BETWEEN.keys())
def test_a_recomputation_stays_fused_whatever_comes_after_its_forward(change):
    model, twin, _ = make(reentrant=False)
    with contextlib.ExitStack() as stack:
        got, launched = outcome(twin, between=lambda: change(twin, stack))
    assert launched == 2 * FUSED
    torch.testing.assert_close(got, outcome(model)[0], rtol=1e-4, atol=1e-5)


def test_each_of_several_forwards_is_recomputed_as_it_ran():
    def gradients(model, patch):
        losses = [loss_of(model, inputs(tokens=3))]
        patch(model)
        losses.append(loss_of(model, inputs(tokens=4)))
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            losses.append(loss_of(model, inputs(tokens=5)))
        with of_attention(model).norm_q.register_forward_hook(lambda *_: None):
            losses.append(loss_of(model, inputs(tokens=6)))
        return torch.autograd.grad(sum(losses), list(model.parameters()))

    model = own.Denoiser(reentrant=False).to(DEVICE)
    got = gradients(copy.deepcopy(model), fused_ops.patch)
    torch.testing.assert_close(got, gradients(model, lambda _: None), rtol=1e-4, atol=1e-5)


def test_a_later_graph_that_suits_an_earlier_block_does_not_recompute_it():
    """The second block's graph ends before the branch, so it has no guard on `is_noisy`."""

    class Branching(own.Layers):
        is_noisy = False

        def weighted(self, normed, time):
            if self.is_noisy:
                torch._dynamo.graph_break()
            return normed * (1 + time[:, None])

        def forward(self, x, time, angles):
            return self.weighted(self.norm1(x), time)

    model, twin, _ = make(Branching, reentrant=False)
    twin.blocks[1].is_noisy = True
    assert compare(model, twin)[0] == "ada_layer_norm"


def test_a_dispatch_mode_sees_the_operators_and_selective_checkpointing_works():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **kwargs or {})

    (model, twin, _), seen = make(new_class(), depth=1), []
    with Seen():
        compare(model, twin)
        with fused_ops.record_fusions() as traced:
            compare(model, twin)
    assert (seen.count("fused_ops::norm_rope"), traced.graphs) == (4, 0)
    keeping = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    for one in (model, twin):
        one.forward = functools.partial(checkpoint, one.blocks[0], use_reentrant=False, context_fn=keeping)
    assert compare(model, twin) == FUSED


def test_code_that_needs_a_new_graph_for_every_call_ends_up_running_as_it_is(monkeypatch):
    class Counting(own.Layers):
        def forward(self, x, time, angles):
            self.calls = f"{getattr(self, 'calls', '')}+"
            return self.norm1(x) * (1 + self.modulation(time)[:, None, : own.WIDTH])

    monkeypatch.setattr("fused_ops.patching.tracer.MOST_TRACES", 3)
    model, twin, report = make(Counting, depth=1, reentrant=False)
    assert [len(compare(model, twin)) for _ in range(4)] == [1, 1, 0, 0]
    assert "traced too often" in str(report)


def failing(*_):
    raise ZeroDivisionError("on purpose")


@pytest.mark.parametrize("place", ["rewrite.editing.keep_strides", "patching.tracer.runnable"])
def test_a_fault_of_ours_never_stops_a_run_and_one_warning_names_it(place, monkeypatch):
    monkeypatch.setattr(f"fused_ops.{place}", failing)

    class Small(own.Layers):
        def forward(self, x, time, angles):
            return self.norm1(x) * (1 + time[:, None])

    model, twin, report = make(Small, reentrant=False)
    with pytest.warns(UserWarning, match="fused nothing in Denoiser: .*ZeroDivisionError") as caught:
        assert [compare(model, twin) for _ in range(2)] == [[], []]
    assert len(caught) == 1
    assert report.unfused_blocks == report.blocks


def test_a_bad_input_gives_eagers_error_and_the_next_call_is_fused():
    model, twin, _ = make(new_class())
    x, time, angles = inputs()
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        twin(x, time[:, :3], angles)
    assert compare(model, twin) == 2 * FUSED


def test_an_error_inside_a_graph_leaves_autocast_and_grad_mode_as_they_were():
    class Indexing(nn.Module):
        def forward(self, x, index):
            with torch.no_grad(), torch.autocast("cpu"):
                picked = x[index]
            return F.layer_norm(x, [4]) * (1 + picked)

    fused_ops.patch(module := Indexing())
    module(torch.ones(2, 4), torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        module(torch.ones(2, 4), torch.tensor([0, 5]))
    assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (True, False)
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_the_users_own_compiled_code_keeps_dynamos_settings():
    def backend(module, _):
        seen.append(torch._dynamo.config.get_config_copy())
        return module.forward

    (model, twin, _), seen = make(new_class()), []
    torch.compile(lambda x: x.cos(), backend=backend)(randn(2))
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    for block in twin.blocks:
        block.down.register_forward_hook(lambda module, given, result: compiled(result) * 0 + result)
    assert compare(model, twin).count("norm_rope") == 4
    assert seen[1:] == seen[:1]


def test_a_stance_does_not_reach_the_patched_blocks():
    model, twin, _ = make(new_class())
    with torch.compiler.set_stance(force_backend=(counter := CompileCounter())):
        assert compare(model, twin) == 2 * FUSED
    assert counter.frame_count == 0


@pytest.mark.parametrize(("backend", "launched"), [("eager", []), ("fused_ops_eager", FUSED)])
def test_under_the_users_own_compile_a_patched_block_is_the_plain_block(backend, launched):
    model, twin, _ = make(new_class(), depth=1)
    outcome(twin)
    twin.compile(backend=backend, fullgraph=True)
    assert compare(model, twin) == launched


RECORDERS = {
    "export": lambda module, given: torch.export.export(module, given).graph,
    "jit": lambda module, given: trace(module, given, check_trace=False).inlined_graph,
    "make_fx": lambda module, given: torch.fx.experimental.proxy_tensor.make_fx(module)(*given).graph,
}


@pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS.keys())
def test_a_recording_has_none_of_our_operators(record):
    _, twin, _ = make()
    outcome(twin)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        text = str(record(twin, inputs()))
    assert "layer_norm" in text
    assert "fused_ops" not in text


def test_symbolic_tracing_sees_the_plain_module():
    class Modulated(nn.Module):
        def forward(self, x, scale):
            return F.layer_norm(x, [4]) * (1 + scale)

    fused_ops.patch(module := Modulated())
    assert "layer_norm" in str(torch.fx.symbolic_trace(module).graph)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def test_a_second_derivative_goes_through_the_operators_and_a_custom_function():
    class Cubing(own.Layers):
        def forward(self, x, time, angles):
            return Cube.apply(self.compute(x, time, angles).tanh())

    def penalty(model):
        x, time, angles = inputs()
        (gradient,) = torch.autograd.grad(loss_of(model, (x, time, angles.requires_grad_())), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, angles, *model.parameters()])

    model, twin, report = make(Cubing, depth=1)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(penalty(twin), penalty(model), rtol=1e-4, atol=1e-6)
    assert report.fused == {"blocks.0": list(dict.fromkeys(FUSED))}


def test_angles_that_require_a_gradient_get_it_and_the_rotation_is_fused():
    model, twin, _ = make(own.SelfCheckpointingBlock)
    x, time, angles = inputs()
    assert compare(model, twin, (x, time, angles.requires_grad_())) == 2 * FUSED


def test_the_first_step_in_backward_is_fused_with_its_forward_inside_the_block():
    _, twin, report = make(reentrant=False)
    with fused_ops.optim.AdamW(twin.parameters()).step_in_backward():
        loss_of(twin, inputs()).backward()
    assert list(report.fused) == report.blocks


def test_adapters_outside_the_model_and_weights_that_are_swapped():
    model, twin, _ = make(own.SelfCheckpointingBlock)
    adapters = []
    for one in (model, twin):
        torch.manual_seed(0)
        adapters.append([own.Adapter(block.attention.v).to(DEVICE) for block in one.blocks])
    twin.blocks[0](*inputs())
    with fused_ops.record_fusions() as traced:
        assert compare(model, twin) == 2 * FUSED
        for one, own_adapters in zip((model, twin), adapters, strict=True):
            first, second = (block.up.weight for block in one.blocks)
            first.data, second.data = second.data, first.data
            own_adapters[0].multiplier = 2.0
        assert compare(model, twin) == 2 * FUSED
    assert traced.graphs == 0
    for own_adapters in adapters:
        own_adapters[1].up.register_forward_hook(doubled)
    compare(model, twin)
    torch.testing.assert_close(adapters[1][1].down.weight.grad, adapters[0][1].down.weight.grad)


def turns_of(angles):
    return torch.polar(torch.ones_like(angles), angles).to(torch.complex128)[:, None]


def ending_in_all_heads(x, angles, _):
    pairs = torch.view_as_complex(x.double().reshape(x.shape[0], x.shape[1], x.shape[2], -1, 2))
    return torch.view_as_real(pairs * turns_of(angles)).flatten(2).to(x.dtype)


def sample_by_sample(x, angles, lengths):
    rows = []
    for sample, length in enumerate(lengths.tolist()):
        pairs = torch.view_as_complex(x[sample, :length].double().reshape(length, x.size(2), -1, 2))
        turned = torch.view_as_real(pairs * turns_of(angles[:length])).flatten(2)
        rows.append(torch.cat([turned, x[sample, length:]]))
    return torch.stack(rows).float()


def sample_by_sample_in_place(x, angles, lengths):
    for sample, length in enumerate(lengths.tolist()):
        pairs = torch.view_as_complex(x[sample, :length].double().reshape(length, x.size(2), -1, 2))
        x[sample, :length] = torch.view_as_real(pairs * turns_of(angles[:length])).flatten(2).to(x.dtype)
    return x


@pytest.mark.parametrize(
    ("rotate", "launches"), [(ending_in_all_heads, 1), (sample_by_sample, 2), (sample_by_sample_in_place, 2)]
)
def test_the_rotations_of_video_trainers(rotate, launches):
    class Rotating(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(own.WIDTH, own.WIDTH)

        def forward(self, x, lengths, angles):
            return rotate(self.layer(x).unflatten(-1, (own.HEADS, -1)), angles, lengths).sin()

    fused_ops.patch(twin := copy.deepcopy(model := Rotating().to(DEVICE)))
    graphs = []
    for tokens, lengths in [(6, [6, 4]), (9, [9, 5])]:
        x, _, angles = inputs(tokens=tokens)
        with fused_ops.record_fusions() as traced:
            assert compare(model, twin, (x, torch.tensor(lengths), angles)) == ["norm_rope"] * launches
        graphs.append(traced.graphs)
    assert graphs[1] == 0


def test_a_last_size_that_varies_gets_no_kernel(monkeypatch):
    class Audio(nn.Module):
        def forward(self, x):
            return x + x.tanh() * F.gelu(x, approximate="tanh") * F.silu(x)

    monkeypatch.delenv("FUSED_OPS_BACKEND")
    fused_ops.patch(module := Audio())
    with pytest.warns(UserWarning, match="last size may vary"), fused_ops.record_launches() as launches:
        module(randn(2, 4, 37))
    assert launches == []


def test_an_empty_batch_runs_as_in_eager():
    class Reshaping(nn.Module):
        def forward(self, x):
            return F.layer_norm(x, [8]).mul(1 + x).reshape(0, 4, 2, 5)

    fused_ops.patch(module := Reshaping())
    assert module(randn(0, 4, 8)).shape == (0, 4, 2, 5)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_may_hold_a_scripted_module():
    model = own.Denoiser()
    model.embedding = trace(nn.Linear(2, 2), torch.ones(2))
    assert fused_ops.patch(model).patched == ["blocks.0", "blocks.1"]
    pipeline = types.SimpleNamespace(components={"transformer": model, "scorer": model.embedding})
    assert fused_ops.patch(pipeline).patched == ["transformer.blocks.0", "transformer.blocks.1"]


def test_a_checkpoint_inside_a_reentrant_one_whose_backward_has_its_own_thread():
    """A GPU's backward has one, in which autograd numbers its nodes from zero."""
    model, twin, _ = make(own.SelfCheckpointingBlock, reentrant=True, depth=1)
    expected, _ = outcome(model)
    given = inputs()
    for _ in range(200):
        given[0].sin()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(loss_of(twin, given).backward).result()
    torch.testing.assert_close(given[0].grad, expected[1], rtol=1e-4, atol=1e-5)
