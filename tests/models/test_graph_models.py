"""Whole models through the compile backends, in each of the ways that trainers compile them."""

import copy
import functools

import pytest
import torch
from fused_ops_autotune.benchmarking.memory import saved_bytes
from graph_models import DEPTH, HEADS, WIDTH, FluxLikeBlock, WanLikeBlock, count_norms, make_inputs, make_model
from graph_support import compare, fresh_compiler, without_code_generation  # noqa: F401
from support import DEVICE, observed, python, randn
from torch._higher_order_ops.invoke_subgraph import mark_compile_region
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fused_ops
from fused_ops.errors import warn_once

both_rewrites = pytest.mark.parametrize(
    "backend", ["fused_ops_eager", without_code_generation], ids=["eager", "for_inductor"]
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_each_gate_shares_a_launch_with_the_next_norm(norm, dtype):
    launched = compare(make_model(norm).to(dtype), make_inputs(dtype=dtype), precision=dtype).launched
    assert launched == [f"ada_{norm}_norm", *[f"gated_residual_ada_{norm}_norm"] * (2 * DEPTH - 1), "gated_residual"]


def test_inference():
    with torch.inference_mode():
        assert count_norms(compare(make_model(), make_inputs()).launched) == 2 * DEPTH


@both_rewrites
def test_dynamic_shapes_take_one_graph(backend):
    model = make_model("rms", depth=1)
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    runs = [compare(model, make_inputs(*sizes), compiled=compiled) for sizes in [(2, 5), (3, 7), (4, 4)]]
    assert [count_norms(run.launched) for run in runs] == [2, 2, 2]
    assert [count_norms(expression.operator for expression in run.report.fused) for run in runs] == [2, 0, 0]


@both_rewrites
def test_graph_breaks(backend):
    def call_block(block, *inputs):
        torch._dynamo.graph_break()
        return block(*inputs)

    model = make_model(call_block=call_block)
    run = compare(model, make_inputs(), compiled=torch.compile(model, backend=backend))
    assert count_norms(run.launched) == 2 * DEPTH


def test_a_graph_break_inside_an_expression():
    def function(x, condition):
        normed = torch.nn.functional.layer_norm(x, x.shape[-1:])
        torch._dynamo.graph_break()
        return normed * (1 + condition[:, None])

    compiled = torch.compile(function, backend="fused_ops_eager")
    assert compare(function, make_inputs(), compiled=compiled).launched == ["modulate"]


CHECKPOINTS = {
    "plain": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]),
    },
}


@both_rewrites
@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=list(CHECKPOINTS))
def test_checkpointed_blocks_are_fused_and_recomputed(backend, options):
    model = make_model(call_block=functools.partial(checkpoint, **options))
    assert count_norms(compare(model, make_inputs(), backend=backend).launched) == 2 * (2 * DEPTH)


def test_checkpointing_saves_only_inputs_and_repeats_dropout():
    model = make_model(call_block=functools.partial(checkpoint, use_reentrant=False), dropout=0.5)
    compiled, inputs = torch.compile(model, backend="fused_ops_eager", fullgraph=True), make_inputs()
    assert count_norms(compare(model, inputs, compiled=compiled).launched) == 2 * (2 * DEPTH)
    saved = [saved_bytes(functools.partial(run, **inputs), model.parameters()) for run in (compiled, model)]
    assert saved[0] == saved[1]


@both_rewrites
def test_blocks_compiled_one_by_one_share_a_graph(backend):
    depth = torch._dynamo.config.recompile_limit + 2
    model = make_model(depth=depth)
    regional = copy.deepcopy(model)
    for block, original in zip(regional.blocks, model.blocks, strict=True):
        block.load_state_dict(original.state_dict(keep_vars=True), assign=True)
        block.compile(backend=backend, fullgraph=True)
    inputs = make_inputs()
    report, launched = compare(model, inputs, compiled=regional)
    assert count_norms(launched) == 2 * depth
    assert count_norms(expression.operator for expression in report.fused) == 2


@both_rewrites
def test_nested_regions(backend):
    # torch 2.7 has only the private name.
    region = getattr(torch.compiler, "nested_compile_region", mark_compile_region)

    @region
    def call_block(block, x, condition):
        return block(x, condition)

    assert count_norms(compare(make_model(call_block=call_block), make_inputs(), backend=backend).launched) == 2 * DEPTH


def test_the_eager_backend_says_that_it_ignores_a_mode():
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="ignores mode and options"):
        compare(make_model(), make_inputs(), mode="max-autotune")


def test_torch_finds_the_backends_with_no_import():
    lines = [
        "import sys, torch",
        "assert 'fused_ops' not in sys.modules",
        "torch.compile(torch.sin, backend='fused_ops')",
        "print(torch.compile(lambda x: x + 1, backend='fused_ops_eager')(torch.zeros(())).item())",
    ]
    assert python("-c", "\n".join(lines)).stdout.strip() == "1.0"


def _dit_like():
    return make_model(depth=1).blocks[0], {}


def _flux_like():
    return FluxLikeBlock().to(DEVICE), {"matrices": randn(2, 1, 8, WIDTH // HEADS // 2, 2, 2)}


def _wan_like():
    turns = torch.view_as_complex(randn(5, 1, WIDTH // HEADS // 2, 2).double())
    return WanLikeBlock().to(DEVICE), {"turns": turns}


@both_rewrites
@pytest.mark.parametrize(
    ("make", "with_a_norm", "others"),
    [
        (_dit_like, ["ada_layer_norm", "gated_residual_ada_layer_norm"], ["gated_residual"]),
        (_flux_like, ["ada_layer_norm", "norm_rope", "norm_rope"], ["gated_residual"]),
        (
            _wan_like,
            ["ada_layer_norm", "norm_rope", "norm_rope", "gated_residual_ada_layer_norm"],
            ["gated_activation", "gated_residual"],
        ),
    ],
    ids=["dit", "flux", "wan"],
)
def test_a_block_on_a_transposed_stream(make, with_a_norm, others, backend):
    """A patch embedding leaves it so. `compare` holds the result to eager's strides."""
    block, tables = make()
    inputs = make_inputs() | {"x": randn(2, WIDTH, 5).mT.requires_grad_()} | tables
    assert compare(block, inputs, backend=backend).launched == with_a_norm + others * (backend == "fused_ops_eager")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "expression",
    [lambda x, y, gate: x + gate * y, lambda x, y, gate: x * (1 + gate) + gate],
    ids=["gated_residual", "modulate"],
)
def test_a_transposed_stream_is_returned_as_the_kernel_wrote_it(expression, dynamic):
    inputs = {"x": randn(2, WIDTH, 5).mT, "y": randn(2, 5, WIDTH), "gate": randn(2, 1, WIDTH)}
    compiled = torch.compile(expression, backend="fused_ops_eager", fullgraph=True, dynamic=dynamic)
    compare(expression, {name: value.requires_grad_() for name, value in inputs.items()}, compiled=compiled)
    with observed() as seen:
        result = compiled(**inputs)
    ((plan, pointers),) = seen
    is_written_in_place = any(pointer is result for pointer in pointers)
    assert is_written_in_place == (plan.report.backend != "ascend")


def test_the_report_says_when_dynamo_ran_a_block_eagerly():
    def broken(block, *inputs):
        torch._dynamo.graph_break()
        return block(*inputs)

    for call, has_a_break in [(broken, True), (lambda block, *inputs: block(*inputs), False)]:
        torch.compiler.reset()
        model = make_model(call_block=functools.partial(checkpoint, call, use_reentrant=False))
        with fused_ops.record_fusions() as report:
            torch.compile(model, backend="fused_ops_eager")(**make_inputs())
        assert ("graph break inside a checkpointed block" in str(report)) == has_a_break == (not report.fused)
