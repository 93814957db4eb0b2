import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_ops
from fused_ops import ArgumentError, aclnn
from fused_ops.multi_tensor import overlap
from fused_ops.multi_tensor.overlap import Region

SIDE = 12
slices = st.builds(
    lambda start, length, step: slice(start, start + length, step),
    st.integers(0, SIDE - 1),
    st.sampled_from([0, 1, 1, 2, SIDE]),
    st.integers(1, 3),
)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.tuples(slices, slices, slices), st.booleans(), st.booleans()), min_size=2, max_size=24))
def test_pairs_are_those_that_share_an_element(choices):
    numbers = torch.arange(SIDE**3, dtype=torch.int32).view(SIDE, SIDE, SIDE)
    views = [numbers[index].diagonal() if diagonal else numbers[index] for index, diagonal, _ in choices]
    written, regions = np.array([flag for _, _, flag in choices]), [Region.of(view) for view in views]
    starts, sizes = np.array([r.address for r in regions]), np.array([r.span_bytes() for r in regions])
    elements = [set(view.flatten().tolist()) for view in views]
    pairs = itertools.combinations(range(len(views)), 2)
    expected = [(a, b) for a, b in pairs if elements[a] & elements[b] and (written[a] or written[b])]
    found = overlap.overlapping_pairs(starts, sizes, written, regions.__getitem__)
    assert sorted(tuple(sorted(pair)) for pair in found) == expected


VIEWS = {
    "columns": lambda: list(torch.zeros(5, 800).unbind(1)),
    "interleaved": lambda: [flat[start::800] for flat in [torch.zeros(4000)] for start in range(800)],
    "blocks": lambda: [block for band in torch.zeros(40, 120).split(2) for block in band.split(3, 1)],
    "heads": lambda: list(torch.zeros(2, 3, 800, 2).unbind(2)),
}


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS.keys())
@pytest.mark.parametrize("into", [False, True], ids=["in place", "into larger outputs"])
def test_views_of_one_tensor_are_not_compared_pair_by_pair(make, into, monkeypatch):
    comparisons, solve = [], overlap.overlap
    monkeypatch.setattr(overlap, "overlap", lambda *regions: comparisons.append(1) or solve(*regions))

    def call(views):
        ones = [torch.ones(2 if into else views[0].shape)] * len(views)
        if into:
            aclnn.foreach_addcmul_scalar_list(ones, ones, ones, torch.ones(len(views)), out=views)
        else:
            fused_ops.foreach_addcmul_(views, ones, ones, [2] * len(views))

    views = make()
    call(views)
    assert len(comparisons) <= len(views)
    assert all(view.flatten()[:2].eq(2).all() for view in views)
    with pytest.raises(ArgumentError, match=r"\[7\] and .*\[800\] share memory"):
        call([*views, views[7].detach()])
