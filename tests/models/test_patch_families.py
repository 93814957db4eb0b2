"""Every family, patched, against diffusers' own forwards."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
from diffusers.models import normalization
from fused_ops_autotune.benchmarking.memory import saved_bytes
from support import DEVICE, randn
from tiny_models import FAMILIES, assert_same, kernels_of, make, outcome, patched_copy, sites_fused, with_leaves
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_ops

families = pytest.mark.parametrize("family", FAMILIES)


def those_of(*names):
    """Leaves out the families that this diffusers lacks."""
    return pytest.mark.parametrize("family", [name for name in names if name in FAMILIES])


@families
@pytest.mark.filterwarnings("error:fused_ops")
def test_float32_matches_and_every_site_is_fused(family):
    model, inputs = make(family)
    expected, params, keys = outcome(model, inputs), list(model.parameters()), list(model.state_dict())
    given, _ = with_leaves(model, inputs)
    plain_bytes, untouched = saved_bytes(lambda: model(**given), params), copy.deepcopy(model)
    signatures = [(type(module), inspect.signature(module.forward)) for module in model.modules()]
    report = fused_ops.patch(model)
    assert report.blocks
    assert set(report.blocks) <= set(report.patched)
    assert fused_ops.patch(model) == report
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
    assert [(type(module), inspect.signature(module.forward)) for module in model.modules()] == signatures
    assert saved_bytes(lambda: model(**given), params) < plain_bytes

    assert_same(outcome(model, inputs), expected)
    assert sites_fused(model, inputs) == FAMILIES[family].sites
    kernels = kernels_of(model, inputs)
    assert kernels.count("norm_rope_forward") == FAMILIES[family].rotations
    assert ("gated_activation_forward" in kernels) == family.startswith(("flux2", "z-image", "ovis"))
    assert {f"{name}_forward" for names in report.fused.values() for name in names} == set(kernels)
    assert (report.unfused_blocks, report.left_alone) == ([], [])
    assert sites_fused(untouched, inputs) == 0
    fused_ops.unpatch(model)
    assert sites_fused(model, inputs) == 0
    for plain in (model, untouched):
        torch.testing.assert_close(outcome(plain, inputs)["out"], expected["out"], rtol=0, atol=0)


@those_of("flux", "wan2.1", "qwen-image", "z-image")
def test_with_checkpointing_lora_and_a_deep_copy(family):
    import peft  # which the oldest stack lacks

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
    assert_same(outcome(clone, inputs), outcome(model, inputs))
    assert kernels_of(clone, inputs).count("norm_rope_forward") == FAMILIES[family].rotations


@those_of("flux", "wan2.1")
def test_it_compiles_to_one_graph_and_our_backend_fuses_that(family):
    model, inputs = make(family)
    (twin := patched_copy(model)).compile(fullgraph=True, dynamic=False, backend="fused_ops_eager")
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert kernels_of(twin, inputs).count("norm_rope_forward") == FAMILIES[family].rotations


@those_of("flux", "ltx")
@pytest.mark.filterwarnings("ignore:fused_ops.patch fused nothing")
def test_float64_and_pickled_models_are_right(family):
    model, inputs = make(family)
    twin = pickle.loads(pickle.dumps(patched_copy(model)))
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert sites_fused(twin, inputs) == FAMILIES[family].sites
    assert_same(outcome(twin.double(), inputs), outcome(model.double(), inputs))


@those_of("sd3.5", "ltx")
def test_hooks_on_norms_fire_even_if_added_later(family):
    """The hook reverses the second dimension, so a norm that saw another layout would show."""
    model, inputs = make(family)
    twin, our_calls, their_calls = patched_copy(model), [], []
    outcome(twin, inputs)
    for one, calls in ((twin, our_calls), (model, their_calls)):
        for name, module in one.named_modules():
            if isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm | normalization.RMSNorm):
                module.register_forward_hook(lambda _, args, out: out.flip(1))
                module.register_forward_hook(lambda *_, name=name, calls=calls: calls.append(name))
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert our_calls == their_calls
    assert set(fused_ops.patch(twin).skipped.values()) == {"it has hooks"}


def as_function_of_latents(model, inputs):
    return lambda latents: model(**inputs | {"hidden_states": latents}, return_dict=False)[0]


def gradient_penalty(function, latents):
    (gradient,) = torch.autograd.grad(function(latents.requires_grad_()).square().sum(), latents, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), latents)[0]


def dual_tensors(function, latents):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(latents, latents.cos()))).tangent


TRANSFORMS = {
    "jvp": lambda function, latents: torch.func.jvp(function, (latents,), (latents.cos(),))[1],
    "dual tensors": dual_tensors,
    "grad": lambda function, latents: torch.func.grad(lambda x: function(x).square().sum())(latents),
    "vmap": lambda function, latents: torch.vmap(function)(torch.stack([latents, latents.cos()])),
    "jacobian": lambda function, latents: torch.autograd.functional.jacobian(
        lambda x: function(x).flatten()[:3], latents, vectorize=True
    ),
    "gradient penalty": gradient_penalty,
}


@those_of("flux", "wan2.2")
@pytest.mark.filterwarnings("ignore:fused_ops.patch fused nothing")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_whatever_differentiates_the_plain_model_works_on_a_patched_one(family, transform):
    model, inputs = make(family)
    with sdpa_kernel(SDPBackend.MATH):  # The other attention kernels have only a first derivative.
        ours, theirs = (
            {"out": TRANSFORMS[transform](as_function_of_latents(one, inputs), inputs["hidden_states"].clone())}
            for one in (patched_copy(model), model)
        )
    assert_same(ours, theirs)


@those_of("wan2.1", "dit")
@pytest.mark.filterwarnings("ignore:fused_ops.patch fused nothing")
def test_meta_tensors(family):
    model, inputs = make(family)
    inputs = tree_map_only(
        torch.Tensor, lambda v: v.to("meta", torch.bfloat16 if v.is_floating_point() else None), inputs
    )
    ours, theirs = (one.to("meta", torch.bfloat16)(**inputs).sample for one in (patched_copy(model), model))
    assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)


def test_a_token_count_that_depends_on_data():
    class Selecting(normalization.AdaLayerNormZero):
        def forward(self, x, condition):
            x = x[:, x[0, :, 0] > 0]
            normed, gate, *_ = super().forward(x, emb=condition)
            return x + gate[:, None] * normed

    module, x, condition = Selecting(16).to(DEVICE), randn(2, 9, 16), randn(2, 16)
    x[0, :2, 0] = 1
    expected = module(x, condition)
    report = fused_ops.patch(module)
    torch.testing.assert_close(module(x, condition), expected)
    assert report.fused == {"": ["ada_layer_norm", "gated_residual"]}


@those_of("flux", "qwen-image")
def test_float16_overflow_is_clipped_where_diffusers_clips_it(family):
    model, inputs = make(family)
    seen = []

    def overflow(block, arguments, keywords):
        streams = [name for name in ("hidden_states", "encoder_hidden_states") if keywords.get(name) is not None]
        seen.append((block, keywords | {name: torch.full_like(keywords[name], 65504) for name in streams}))

    blocks = [model.get_submodule(name) for name in fused_ops.patch(model.half()).blocks]
    hooks = [block.register_forward_pre_hook(overflow, with_kwargs=True) for block in blocks]
    outcome(model, inputs)
    for hook in hooks:
        hook.remove()
    assert len(seen) == len(blocks)
    for block, keywords in seen:
        for name, param in block.named_parameters():
            if name.endswith(("net.2.bias", "proj_out.bias")):
                param.data.fill_(60000)
            elif name.endswith(("linear_out.weight", "to_out.weight")):
                param.data.mul_(20000)
        fused = tree_leaves(block(**keywords))
        fused_ops.unpatch(block)
        for ours, theirs in zip(fused, tree_leaves(block(**keywords)), strict=True):
            assert theirs.isfinite().all() == ours.isfinite().all()
        assert fused[0].max() == 65504


def test_chunked_feed_forward():
    model, inputs = make("sd3")
    model.enable_forward_chunking(1, 0)
    twin, calls = patched_copy(model), []
    twin.transformer_blocks[0].ff.register_forward_hook(lambda *_: calls.append(1))
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert len(calls) == 2


def test_pruned_heads():
    """The attention's own count of heads no longer fits its weights."""
    model, inputs = make("sd3.5")
    for block in model.transformer_blocks:
        block.attn.heads = 1
        block.attn.norm_q = block.attn.norm_k = block.attn.norm_added_q = block.attn.norm_added_k = torch.nn.RMSNorm(32)
    assert_same(outcome(patched_copy(model.to(DEVICE)), inputs), outcome(model, inputs))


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
    report = fused_ops.patch(torch.nn.Sequential(module))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.testing.assert_close(module(*arguments), expected)
    # A stream that is broadcast over the samples is left alone.
    assert list(report.skipped if arguments[0].shape[0] == 1 else report.fused) == report.patched == ["0"]
