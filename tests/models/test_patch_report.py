"""What `patch` takes, and what it says about it."""

import diffusers
import pytest
import torch
from support import DEVICE
from tiny_models import FAMILIES, assert_same, count_sites, make, outcome, patched_copy, sites_fused

import fused_ops

pytestmark = pytest.mark.filterwarnings("error:fused_ops")


def test_the_report_fills_as_the_blocks_run():
    model, inputs = make("flux")
    report = fused_ops.patch(model)
    assert report.blocks == ["transformer_blocks.0", "single_transformer_blocks.0"]
    assert (report.patched, report.fused, report.skipped) == ([*report.blocks, "norm_out"], {}, {})
    assert str(report) == "0 of 2 transformer blocks fused; 2 yet to run"
    outcome(model, inputs)
    assert list(report.fused) == report.patched
    assert str(report).splitlines()[::3] == [
        "2 of 2 transformer blocks fused",
        "  1 x AdaLayerNormContinuous: ada_layer_norm",
    ]


def test_a_subclass_is_fused():
    model, inputs = make("flux")
    block = model.transformer_blocks[0]
    block.__class__ = type("Custom", (type(block),), {})
    twin = patched_copy(model)
    assert_same(outcome(twin, inputs), outcome(model, inputs))
    assert sites_fused(twin, inputs) == FAMILIES["flux"].sites


def test_one_warning_says_why_a_first_forward_fused_nothing():
    model, inputs = make("dit")
    report = fused_ops.patch(model.double())
    with pytest.warns(UserWarning, match="fused nothing in DiTTransformer2DModel: .*float64") as caught:
        outcome(model, inputs), outcome(model, inputs)
    assert len(caught) == 1
    assert report.unfused_blocks == report.blocks
    assert "not fused: transformer_blocks.0 and 1 more" in str(report)


def test_home_written_blocks_are_named():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = torch.nn.MultiheadAttention(4, 1)

        def forward(self, x):
            return self.mix(x, x, x)[0]

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), Layer())
    report = fused_ops.patch(model)
    with pytest.warns(UserWarning, match="nothing that the operators compute"):
        model(torch.ones(2, 4))
    assert report.unfused_blocks == ["1"]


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
    assert sites_fused(first, inputs) == sites_fused(second, inputs) == FAMILIES["wan2.1"].sites


def test_nothing_to_patch():
    with pytest.warns(UserWarning, match="found nothing"):
        fused_ops.patch(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("function", [fused_ops.patch, fused_ops.unpatch])
@pytest.mark.parametrize("wrong", ["model", None, diffusers.DiTPipeline])
def test_neither_a_module_nor_a_pipeline(function, wrong):
    with pytest.raises(fused_ops.ArgumentError, match=r"pipeline\.transformer"):
        function(wrong)
