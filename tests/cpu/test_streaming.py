"""Which calls write past the caches. `test_instruction_sets.py` checks what those stores write."""

import pytest
import torch
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.cases.lists import list_case
from fused_ops_autotune.cases.modulation import row_case
from little_kernels import convert
from toolchains import launcher_for

import fused_ops
from fused_ops.backends.cpu.compiled import translate
from fused_ops.backends.cpu.toolchain import Options
from fused_ops.backends.cpu.trace import variant_of
from fused_ops.runtime import scope, tuned_tables

LARGE = [(2**22,), (2**22 + 5,)]  # just over 32 MiB of float32


@pytest.mark.parametrize(
    ("op", "shapes", "streams"),
    [
        ("foreach_copy_", LARGE, True),
        ("foreach_mul", LARGE, True),
        ("foreach_mul", LARGE[:1], False),
        ("foreach_mul_", LARGE, False),
    ],
)
def test_only_large_unread_outputs_stream(op, shapes, streams):
    trial = build(list_case(op, "large", shapes, "float32"), torch.device("cpu"))
    with fused_ops.use_backend("cpu"), fused_ops.record_launches() as launches:
        assert all(verdict.passed for verdict in trial.verdicts())
    assert [launch.config["stream_stores"] for launch in launches] == [streams]


@pytest.mark.parametrize(
    ("shape", "dtype", "streams"),
    [
        ((2, 4096, 1024), "float32", True),
        ((2, 4095, 1024), "float32", False),
        ((2, 4096, 1028), "float32", False),
        ((4, 4096, 1024), "bfloat16", False),
    ],
)
def test_only_large_float32_rows_of_whole_cache_lines_stream(shape, dtype, streams):
    x = torch.empty(shape, dtype=getattr(torch, dtype))
    with fused_ops.use_backend("cpu"), fused_ops.record_launches(dry_run=True) as launches:
        fused_ops.modulate(x, x[:, 0], x[:, 1])
    assert [launch.config["stream_stores"] for launch in launches] == [streams]


def test_streamed_rows_are_right_at_any_alignment():
    """Rows of an odd width start at every offset within a cache line."""
    trial = build(row_case("gated_residual_ada_layer_norm", "odd", (2, 17, 333), "float32"), torch.device("cpu"))
    with (
        fused_ops.use_backend("cpu"),
        fused_ops.use_config("gated_residual_ada_layer_norm_forward", stream_stores=True),
    ):
        assert all(verdict.passed for verdict in trial.verdicts())


def first_plan(call):
    plans = []
    with fused_ops.use_backend("cpu"), scope.changed(dry_run=True, observer=lambda plan, _: plans.append(plan)):
        call()
    return plans[0]


def store(configured, folder):
    target = configured.context.target
    entry = tuned_tables.new_entry(configured, configured.config.values("cpu"), "timed")
    assert tuned_tables.merge(tuned_tables.path_in(folder / "configs", target), target, [entry])
    scope.forget_plans()


def test_a_tuned_entry_that_streams_rows_serves_no_small_output(tmp_path):
    def configured(seq):
        x = torch.empty(1, seq, 1024)
        return first_plan(lambda: fused_ops.modulate(x, x[:, 0], x[:, 1]))

    store(configured(8192), tmp_path)
    assert [configured(seq).source for seq in (9000, 4096)] == ["user", "heuristic"]


@pytest.mark.parametrize(("tuned", "alike", "unlike"), [(2**23, 2**24, 2**22), (2**22, 1024, 2**23)])
def test_a_tuned_entry_serves_only_its_side_of_the_limit(tmp_path, tuned, alike, unlike):
    def configured_for(elements):
        return first_plan(lambda: fused_ops.foreach_mul([torch.empty(elements)], 2.0))

    store(configured_for(tuned), tmp_path)
    assert [configured_for(size).source for size in (alike, unlike)] == ["user", "heuristic"]


@pytest.mark.parametrize("streams", [False, True])
def test_the_option_reaches_the_machine_code(streams):
    source = translate(variant_of(convert, [torch.float32, torch.bfloat16], {"W": 1024}))
    assembly = launcher_for("avx2").toolchain.assembly(source, Options(stream_stores=streams))
    assert ("vmovntps" in assembly) == streams
