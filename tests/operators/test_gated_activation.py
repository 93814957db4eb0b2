import pytest
import torch
from fused_ops_autotune.cases.activations import ACTIVATIONS
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, FLOATS, Guarded, assert_within_rounding, compare, exact, randn, strided, tensor

import fused_ops
from fused_ops import gated_activation

every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


@pytest.mark.emulated
def test_the_second_half_may_be_the_activated_one(every_backend):
    compare("gated_activation", x=randn(2, 3, 2320), gate_first=False)


@pytest.mark.emulated
@pytest.mark.parametrize("frozen", [(), ("x",), ("up",)], ids=str)
def test_two_tensors_of_two_dtypes(every_backend, frozen):
    compare("gated_activation", frozen, x=randn(19, 300, dtype=torch.bfloat16), up=randn(19, 600)[:, 300:])


@pytest.mark.emulated
@pytest.mark.parametrize("width", [6840, 14])
def test_misaligned_halves_are_as_two_tensors(width):
    x = randn(5, width, dtype=torch.bfloat16).requires_grad_()
    halves, seed = [half.detach().clone().requires_grad_() for half in x.chunk(2, -1)], torch.ones_like(x[:, ::2])
    packed, apart = gated_activation(x), gated_activation(*halves)
    torch.autograd.backward([packed, apart], [seed, seed])
    assert torch.equal(packed, apart)
    assert torch.equal(x.grad, torch.cat([half.grad for half in halves], -1))


@pytest.mark.emulated
@every_activation
def test_large_inputs_give_finite_values_and_gradients(every_backend, activation):
    x = tensor([sign * size for size in (11, 13.3, 256, 1e20, 3e38) for sign in (1, -1)]).requires_grad_()
    out = gated_activation(x, torch.ones_like(x), activation=activation)
    out.backward(torch.ones_like(x))
    torch.testing.assert_close(out, x.relu(), rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(x.grad, (x > 0).float(), rtol=0, atol=1e-3)


@pytest.mark.emulated
@every_activation
def test_the_negative_tail_keeps_a_small_relative_error(every_backend, activation):
    x = torch.linspace(-10, -4, 200, device=DEVICE)
    wide = exact(x)
    share = {
        "silu": wide.sigmoid(),
        "gelu": torch.special.log_ndtr(wide).exp(),
        "gelu_tanh": ((8 / torch.pi) ** 0.5 * (wide + 0.044715 * wide**3)).sigmoid(),
    }[activation]
    out = gated_activation(x, torch.ones_like(x), activation=activation)
    torch.testing.assert_close(exact(out), wide * share, rtol=3e-5, atol=2e-37)


@pytest.mark.parametrize(("activation", "value"), [("gelu", 2.6906392), ("gelu_tanh", 2.6911124)])
def test_the_two_gelus_are_told_apart(every_backend, activation, value):
    assert gated_activation(tensor([2.7, 1.0]), activation=activation).item() == pytest.approx(value, abs=1e-6)


@settings(max_examples=25)
@given(st.data())
def test_any_rank_and_strides(data):
    guarded, sizes = Guarded(), st.sampled_from([0, 1, 2, 5])
    shape = (*data.draw(st.lists(sizes, max_size=3)), 2 * data.draw(sizes))
    names = data.draw(st.sampled_from([["x"], ["x", "up"]]))
    operands = {name: strided(data, guarded, shape, data.draw(st.sampled_from(FLOATS))) for name in names}
    compare("gated_activation", assertion=assert_within_rounding, gate_first=data.draw(st.booleans()), **operands)
    guarded.check()


def test_backward_saves_only_its_input():
    x, saved = randn(5, 16).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        gated_activation(x)
    assert [one.data_ptr() for one in saved] == [x.data_ptr()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(3, 5)}, "an even one without `up`"),
        ({"x": torch.ones(())}, "expected a last size"),
        ({"x": torch.ones(4, dtype=torch.float64)}, "x has dtype float64"),
        ({"x": torch.ones(2, 4), "up": torch.ones(4)}, "up has shape"),
        ({"x": torch.ones(4), "up": torch.ones(4, device="meta")}, "up is on meta"),
        ({"x": torch.ones(4), "up": 2.0}, "up is of type float"),
        ({"x": torch.ones(4), "activation": "relu"}, "expected one of silu, gelu, gelu_tanh"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fused_ops.ArgumentError, match=message):
        gated_activation(**arguments)
