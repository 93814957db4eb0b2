"""Random shapes, strides, offsets, dtypes and tiles, with guards around every tensor."""

import itertools

import pytest
import torch
from fused_ops_autotune.cases.modulation import OPERANDS
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    FLOATS,
    LIST_SHAPES,
    Guarded,
    adamw_oracle,
    assert_within_rounding,
    compare,
    strided,
    tensor,
)

import fused_ops
from fused_ops.multi_tensor.overlap import Region, overlap, overlaps_itself


@pytest.mark.integration
@settings(max_examples=60)
@given(st.data())
def test_row_operators(data):
    torch.manual_seed(0)
    op, guarded = data.draw(st.sampled_from(list(OPERANDS))), Guarded()
    batch = data.draw(st.lists(st.integers(1, 2), max_size=2))
    # A lone element has no variance, so a norm would multiply the roundings of its gradient by 1 / sqrt(eps).
    narrowest = 3 if "norm" in op else 1
    shape = (*batch, data.draw(st.integers(1, 6)), data.draw(st.sampled_from([narrowest, 8, 9, 24, 40])))
    broadcast = st.tuples(*(st.sampled_from([1, size]) for size in shape[:-1]), st.just(shape[-1]))
    modulation = st.one_of(broadcast, st.sampled_from([shape[-1:], (*batch, shape[-1])]))
    operands = {}
    for name in OPERANDS[op]:
        own = (
            shape if name in ("x", "residual") else shape[-1:] if name in ("weight", "bias") else data.draw(modulation)
        )
        operands[name] = strided(data, guarded, own, data.draw(st.sampled_from(FLOATS)))
    config = {
        "block_h": data.draw(st.sampled_from([16, 64, 24, 48] if "norm" in op else [16, 64])),
        "block_rows": data.draw(st.sampled_from([2, 4, 1])),
        "rows_per_program": data.draw(st.sampled_from([1, 5])),
        "programs_per_core": data.draw(st.sampled_from([0, 1, 3])),
        "hold_modulation": data.draw(st.booleans()),
    }
    with fused_ops.use_config(f"{op}_forward", **config), fused_ops.use_config(f"{op}_backward", **config):
        compare(op, **operands, assertion=assert_within_rounding)
    guarded.check()


@pytest.mark.integration
@settings(max_examples=30)
@given(st.data(), LIST_SHAPES, st.booleans(), st.booleans())
def test_adamw(data, shapes, amsgrad, maximize):
    torch.manual_seed(0)
    guarded = Guarded()
    lists = [[strided(data, guarded, s, data.draw(st.sampled_from(FLOATS))) for s in shapes] for _ in range(5)]
    for value in itertools.chain(*lists[3:]):
        value.abs_()
    counts = [data.draw(st.sampled_from([1, 2, 1000])) for _ in shapes]
    expected = [
        adamw_oracle(p, g, m, v, t, v_max if amsgrad else None, lr=0.1, maximize=maximize)
        for p, g, m, v, v_max, t in zip(*lists, counts, strict=True)
    ]
    with fused_ops.use_config("adam_update", block=64, blocks_per_program=1):
        options = {"lr": 0.1, "max_exp_avg_sqs": lists[4] if amsgrad else None, "maximize": maximize}
        fused_ops.adamw_step_(*lists[:4], [tensor(t) for t in counts], **options)
    for (p, _, m, v, v_max), (oracle, state) in zip(zip(*lists, strict=True), expected, strict=True):
        pairs = [(p, oracle), (m, state["exp_avg"]), (v, state["exp_avg_sq"])]
        for got, wanted in pairs + [(v_max, state.get("max_exp_avg_sq"))] * amsgrad:
            assert_within_rounding(got, wanted, 1e-6)
    guarded.check()


VIEWS = st.tuples(st.integers(0, 6), st.lists(st.tuples(st.integers(1, 3), st.integers(0, 7)), min_size=1, max_size=3))


@settings(max_examples=300)
@given(VIEWS, VIEWS)
def test_overlap_is_exact(first, second):
    buffer = torch.arange(64, device=DEVICE)
    a, b = (buffer.as_strided(*zip(*dims, strict=True), offset) for offset, dims in (first, second))
    a_elements, b_elements = a.flatten().tolist(), b.flatten().tolist()
    assert overlap(Region.of(a), Region.of(b)) == bool(set(a_elements) & set(b_elements))
    assert overlaps_itself(a.shape, a.stride()) == (len(set(a_elements)) < len(a_elements))
