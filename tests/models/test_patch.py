import copy
import inspect
import pickle

import diffusers
import peft
import pytest
import torch
from diffusers.models import normalization
from fused_ops_autotune.benchmarking.model_steps import saved_bytes
from support import DEVICE, randn
from tiny_models import FAMILIES, make, outcome

import fused_ops

families = pytest.mark.parametrize("family", FAMILIES)


def patched_copy(model):
    fused_ops.patch(twin := copy.deepcopy(model))
    return twin


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    # A key's bias has a true gradient of zero, so errors are measured against the typical gradient too.
    typical = torch.stack([value.norm() for value in theirs.values()]).median()
    for name, value in theirs.items():
        assert (ours[name] - value).norm() <= 1e-5 * max(value.norm(), typical), name


@families
def test_float32_matches_and_every_site_is_fused(family):
    model, inputs = make(family)
    expected, params, keys = outcome(model, inputs), list(model.parameters()), list(model.state_dict())
    plain_bytes, untouched = saved_bytes(lambda: model(**inputs), params), copy.deepcopy(model)
    report = fused_ops.patch(model)
    assert report.patched
    assert not report.skipped
    assert fused_ops.patch(model) == report
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
    assert inspect.signature(model.forward) == inspect.signature(untouched.forward)
    assert saved_bytes(lambda: model(**inputs), params) < plain_bytes

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_same(outcome(model, inputs), expected)
    assert "aten::layer_norm" not in {event.name for event in profile.events()}
    fused_ops.unpatch(model)
    with fused_ops.record_launches() as launches:
        for plain in (model, untouched):
            torch.testing.assert_close(outcome(plain, inputs)["out"], expected["out"], rtol=0, atol=0)
    assert not launches


@families
def test_with_checkpointing_lora_and_a_deep_copy(family):
    model, inputs = make(family)
    pair = [patched_copy(model), model]
    for one in pair:
        torch.manual_seed(1)
        targets = ["to_q", "to_v", "linear", "proj_out"]
        # A stronger adapter saturates the softmax, which magnifies float32's own error.
        config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
        peft.inject_adapter_in_model(config, one)
        one.enable_gradient_checkpointing()
    clone = copy.deepcopy(pair[0])
    for param in pair[0].parameters():
        param.data.zero_()
    with fused_ops.record_launches() as launches:
        assert_same(outcome(clone, inputs), outcome(model, inputs))
    assert launches


@families
def test_compiles_to_one_graph(family):
    torch.compiler.reset()
    model, inputs = make(family)
    twin = patched_copy(model)
    compiled = torch.compile(twin, fullgraph=True, backend="inductor" if family == "dit" else "aot_eager")
    with fused_ops.record_launches() as launches:
        assert_same(outcome(twin, inputs, compiled), outcome(model, inputs))
    assert launches


@pytest.mark.parametrize("family", ["pixart", "wan2.1", "ltx"])
def test_float64_and_pickled_models_are_right(family):
    model, inputs = make(family)
    twin = pickle.loads(pickle.dumps(patched_copy(model)))
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert_same(outcome(twin.double(), inputs), outcome(model.double(), inputs))


@families
def test_a_model_that_the_first_release_pickled_opens(family):
    model, inputs = make(family)
    today = pickle.dumps(patched_copy(model), protocol=2)  # which spells each path out as a line
    released = today.replace(b"fused_ops.integrations.diffusers.", b"fused_ops.integrations.")
    assert released != today
    with torch.no_grad():
        torch.testing.assert_close(pickle.loads(released)(**inputs), pickle.loads(today)(**inputs), rtol=0, atol=0)


def test_chunked_feed_forward():
    model, inputs = make("sd3")
    model.enable_forward_chunking(1, 0)
    twin, calls = patched_copy(model), []
    twin.transformer_blocks[0].ff.register_forward_hook(lambda *_: calls.append(1))
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert len(calls) == 2


@pytest.mark.parametrize("family", ["pixart", "wan2.1"])
def test_hooks_on_norms_fire_even_if_added_later(family):
    model, inputs = make(family)
    twin = patched_copy(model)
    for one in (twin, model):
        for name, module in one.named_modules():
            if name.endswith(("norm1", "norm2", "norm_out")):
                module.register_forward_hook(lambda _, args, out: out * 2)
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert fused_ops.patch(twin).skipped["norm_out"] == "it has hooks"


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
        with fused_ops.record_launches() as launches:
            twin(**inputs)
    assert not launches


def test_subclasses_and_unknown_versions_are_left_and_reported(monkeypatch):
    model, inputs = make("flux")
    double, single = type(model.transformer_blocks[0]), type(model.single_transformer_blocks[0])
    model.transformer_blocks[0].__class__ = type("Custom", (double,), {})
    original = single.forward
    monkeypatch.setattr(single, "forward", lambda *args, **kwargs: [2 * x for x in original(*args, **kwargs)])
    expected, report = outcome(model, inputs), fused_ops.patch(model)
    assert report.skipped["transformer_blocks.0"] == "Custom is a subclass"
    assert "not a version" in report.skipped["single_transformer_blocks.0"]
    assert_same(outcome(model, inputs), expected)


@pytest.mark.parametrize(
    ("make_module", "arguments"),
    [
        (lambda: normalization.AdaLayerNorm(16, chunk_dim=1), [(2, 5, 16), None, (2, 16)]),
        (lambda: normalization.AdaLayerNorm(16), [(2, 5, 16), None, (16,)]),
        (lambda: normalization.AdaLayerNormContinuous(16, 8, norm_type="rms_norm"), [(2, 5, 16), (2, 8)]),
        (lambda: normalization.AdaLayerNormContinuous(16, 8), [(1, 5, 16), (3, 8)]),
        (lambda: normalization.CogVideoXLayerNormZero(8, 16), [(2, 5, 16), (2, 3, 16), (2, 8)]),
    ],
)
def test_shared_modules_of_any_model(make_module, arguments):
    module = make_module().to(DEVICE)
    for param in module.parameters():
        torch.nn.init.normal_(param, std=0.3)
    arguments = [shape and randn(*shape) for shape in arguments]
    expected = module(*arguments)
    assert fused_ops.patch(torch.nn.Sequential(module)).patched == ["0"]
    torch.testing.assert_close(module(*arguments), expected)


def test_nothing_to_patch():
    with pytest.warns(UserWarning, match="found nothing"):
        fused_ops.patch(torch.nn.Linear(2, 2))
    with pytest.raises(fused_ops.ArgumentError, match=r"pipeline\.transformer"):
        fused_ops.patch("model")
