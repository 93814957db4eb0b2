import pytest
import torch
from attention import compare
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, FLOATS, Guarded, assert_within_rounding, exact, randn, strided, tensor

import fused_ops
from fused_ops import gated_activation

ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


@pytest.mark.emulated
@every_activation
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_packed(every_backend, dtype, activation):
    with fused_ops.record_launches() as launches:
        compare("gated_activation", x=2 * randn(2, 9, 1160, dtype=dtype), activation=activation, gate_first=False)
    assert [launch.kernel for launch in launches] == ["gated_activation_forward", "gated_activation_backward"]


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


@every_activation
def test_nan_stays_nan(every_backend, activation):
    x = tensor([float("nan"), 1.0]).requires_grad_()
    out = gated_activation(x, activation=activation)
    out.backward()
    assert out.isnan().all()
    assert x.grad.isnan().all()


@settings(max_examples=25)
@given(st.data())
def test_any_rank_and_strides(data):
    guarded, sizes = Guarded(), st.sampled_from([0, 1, 2, 5])
    shape = (*data.draw(st.lists(sizes, max_size=3)), 2 * data.draw(sizes))
    names = data.draw(st.sampled_from([["x"], ["x", "up"]]))
    operands = {name: strided(data, guarded, shape, data.draw(st.sampled_from(FLOATS))) for name in names}
    compare("gated_activation", assertion=assert_within_rounding, gate_first=data.draw(st.booleans()), **operands)
    guarded.check()


@pytest.mark.emulated
def test_offsets_past_2_to_the_31():
    """A CPU maps the storage lazily, so only the pages that are touched exist."""
    torch.use_deterministic_algorithms(False)
    storage = torch.empty(2**32 + 256, dtype=torch.bfloat16, device=DEVICE)
    for strides in [(2**31, 32, 1), (32, 2**30, 1)]:
        x = storage.as_strided((2, 3, 32), strides).copy_(randn(2, 3, 32))
        compare("gated_activation", assertion=assert_within_rounding, x=x)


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
