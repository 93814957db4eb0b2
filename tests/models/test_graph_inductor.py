"""The backend "fused_ops" with Inductor's code generation, which takes seconds for each graph."""

import functools
import uuid

import pytest
import torch
import torch.nn.functional as F
from graph_models import count_norms, make_inputs, make_model
from graph_support import compare, formulas, fresh_compiler, without_code_generation  # noqa: F401
from support import DEVICE
from torch.utils.checkpoint import checkpoint

import fused_ops


def test_a_checkpointed_model_trains_on_one_graph_for_any_shape():
    model = make_model("rms", call_block=functools.partial(checkpoint, use_reentrant=False), depth=1)
    compiled = torch.compile(model, backend="fused_ops", dynamic=True, fullgraph=True)
    first, second = (compare(model, make_inputs(*sizes), compiled=compiled) for sizes in [(2, 5), (3, 7)])
    assert first.launched == second.launched == ["ada_rms_norm", "gated_residual_ada_rms_norm"] * 2
    assert (len(first.report.fused), len(second.report.fused)) == (2, 0)
    (lone_gate,) = first.report.skipped
    assert lone_gate.operator == "gated_residual"
    assert "Inductor" in lone_gate.reason


def test_what_has_no_modulated_norm_is_left_to_inductor():
    def function(x, condition):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return normed, x * (1 + condition[:, None]) + condition[:, None]

    report, launched = compare(function, make_inputs(), backend=without_code_generation)
    assert launched == []
    assert [expression.operator for expression in report.skipped] == ["modulate"]


@pytest.mark.usefixtures("formulas")
def test_everything_is_left_to_inductor_where_there_are_no_kernels():
    report, launched = compare(make_model(depth=1), make_inputs(), backend=without_code_generation)
    assert count_norms(launched) == 0
    assert sum("no kernels" in expression.reason for expression in report.skipped) == 2


def modulated(x, condition):
    return F.layer_norm(x, x.shape[-1:]) * (1 + condition)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"mode": "max-autotune-no-cudagraphs"}, "max_autotune"),
        ({"options": {"coordinate-descent-tuning": True}}, "coordinate_descent_tuning"),
    ],
    ids=["mode", "options"],
)
def test_settings_reach_inductor(settings, name):
    seen = []

    def note(graph):
        seen.append(getattr(torch._inductor.config, name))

    inputs = {"x": make_inputs()["x"].detach(), "condition": make_inputs()["condition"][0].detach()}
    with torch._inductor.config.patch(post_grad_custom_pre_pass=note, force_disable_caches=True):
        assert compare(modulated, inputs, backend="fused_ops", **settings).launched == ["ada_layer_norm"]
    assert seen == [True]
    assert not getattr(torch._inductor.config, name)


@pytest.mark.parametrize("settings", [{"mode": "fastest"}, {"options": {"fastest": True}}], ids=["mode", "options"])
def test_an_unknown_setting_is_refused(settings):
    with pytest.raises(RuntimeError, match="fastest"):
        torch.compile(make_model(depth=1), backend="fused_ops", **settings)(**make_inputs())


@pytest.mark.parametrize("backend", ["inductor", "fused_ops"])
def test_a_cached_graph_serves_only_its_own_release(backend, monkeypatch):
    def block(x, scale):
        if backend == "inductor":
            return fused_ops.ada_layer_norm(x, scale, None)
        return torch.nn.functional.layer_norm(x, [8]) * (1 + scale)

    def is_served_from_the_cache(release):
        monkeypatch.setattr("fused_ops.runtime.version.__version__", release)
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        with torch.compiler.config.patch(cache_key_tag="the user's own"):
            torch.compile(block, backend=backend)(torch.ones(2, 4, 8, device=DEVICE), torch.ones(8, device=DEVICE))
        return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] > 0

    old, new = str(uuid.uuid4()), str(uuid.uuid4())
    assert [is_served_from_the_cache(release) for release in (old, old, new)] == [False, True, False]
