"""A patched model behaves as an unpatched one under copying, pickling, wrapping, hooks and compilation."""

import copy
import functools
import gc
import inspect
import pickle
import sys
import types
import weakref

import accelerate
import diffusers
import pytest
import torch
import torch.distributed as dist
from support import DEVICE, ROOT, python
from tiny_models import FAMILIES, assert_same, kernels_of, make, outcome, patched_copy, sites_fused
from torch._dynamo.testing import CompileCounter
from torch.distributed.fsdp import fully_shard

import fused_ops


def zero_weights(model):
    for param in model.parameters():
        param.data.zero_()


def test_repeated_blocks_compile_as_often_as_unpatched_ones():
    model, inputs = make("flux", layers=3)
    graphs, results = [], []
    for one in (model, patched_copy(model)):
        torch.compiler.reset()  # or the second would know from the first which sizes vary
        one.compile_repeated_blocks(fullgraph=True, backend=(counter := CompileCounter()))
        results.append(outcome(one, inputs))
        graphs.append(counter.frame_count)
    assert graphs[1] == graphs[0] < 6
    assert_same(results[1], results[0])


@pytest.mark.parametrize("patch_first", [False, True])
def test_accelerates_mixed_precision_wrapper_copies_and_unwraps(patch_first):
    model, inputs = make("wan2.1")
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE.type == "cpu")
    expected = outcome(model, inputs)
    prepared = accelerator.prepare(patched_copy(model) if patch_first else model)
    if not patch_first:
        fused_ops.patch(prepared)
    mixed, clone = outcome(prepared, inputs)["out"], copy.deepcopy(prepared)
    bare = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    assert_same(outcome(bare, inputs), expected)
    assert sites_fused(bare, inputs) == FAMILIES["wan2.1"].sites
    zero_weights(prepared)
    torch.testing.assert_close(outcome(clone, inputs)["out"], mixed, rtol=0, atol=0)
    assert sites_fused(clone, inputs) == FAMILIES["wan2.1"].sites


@pytest.mark.parametrize("path", ["", "blocks.0"])
def test_a_class_forward_that_is_replaced_later_keeps_state_on_self(path, monkeypatch):
    model, inputs = make("wan2.1")
    fused_ops.patch(model)
    module = model.get_submodule(path)
    previous = type(module).forward

    def counting(self, *args, **kwargs):
        self.calls = getattr(self, "calls", 0) + 1
        return previous(self, *args, **kwargs)

    monkeypatch.setattr(type(module), "forward", counting)
    assert [sites_fused(model, inputs) for _ in range(2)] == [FAMILIES["wan2.1"].sites] * 2
    assert module.calls == 2


LOAD_AND_RUN = """
import sys, torch
cases = torch.load(sys.argv[1], weights_only=False)
import fused_ops
for model, inputs in cases:
    with fused_ops.record_launches() as launches:
        model(**inputs)
    print(len(launches))
"""


@pytest.mark.integration
def test_a_saved_model_makes_the_same_launches_in_a_new_process(tmp_path):
    """A new process has yet to install the switches."""
    cases = [make("wan2.1"), make("ltx")]
    for model, _ in cases:
        fused_ops.patch(model)
    torch.save(cases, tmp_path / "models.pt")
    printed = python("-c", LOAD_AND_RUN, tmp_path / "models.pt").stdout
    launched = [kernels_of(*case) for case in cases]
    assert list(map(int, printed.split())) == list(map(len, launched))
    assert [len(kernels) - kernels.count("gelu_tanh_forward") for kernels in launched] == [16, 16]


def test_weights_are_freed_without_a_collection():
    model, inputs = make("flux")
    fused_ops.patch(model)
    outcome(model, inputs)
    weights = [weakref.ref(param) for param in model.parameters()]
    gc.disable()
    try:
        del model
        assert [weight for weight in weights if weight() is not None] == []
    finally:
        gc.enable()


def test_a_data_parallel_replica_runs_its_own_layers():
    model, inputs = make("pixart")
    twin = patched_copy(model)
    original = twin.transformer_blocks[0]
    replica = twin.transformer_blocks[0] = original._replicate_for_data_parallel()
    replica._modules, replica._parameters = copy.deepcopy((original._modules, original._parameters))
    zero_weights(original)
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert sites_fused(twin, inputs) == FAMILIES["pixart"].sites


@pytest.fixture
def _one_rank():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.parametrize("patch_first", [False, True])
def test_fully_sharded_blocks(patch_first):
    model, inputs = make("wan2.1")
    twin = patched_copy(model) if patch_first else copy.deepcopy(model)
    mesh = dist.init_device_mesh(DEVICE.type, (1,))
    for module in (*twin.blocks, twin):
        fully_shard(module, mesh=mesh)
    if not patch_first:
        assert not fused_ops.patch(twin).skipped
    for one in (twin, model):
        one(**inputs).sample.square().sum().backward()
    ours = {name: param.grad.full_tensor() for name, param in twin.named_parameters()}
    assert_same(ours, {name: param.grad for name, param in model.named_parameters()})
    assert sites_fused(twin, inputs) == FAMILIES["wan2.1"].sites


@pytest.mark.parametrize("patch_first", [False, True])
def test_caching_hooks(patch_first):
    model, inputs = make("flux")
    twin = patched_copy(model) if patch_first else copy.deepcopy(model)
    for one in (twin, model):
        one.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5))
    assert ("hooked" in fused_ops.patch(twin).skipped.get("transformer_blocks.0", "")) != patch_first
    with torch.no_grad(), twin.cache_context("test"), model.cache_context("test"):
        for _ in range(2):
            torch.testing.assert_close(twin(**inputs).sample, model(**inputs).sample)
        fused_ops.unpatch(twin)
        assert sites_fused(twin, inputs) == 0
    twin.disable_cache()
    assert not fused_ops.patch(twin).skipped
    assert sites_fused(twin, inputs) == FAMILIES["flux"].sites


def test_offloading_hooks_that_come_later_keep_the_blocks_fused():
    model, inputs = make("wan2.1")
    twin = accelerate.cpu_offload(patched_copy(model), DEVICE)
    with torch.no_grad():
        torch.testing.assert_close(twin(**inputs).sample, model(**inputs).sample)
        assert kernels_of(twin, inputs).count("norm_rope_forward") == FAMILIES["wan2.1"].rotations
    assert fused_ops.patch(twin).skipped["blocks.0.norm2"] == "it has hooks"
    accelerate.hooks.remove_hook_from_module(twin, recurse=True)
    report = fused_ops.patch(twin)
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert not report.skipped


@pytest.mark.parametrize("on_class", [False, True])
def test_a_method_can_be_replaced_after_the_first_call(on_class, monkeypatch):
    model, inputs = make("qwen-image")
    outcome(twin := patched_copy(model), inputs)
    blocks = [one.transformer_blocks[0] for one in (twin, model)]

    def replacement(x, *_):
        return x, 0.5

    for owner in [type(blocks[0])] if on_class else blocks:
        monkeypatch.setattr(owner, "_modulate", staticmethod(replacement) if on_class else replacement)
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert "norm_rope_forward" in kernels_of(twin, inputs)


def test_a_norm_class_whose_forward_is_replaced_later_is_called(monkeypatch):
    model, inputs = make("ltx")
    twin = patched_copy(model)
    monkeypatch.setattr(type(model.transformer_blocks[0].norm1), "forward", lambda _, x: x.tanh())
    assert_same(outcome(twin, inputs), outcome(model, inputs))


def test_another_instance_can_still_be_scripted():
    kind = diffusers.models.normalization.AdaLayerNormContinuous
    fused_ops.patch(kind(8, 8))
    other, inputs = kind(8, 8), (torch.randn(2, 3, 8), torch.randn(2, 8))
    torch.testing.assert_close(torch.jit.script(other)(*inputs), other(*inputs))


def test_a_patched_model_exports_without_our_operators():
    model, inputs = make("dit")
    fused_ops.patch(model)
    program = torch.export.export(model, (), inputs | {"return_dict": False})
    assert "fused_ops" not in {getattr(node.target, "namespace", None) for node in program.graph.nodes}
    torch.testing.assert_close(program.module()(**inputs, return_dict=False)[0], model(**inputs).sample)


# Class -> where release 0.1 kept its fused forward, under fused_ops.integrations
FIRST_RELEASE = {
    "AdaLayerNormZero": "adaln_modules.zero",
    "AdaLayerNormZeroSingle": "adaln_modules.zero_single",
    "AdaLayerNormContinuous": "adaln_modules.continuous",
    "SD35AdaLayerNormZeroX": "adaln_modules.dual",
    "BasicTransformerBlock": "dit.block_forward",
    "JointTransformerBlock": "sd3.block_forward",
    "FluxTransformerBlock": "flux.double_forward",
    "FluxSingleTransformerBlock": "flux.single_forward",
    "WanTransformerBlock": "wan.block_forward",
    "LTXVideoTransformerBlock": "ltx.block_forward",
    "DiTTransformer2DModel": "final_norm.model_forward",
    "PixArtTransformer2DModel": "final_norm.model_forward",
    "WanTransformer3DModel": "final_norm.model_forward",
    "LTXVideoTransformer3DModel": "final_norm.model_forward",
}


def pickled_by_the_first_release(model):
    """Sets the attributes that it set, with empty functions under the names that its pickles hold."""
    with pytest.MonkeyPatch.context() as patch:

        @functools.cache
        def module_at(name):
            patch.setitem(sys.modules, name, types.ModuleType(name))
            return sys.modules[name]

        @functools.cache
        def function_at(path):
            function = lambda: None  # noqa: E731
            function.__module__, _, function.__qualname__ = f"fused_ops.integrations.{path}".rpartition(".")
            setattr(module_at(function.__module__), function.__qualname__, function)
            return function

        for module in (model := copy.deepcopy(model)).modules():
            if path := FIRST_RELEASE.get(type(module).__name__):
                forward = functools.partial(function_at("patching._forward"), module, type(module).forward, False)
                forward.__signature__ = inspect.signature(module.forward)
                vars(module).update(forward=forward, _fused_ops_patched=function_at(path))
        return pickle.dumps(model)


@pytest.mark.parametrize("family", ["dit", "pixart", "sd3.5", "flux", "wan2.1", "ltx"])
def test_a_model_that_the_first_release_pickled_loads(family):
    model, inputs = make(family)
    expected = outcome(model, inputs)
    with pytest.warns(UserWarning, match="Call fused_ops.patch on it again"):
        loaded = pickle.loads(pickled_by_the_first_release(model))
    assert_same(outcome(loaded, inputs), expected)
    assert not fused_ops.patch(loaded).skipped
    assert sites_fused(loaded, inputs) == FAMILIES[family].sites
    assert not any("forward" in vars(module) for module in loaded.modules())
    assert_same(outcome(pickle.loads(pickle.dumps(loaded)), inputs), expected)


def test_a_model_that_release_0_2_pickled_loads():
    script = """
import sys, torch, fused_ops
saved = torch.load(sys.argv[1], weights_only=False)
model, inputs = saved["model"], saved["inputs"]
with torch.no_grad(), fused_ops.record_launches() as launches:
    outputs = {name: model[name](**inputs) for name in ("joint", "single")}
    outputs |= {name: model[name](inputs["hidden_states"], inputs["temb"], inputs["temb"]) for name in ("norm", "rms")}
torch.testing.assert_close(outputs, saved["outputs"])
assert sum(launch.kernel.startswith(("ada_", "gated_residual")) for launch in launches) == 10
"""
    python("-c", script, ROOT / "tests/fixtures/pickled-model-0.2.pt")


def test_a_flux_that_release_0_3_pickled_loads():
    script = """
import sys, torch, fused_ops
saved = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad(), fused_ops.record_launches() as launches:
    torch.testing.assert_close(saved["model"](**saved["inputs"]).sample, saved["output"])
assert any(launch.kernel.startswith("norm_rope") for launch in launches)
"""
    python("-c", script, ROOT / "tests/fixtures/pickled-flux-0.3.pt")
