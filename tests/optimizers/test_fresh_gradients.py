"""Steps whose gradients have moved: what is kept between them, and what is checked again."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, assert_near, observed, randn

import fused_ops
from fused_ops import ArgumentError
from fused_ops.multi_tensor.overlap import SortedSpans

SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 6)), max_size=5)


@given(SPANS, SPANS)
def test_sorted_spans_agree_with_sets_of_bytes(ours, others):
    def as_arrays(spans):
        return np.array(spans, np.int64).reshape(-1, 2).T

    def as_sets(spans):
        return [set(range(start, start + size)) for start, size in spans]

    others = [(start, size + 1) for start, size in others]
    spans = SortedSpans(*as_arrays(ours))
    assert spans.are_apart == all(a.isdisjoint(b) for a, b in itertools.combinations(as_sets(ours), 2))
    expected = all(a.isdisjoint(b) for a, b in itertools.product(as_sets(ours), as_sets(others)))
    assert spans.avoid(*as_arrays(others)) == expected


def warm_optimizer(**options):
    """Its first parameter lies inside the buffer, with room on both sides."""
    buffer = randn(24)
    params = [buffer[8:16].requires_grad_(), randn(8).requires_grad_()]
    optimizer = fused_ops.optim.AdamW(params, **options)
    for _ in range(2):
        for param in params:
            param.grad = randn(8)
        optimizer.step()
    return optimizer, params, buffer


def test_a_new_gradient_may_touch_a_parameter_but_not_cross_it():
    optimizer, params, buffer = warm_optimizer()
    for start in (0, 16):
        params[1].grad = buffer[start : start + 8]
        optimizer.step()
    before = buffer.clone()
    for start in (1, 8, 15):
        params[1].grad = buffer[start : start + 8]
        with pytest.raises(ArgumentError, match="share memory"):
            optimizer.step()
    assert torch.equal(buffer, before)


def test_a_new_gradient_that_is_too_short_is_refused():
    optimizer, params, _ = warm_optimizer()
    params[1].grad = randn(8)
    params[1].grad.untyped_storage().resize_(28)
    with pytest.raises(ArgumentError, match=r"grads\[1\] .* freed or shrunk"):
        optimizer.step()


def test_state_and_settings_that_move_onto_a_parameter_are_refused():
    optimizer, params, buffer = warm_optimizer()
    optimizer.param_groups[0]["lr"] = buffer[9].abs_().detach()
    with pytest.raises(ArgumentError, match="share memory"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 1e-3
    optimizer.state[params[1]]["exp_avg"] = buffer[12:20]
    with pytest.raises(ArgumentError, match="share memory"):
        optimizer.step()


def test_each_step_reads_its_own_gradients_and_state_in_any_order():
    ours = [randn(40).requires_grad_() for _ in range(3)]
    theirs = [param.detach().clone().requires_grad_() for param in ours]
    optimizer, reference = fused_ops.optim.AdamW(ours, lr=0.1), torch.optim.AdamW(theirs, lr=0.1)
    for offset in (0, 1, 0, 3):  # aligned and not
        for param, twin in zip(ours, theirs, strict=True):
            param.grad = twin.grad = randn(44)[offset : offset + 40]
        optimizer.step()
        reference.step()
        optimizer.state[ours[0]] = optimizer.state.pop(ours[0])
    assert_near(torch.stack(ours), torch.stack(theirs))


@pytest.mark.parametrize("function", ["optimizer", "clip_grad_norm_", "foreach_norm"])
def test_the_norm_is_planned_once_wherever_the_gradients_are(function):
    optimizer, params, _ = warm_optimizer(max_grad_norm=1.0)
    call = {
        "optimizer": optimizer.step,
        "clip_grad_norm_": lambda: fused_ops.clip_grad_norm_(params, 1.0),
        "foreach_norm": lambda: fused_ops.foreach_norm([param.grad for param in params]),
    }[function]
    plans = []
    for grads in torch.randn(2, 2, 8, device=DEVICE):
        params[0].grad, params[1].grad = grads
        with observed() as seen:
            call()
        plans.append([plan for plan, _ in seen])
    assert len(plans[0]) >= 2
    assert all(first is second for first, second in zip(*plans, strict=True))
