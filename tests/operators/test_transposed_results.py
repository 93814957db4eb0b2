"""`modulate` and `gated_residual` with `transposed_result=True`."""

import pytest
import torch
from fused_ops_autotune.cases.modulation import OPERANDS
from fused_ops_autotune.chips import chip
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    FLOATS,
    Guarded,
    assert_within_rounding,
    compare,
    observed,
    randn,
    row_operands,
    strided,
)

import fused_ops
from fused_ops.runtime.scope import planning_for

OPS = ["modulate", "gated_residual"]


def transposing(op, **operands):
    result = getattr(fused_ops, op)(**operands, transposed_result=True)
    assert result.mT.is_contiguous()
    return result


def compare_transposing(op, operands, **options):
    compare(op, **operands, transposed_result=True, **options)


def with_transposed(operands, names):
    return operands | {name: operands[name].mT.contiguous().mT for name in names}


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize(
    ("op", "transposed", "dtype"),
    [
        ("modulate", ["x"], torch.float32),
        ("modulate", [], torch.bfloat16),
        ("gated_residual", ["residual"], torch.bfloat16),
        ("gated_residual", ["residual", "x"], torch.float16),
    ],
    ids=str,
)
def test_streams_that_lie_either_way(op, transposed, dtype):
    operands = with_transposed(row_operands(op, (2, 150, 72), dtype), transposed)
    with fused_ops.record_launches() as launches:
        compare_transposing(op, operands)
    assert [launch.kernel for launch in launches[:2]] == [f"{op}_forward", f"{op}_backward"]


@pytest.mark.parametrize("op", OPS)
def test_nothing_is_copied_except_on_ascend(op):
    operands = with_transposed(row_operands(op, (2, 5, 8), torch.float32), OPERANDS[op][:1])
    with observed() as seen:
        result = transposing(op, **operands)
    ((plan, pointers),) = seen
    reached = {pointer.data_ptr() for pointer in pointers if pointer is not None}
    own = {tensor.data_ptr() for tensor in (result, *operands.values())}
    assert (reached == own) == (plan.report.backend != "ascend")


def test_more_tokens_than_a_tile_holds():
    compare_transposing(
        "modulate", with_transposed(row_operands("modulate", (2, 2**16 + 104, 19), torch.float32), ["x"])
    )


@pytest.mark.parametrize("absent", [["scale"], ["shift"], ["scale", "shift"]], ids=str)
def test_absent_terms(absent):
    operands = with_transposed(row_operands("modulate", (2, 37, 24), torch.float32), ["x"])
    compare_transposing("modulate", {name: value for name, value in operands.items() if name not in absent})


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)], ids=str)
def test_empty_input(shape):
    assert transposing("modulate", **row_operands("modulate", shape, torch.float32)).shape == shape


def test_a_device_without_kernels_gives_the_same_layout():
    with fused_ops.use_backend("torch"):
        compare_transposing("gated_residual", row_operands("gated_residual", (2, 5, 8), torch.float32))


def test_the_result_may_be_written_like_any_new_tensor():
    """Autograd refuses these for a view."""
    x = randn(2, 5, 8).requires_grad_()
    transposing("modulate", x=x).mul_(2).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2))
    assert not transposing("modulate", x=x).detach_().requires_grad


def test_a_bad_shape_is_refused():
    with pytest.raises(fused_ops.ArgumentError, match="of rank 2 or more"):
        fused_ops.modulate(randn(8), transposed_result=True)


@pytest.mark.emulated
@pytest.mark.parametrize("strides", [(2**31 - 16, 1, 3), (16, 2**30, 1), (16, 1, 2**29)], ids=str)
def test_offsets_past_2_to_the_31(strides):
    """A CPU maps the storage lazily, so only the pages that are touched exist."""
    torch.use_deterministic_algorithms(False)
    storage = torch.empty(2**32 + 64, dtype=torch.bfloat16, device=DEVICE)
    x = storage.as_strided((3, 3, 8), strides).copy_(randn(3, 3, 8))
    assert torch.equal(transposing("modulate", x=x, scale=torch.ones(8, device=DEVICE)), x * 2)


@pytest.mark.parametrize(
    ("seq", "function", "workspace"), [(2**19 - 1, "transposed_forward", 0), (2**19, "on_chip_forward", 2**33)]
)
def test_a_sample_of_2_to_the_31_elements_is_written_by_rows(seq, function, workspace):
    x = torch.empty(1, seq, 2**12, device="meta")
    with planning_for(chip("sm_90")), fused_ops.record_launches(dry_run=True), observed() as seen:
        transposing("modulate", x=x)
    assert [(plan.call.function.name, plan.workspace_bytes) for plan, _ in seen] == [(function, workspace)]


@pytest.mark.integration
@settings(max_examples=25)
@given(st.data())
def test_any_shapes_strides_and_tiles(data):
    torch.manual_seed(0)
    op, guarded = data.draw(st.sampled_from(OPS)), Guarded()
    batch = data.draw(st.lists(st.integers(1, 2), max_size=2))
    shape = (*batch, data.draw(st.sampled_from([1, 5, 37])), data.draw(st.sampled_from([1, 9, 24])))
    broadcast = st.tuples(*(st.sampled_from([1, size]) for size in shape[:-1]), st.just(shape[-1]))
    operands = {}
    for name in OPERANDS[op]:
        own = shape if name in ("x", "residual") else data.draw(broadcast)
        operands[name] = strided(data, guarded, own, data.draw(st.sampled_from(FLOATS)))
    config = {
        "block_h": data.draw(st.sampled_from([8, 16])),
        "block_rows": data.draw(st.sampled_from([1, 4, 32])),
        "rows_per_program": data.draw(st.sampled_from([1, 5])),
        "programs_per_core": data.draw(st.sampled_from([0, 1])),
    }
    with fused_ops.use_config(f"{op}_forward", **config):
        compare_transposing(op, operands, assertion=assert_within_rounding, frozen=OPERANDS[op][1:])
    guarded.check()
