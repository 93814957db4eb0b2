"""diffusers' own classes through the compile backends."""

import pytest
import torch
from graph_models import count_norms
from graph_support import compare, fresh_compiler  # noqa: F401
from tiny_models import make

import fused_ops


class Denoiser(torch.nn.Module):
    """Takes only the input that has a gradient, and returns only the prediction."""

    def __init__(self, family):
        super().__init__()
        self.model, self.conditions = make(family)
        self.inputs = {"hidden_states": self.conditions.pop("hidden_states").requires_grad_()}

    def forward(self, hidden_states):
        return self.model(hidden_states=hidden_states, **self.conditions, return_dict=False)[0]


# Two blocks have two modulated norms each, or in FLUX.1 four and one, and the output has one. Wan's blocks also have a
# plain norm after a gate. Wan and LTX have two more in each block's cross attention.
@pytest.mark.parametrize(("family", "norms"), [("dit", 5), ("flux", 6), ("wan2.1", 11), ("ltx", 9)])
def test_every_modulation_runs_in_a_fused_norm(family, norms):
    denoiser = Denoiser(family)
    report, launched = compare(denoiser, denoiser.inputs)
    assert count_norms(launched) == norms, report
    assert "modulate" not in launched


def test_repeated_blocks_with_checkpointing():
    denoiser, regional = Denoiser("flux"), Denoiser("flux")
    regional.conditions = denoiser.conditions
    regional.load_state_dict(denoiser.state_dict(keep_vars=True), assign=True)
    regional.model.enable_gradient_checkpointing()
    regional.model.compile_repeated_blocks(backend="fused_ops_eager", fullgraph=True)
    assert count_norms(compare(denoiser, denoiser.inputs, compiled=regional).launched) == 2 * 5


def test_a_patched_model_can_be_compiled_too():
    denoiser = Denoiser("dit")
    fused_ops.patch(denoiser.model)
    assert count_norms(compare(denoiser, denoiser.inputs).launched) == 5
