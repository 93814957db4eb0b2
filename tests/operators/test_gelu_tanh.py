import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, Guarded, assert_within_rounding, compare, randn, strided, tensor

import fused_ops
from fused_ops import gelu_tanh


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("width", "prefix_width"), [(1161, 0), (96, 3), (96, 32)])
def test_a_prefix_is_joined_in_the_same_launch(every_backend, dtype, width, prefix_width):
    x, prefix = 2 * randn(2, 5, width, dtype=dtype), randn(2, 5, prefix_width, dtype=dtype)
    with fused_ops.record_launches() as launches:
        compare("gelu_tanh", assertion=assert_within_rounding, x=x, prefix=prefix)
    assert [launch.kernel for launch in launches] == ["gelu_tanh_forward", "gelu_tanh_backward"]
    assert torch.equal(gelu_tanh(x, prefix)[..., :prefix_width], prefix)


@pytest.mark.parametrize(("frozen", "launches"), [("x", 1), ("prefix", 2)])
def test_either_part_may_be_frozen(every_backend, frozen, launches):
    with fused_ops.record_launches() as launched:
        compare("gelu_tanh", frozen=[frozen], x=randn(2, 5, 96), prefix=randn(2, 5, 32))
    assert len(launched) == launches


def test_backward_keeps_nothing_of_the_prefix():
    x, prefix = randn(2, 5, 96).requires_grad_(), randn(2, 5, 32).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        gelu_tanh(x, prefix)
    assert [one.data_ptr() for one in saved] == [x.data_ptr()]


@pytest.mark.emulated
def test_large_inputs_give_finite_values_and_gradients(every_backend):
    x = tensor([sign * size for size in (11, 256, 1e20, 3e38) for sign in (1, -1)]).requires_grad_()
    out = gelu_tanh(x)
    out.backward(torch.ones_like(x))
    torch.testing.assert_close(out, x.relu())
    torch.testing.assert_close(x.grad, (x > 0).float())


def test_it_is_the_tanh_form(every_backend):
    assert gelu_tanh(tensor([2.7])).item() == pytest.approx(2.6911124, abs=1e-6)


@settings(max_examples=15)
@given(st.data())
def test_any_rank_and_strides(data):
    guarded = Guarded()
    shape = tuple(data.draw(st.lists(st.sampled_from([0, 1, 2, 5]), min_size=1, max_size=4)))
    x = strided(data, guarded, shape, data.draw(st.sampled_from(FLOATS)))
    prefix = strided(data, guarded, (*shape[:-1], 3), x.dtype) if shape[-1] and data.draw(st.booleans()) else None
    compare("gelu_tanh", assertion=assert_within_rounding, x=x, prefix=prefix)
    guarded.check()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(()), "expected a last size"),
        (torch.ones(4, dtype=torch.float64), "x has dtype float64"),
        (2.0, "x is of type float"),
    ],
)
def test_bad_arguments(x, message):
    with pytest.raises(fused_ops.ArgumentError, match=message):
        gelu_tanh(x)


@pytest.mark.parametrize(
    ("x", "prefix", "message"),
    [
        (torch.ones(2, 4), torch.ones(3, 4), "prefix has shape"),
        (torch.ones(2, 4), torch.ones(4), "prefix has shape"),
        (torch.ones(4), torch.ones(()), "expected rows to join"),
        (torch.ones(2, 0), torch.ones(2, 4), "expected rows to join"),
        (torch.ones(2, 4), torch.ones(2, 4).half(), "prefix has dtype float16"),
        (torch.ones(2, 4), torch.ones(2, 4, device="meta"), "prefix is on meta"),
        (torch.ones(2, 4), 2.0, "prefix is of type float"),
    ],
)
def test_a_bad_prefix(x, prefix, message):
    with pytest.raises(fused_ops.ArgumentError, match=message):
        gelu_tanh(x, prefix)
