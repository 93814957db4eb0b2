"""The Q/K norms, rotations and activations of every family."""

import copy
import types

import diffusers
import pytest
import torch
from diffusers.models import attention, embeddings
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.transformers import transformer_flux
from support import DEVICE, randn
from tiny_models import FAMILIES, assert_same, kernels_of, make, outcome, patched_copy

import fused_ops
from fused_ops.runtime.scope import context_for

ON_THE_CPU_BACKEND = context_for(DEVICE).backend.name == "cpu"


def those_of(*names):
    return pytest.mark.parametrize("family", [name for name in names if name in FAMILIES])


@those_of("flux", "flux2", "wan2.1")
def test_fused_projections(family):
    model, inputs = make(family)
    twin = patched_copy(model)
    expected = kernels_of(twin, inputs)
    for one in (model, twin):
        one.fuse_qkv_projections()
    assert kernels_of(twin, inputs) == expected
    assert_same(outcome(twin, inputs), outcome(model, inputs))


def test_wan_with_a_picture_in_its_context():
    options = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    model = diffusers.WanTransformer3DModel(image_dim=6, added_kv_proj_dim=24, **options).to(DEVICE)
    inputs = {"hidden_states": randn(1, 16, 1, 4, 4), "timestep": torch.ones(1, device=DEVICE)}
    inputs |= {"encoder_hidden_states": randn(1, 512, 8), "encoder_hidden_states_image": randn(1, 3, 6)}
    twin = patched_copy(model)
    assert kernels_of(twin, inputs).count("norm_rope_forward") == 2
    assert kernels_of(twin, inputs).count("ada_rms_norm_forward") == 3
    assert_same(outcome(twin, inputs), outcome(model, inputs))


@those_of("flux", "wan2.1")
@pytest.mark.parametrize("how", ["for the model", "in a context"])
def test_the_attention_backend_is_the_one_that_was_chosen(family, how, monkeypatch):
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    def halved(query, key, value, **_):
        return value.mean(1, keepdim=True) / 2 + query * key.mean(1, keepdim=True)

    monkeypatch.setitem(_AttentionBackendRegistry._backends, AttentionBackendName._NATIVE_MATH, halved)
    monkeypatch.setattr(_AttentionBackendRegistry, "_active_backend", AttentionBackendName.NATIVE)
    model, inputs = make(family)
    usual, twin = outcome(model, inputs), patched_copy(model)
    outcome(twin, inputs)
    if how == "for the model":
        for one in (model, twin):
            one.set_attention_backend("_native_math")
        _AttentionBackendRegistry._active_backend = AttentionBackendName.NATIVE
    with attention_backend("native" if how == "for the model" else "_native_math"):
        ours, theirs = outcome(twin, inputs), outcome(model, inputs)
    assert not torch.allclose(theirs["out"], usual["out"])
    assert_same(ours, theirs)


@pytest.mark.device
def test_fluxs_two_kinds_of_block_get_right_gradients_from_the_fastest_attention():
    """cuDNN's is that on an H100. No other test has this many tokens, so none has made its plan for them."""
    model, inputs = make("flux")
    inputs |= {"hidden_states": randn(2, 251, 4), "img_ids": randn(251, 3)}
    expected, got = outcome(model, inputs), outcome(patched_copy(model).bfloat16(), inputs)
    assert (got["input 0"] - expected["input 0"]).norm() < 0.1 * expected["input 0"].norm()


class OwnProcessor:
    """Stands for a user's processor, which relies on the strides of its normalised heads."""

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, *args):
        heads = attn.to_q(hidden_states).unflatten(-1, (attn.heads, -1))
        out = attn.norm_q(heads).view(hidden_states.shape)
        return out if encoder_hidden_states is None else (out, encoder_hidden_states)


class Subclassed(transformer_flux.FluxAttnProcessor):
    def __call__(self, attn, hidden_states, *args):
        return super().__call__(attn, hidden_states.flip(1), *args)


@pytest.mark.parametrize("processor", [OwnProcessor, Subclassed])
@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_users_processor_runs_and_its_norms_are_fused(processor, is_set_first):
    model, inputs = make("flux")
    twin = copy.deepcopy(model)
    if not is_set_first:
        fused_ops.patch(twin)
    for one in (model, twin):
        one.set_attn_processor(processor())
    if is_set_first:
        fused_ops.patch(twin)
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert kernels_of(twin, inputs).count("norm_rope_forward") == {OwnProcessor: 2, Subclassed: 4}[processor]


@pytest.mark.parametrize(("family", "owner"), [("flux", transformer_flux), ("hunyuan-video", embeddings)])
def test_a_replaced_rotary_function_is_called(family, owner, monkeypatch):
    model, inputs = make(family)
    outcome(twin := patched_copy(model), inputs)
    monkeypatch.setattr(owner, "apply_rotary_emb", lambda x, *_, **__: x.flip(-1) * x)
    assert_same(outcome(twin, inputs), outcome(model, inputs))


@those_of("flux")
def test_layerwise_casting_keeps_the_rotations(family):
    model, inputs = make(family)
    twin = patched_copy(model)
    for one in (model, twin):
        one.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    with torch.no_grad(), fused_ops.record_launches() as launches:
        torch.testing.assert_close(twin(**inputs), model(**inputs))
    assert [launch.kernel for launch in launches].count("norm_rope_forward") == FAMILIES[family].rotations


@pytest.mark.parametrize("table", ["learned", "one row", "too short"])
def test_unusual_tables(table):
    block = transformer_flux.FluxSingleTransformerBlock(16, 2, 8).to(DEVICE)
    twin = copy.deepcopy(block)
    fused_ops.patch(twin)
    cos = randn({"learned": 7, "one row": 1, "too short": 5}[table], 8).requires_grad_(table == "learned")
    inputs = randn(1, 4, 16), randn(1, 3, 16), randn(1, 16), (cos, cos.flip(1))
    if table == "too short":
        for one in (block, twin):
            with pytest.raises(RuntimeError):
                one(*inputs)
        return
    ours, theirs = twin(*inputs)[1], block(*inputs)[1]
    torch.testing.assert_close(ours, theirs)
    if table == "learned":
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), cos, retain_graph=True) for out in (ours, theirs)))


@pytest.mark.parametrize("activation", ["geglu", "swiglu"])
def test_the_gated_activations_of_diffusers_own_mlp(activation):
    block = attention.BasicTransformerBlock(16, 2, 8, activation_fn=activation, norm_type="ada_norm_single").to(DEVICE)
    twin, inputs = copy.deepcopy(block), {"hidden_states": randn(2, 5, 16), "timestep": randn(2, 96)}
    report = fused_ops.patch(twin)
    torch.testing.assert_close(twin(**inputs), block(**inputs))
    assert "gated_activation" in report.fused[""]


def _gelu_launches(model, inputs):
    return kernels_of(model, inputs).count("gelu_tanh_forward")


def test_a_tanh_gelu_is_one_launch_on_a_cpu_or_where_it_is_joined():
    """A double block has two, and a single block joins its own to attention's result."""
    model, inputs = make("flux")
    twin = patched_copy(model)
    assert _gelu_launches(twin, inputs) == (3 if ON_THE_CPU_BACKEND else 1)
    with fused_ops.use_backend("torch"):
        assert _gelu_launches(twin, inputs) == 1


def test_attention_of_another_dtype_is_joined_as_torch_would():
    model, inputs = make("flux")
    twin = patched_copy(model)
    outcome(twin, inputs)
    for one in (model, twin):
        one.single_transformer_blocks[0].attn.register_forward_hook(lambda module, arguments, result: result.double())
        one.single_transformer_blocks[0].proj_out.register_forward_pre_hook(lambda module, given: given[0].float())
    torch.testing.assert_close(twin(**inputs), model(**inputs))


def _halved(self, x):
    return x / 2


@pytest.mark.parametrize("change", ["hook", "erf", "module", "method", "forward", "class"])
def test_a_changed_gelu_is_not_bypassed(change, monkeypatch):
    model, inputs = make("flux")
    outcome(twin := patched_copy(model), inputs)
    for one in (model, twin):
        single, mlp = one.single_transformer_blocks[0], one.transformer_blocks[0].ff.net[0]
        if change == "hook":
            for module in (single.act_mlp, mlp):
                module.register_forward_hook(lambda module, arguments, result: 2 * result)
        elif change == "erf":
            single.act_mlp.approximate = mlp.approximate = "none"
        elif change == "module":
            single.act_mlp = torch.nn.ReLU()
        elif change == "method":
            mlp.gelu = torch.relu
        elif change == "forward":
            single.act_mlp.forward = types.MethodType(_halved, single.act_mlp)
        else:
            monkeypatch.setattr(torch.nn.GELU, "forward", _halved)
    assert_same(outcome(twin, inputs), outcome(model, inputs))


@those_of("flux2")
def test_a_silu_with_another_forward_is_not_bypassed(family):
    model, inputs = make(family)
    twin = patched_copy(model)
    for module in (*model.modules(), *twin.modules()):
        if type(module) is torch.nn.SiLU:
            module.forward = types.MethodType(_halved, module)
    assert "gated_activation_forward" not in kernels_of(twin, inputs)
    assert_same(outcome(twin, inputs), outcome(model, inputs))


@pytest.mark.filterwarnings("ignore:fused_ops.patch fused nothing")
def test_a_patched_mlp_takes_a_nested_tensor():
    mlp = attention.FeedForward(16, activation_fn="gelu-approximate").to(DEVICE)
    x = torch.nested.as_nested_tensor([randn(rows, 16) for rows in (2, 3)], layout=torch.jagged)
    torch.testing.assert_close(patched_copy(mlp)(x).values(), mlp(x).values())
