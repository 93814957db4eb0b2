"""What `patch` takes, and what it says about it."""

import pickle

import diffusers
import pytest
import torch
from support import DEVICE
from tiny_models import FAMILIES, HEADS, assert_same, count_sites, make, outcome, sites_fused

import fused_ops

pytestmark = pytest.mark.filterwarnings("error:fused_ops")
BACKEND = 'backend="fused_ops"'


def replace_forward(monkeypatch, kind):
    """Changes a forward, as a release of diffusers might."""
    original = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: [2 * x for x in original(*args, **kwargs)])


def test_a_patched_final_norm_alone_is_no_success(monkeypatch):
    model, _ = make("qwen-image")
    replace_forward(monkeypatch, type(model.transformer_blocks[0]))
    with pytest.warns(UserWarning, match=f"(?s)1 of 1 transformer blocks unfused.*not a version.*{BACKEND}") as caught:
        report = fused_ops.patch(model)
    assert caught[0].filename == __file__
    assert (report.patched, report.unfused_blocks) == (["norm_out"], ["transformer_blocks.0"])
    assert str(report).startswith("0 of 1 transformer blocks fused")


def test_the_blocks_of_an_unknown_family_are_named():
    model = diffusers.CogVideoXTransformer3DModel(**HEADS, time_embed_dim=8, text_embed_dim=8, sample_frames=1)
    with pytest.warns(UserWarning, match=f"(?s)2 of 2 transformer blocks unfused.*CogVideoXBlock.*{BACKEND}"):
        report = fused_ops.patch(model)
    assert "transformer_blocks.0.norm1" in report.patched
    assert report.unfused_blocks == list(report.skipped) == ["transformer_blocks.0", "transformer_blocks.1"]
    assert "transformer_blocks.1: fused_ops has no forward for CogVideoXBlock" in str(report)
    assert BACKEND in str(report)


def test_home_written_blocks_are_named():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = torch.nn.MultiheadAttention(4, 1)

    with pytest.warns(UserWarning, match=f"(?s)found nothing.*{BACKEND}"):
        assert fused_ops.patch(torch.nn.Sequential(torch.nn.Linear(4, 4), Layer())).unfused_blocks == ["1"]


def test_a_few_unfused_blocks_are_reported_without_a_warning():
    model, _ = make("flux", layers=2)
    assert BACKEND not in str(fused_ops.patch(model))
    block = model.transformer_blocks[1]
    block.__class__ = type("Custom", (type(block),), {})
    report = fused_ops.patch(model)
    assert report.skipped == {"transformer_blocks.1": "Custom is a subclass"}
    assert str(report).startswith("3 of 4 transformer blocks fused")
    assert BACKEND in str(report)


def test_subclasses_and_unknown_versions_are_left_and_reported(monkeypatch):
    model, inputs = make("flux")
    model.transformer_blocks[0].__class__ = type("Custom", (type(model.transformer_blocks[0]),), {})
    replace_forward(monkeypatch, type(model.single_transformer_blocks[0]))
    expected = outcome(model, inputs)
    with pytest.warns(UserWarning, match="2 of 2"):
        report = fused_ops.patch(model)
    assert report.skipped["transformer_blocks.0"] == "Custom is a subclass"
    assert "not a version" in report.skipped["single_transformer_blocks.0"]
    assert_same(outcome(model, inputs), expected)


def test_loading_beside_an_unknown_version_warns(monkeypatch):
    model, _ = make("flux")
    fused_ops.patch(model)
    saved = pickle.dumps(model)
    replace_forward(monkeypatch, type(model.transformer_blocks[0]))
    with pytest.warns(UserWarning, match="FluxTransformerBlock was loaded, but may run unfused"):
        pickle.loads(saved)


def test_a_pipeline_gives_the_same_images():
    model, _ = make("dit")
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).eval().to(DEVICE)
    pipeline = diffusers.DiTPipeline(transformer=model, vae=vae, scheduler=diffusers.DDIMScheduler())

    def sample():
        options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "np"}
        with fused_ops.record_launches() as launches:
            images = pipeline([1], generator=torch.Generator().manual_seed(0), **options).images
        return images, count_sites(launch.kernel for launch in launches)

    expected, _ = sample()
    report = fused_ops.patch(pipeline)
    assert report.blocks == ["transformer.transformer_blocks.0", "transformer.transformer_blocks.1"]
    assert not report.skipped
    images, sites = sample()
    torch.testing.assert_close(images, expected)
    assert sites == 2 * FAMILIES["dit"].sites
    fused_ops.unpatch(pipeline)
    assert sample()[1] == 0


def test_a_pipelines_transformers_are_all_patched_and_its_text_encoder_is_not_reported():
    from transformers import UMT5Config, UMT5EncoderModel

    (first, inputs), (second, _) = make("wan2.1"), make("wan2.1")
    encoder = UMT5EncoderModel(UMT5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=5, num_heads=2))
    unused = dict.fromkeys(["tokenizer", "vae", "scheduler"])
    report = fused_ops.patch(
        diffusers.WanPipeline(text_encoder=encoder, transformer=first, transformer_2=second, **unused)
    )
    assert {name.partition(".")[0] for name in report.blocks} == {"transformer", "transformer_2"}
    assert not report.skipped
    assert sites_fused(first, inputs) == sites_fused(second, inputs) == FAMILIES["wan2.1"].sites


def test_nothing_to_patch():
    with pytest.warns(UserWarning, match="found nothing"):
        fused_ops.patch(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("function", [fused_ops.patch, fused_ops.unpatch])
@pytest.mark.parametrize("wrong", ["model", None, diffusers.DiTPipeline])
def test_neither_a_module_nor_a_pipeline(function, wrong):
    with pytest.raises(fused_ops.ArgumentError, match=r"pipeline\.transformer"):
        function(wrong)
