"""A repeated call skips what it has already worked out. It must still see all that can change in between."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, assert_near, exact, randn

import fused_ops
from fused_ops import ArgumentError, aclnn
from fused_ops.runtime.recognition import Recent, Recogniser

SHAPE = (2, 4, 4)


def modulate(x, y):
    return fused_ops.modulate(x, y), exact(x) * (1 + exact(y))


def modulate_into(x, y):
    return aclnn.modulate(y, out=torch.empty_like(y)) + aclnn.modulate(x), exact(x) + exact(y)


def foreach_add(x, y):
    return fused_ops.foreach_add([x], [y])[0], exact(x) + exact(y)


def adam(x, y):
    """With these settings, a step subtracts the sign of the gradient."""
    expected, moments = exact(x) - exact(y).sign(), randn(2, *x.shape).abs()
    aclnn.apply_adam_w_v2(x, *moments, None, y, torch.ones(1), 1.0, 0.0, 0.0, 0.0, 0.0, False, False)
    return x, expected


def warm(call):
    x, y = randn(*SHAPE), randn(*SHAPE)
    for _ in range(2):
        assert_near(*call(x, y))
    return x, y


def swap_data(tensor):
    tensor.data = randn(*SHAPE)


def swap_for_a_negated_view(tensor):
    torch.utils.swap_tensors(tensor, torch._neg_view(randn(*SHAPE)))


def set_at_an_offset(tensor):
    tensor.set_(randn(40).untyped_storage(), 3, SHAPE)


def transpose(tensor):
    tensor.transpose_(1, 2)


def move_the_storage(tensor):
    tensor.untyped_storage().resize_(4096)
    tensor.copy_(randn(*SHAPE))


every_call = pytest.mark.parametrize("call", [modulate, modulate_into, foreach_add, adam])
either_tensor = pytest.mark.parametrize("place", [0, 1])


@every_call
@either_tensor
@pytest.mark.parametrize("change", [swap_data, swap_for_a_negated_view, set_at_an_offset, transpose, move_the_storage])
def test_a_tensor_that_was_changed_in_place_is_read_as_it_is_now(call, place, change):
    tensors = warm(call)
    change(tensors[place])
    for _ in range(2):
        assert_near(*call(*tensors))


@pytest.mark.parametrize(
    "call",
    [
        fused_ops.modulate,
        lambda x, y: aclnn.modulate(x, out=y),
        lambda x, y: fused_ops.foreach_add_([x], [y]),
        lambda x, y: aclnn.apply_adam_w_v2(
            x, *randn(2, *SHAPE).abs(), None, y, torch.ones(1), 1.0, 0.0, 0.0, 0.0, 0.0, False, False
        ),
    ],
    ids=["modulate", "modulate_into", "foreach_add_", "adam"],
)
@either_tensor
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensor: tensor.untyped_storage().resize_(0), "freed or shrunk"),
        (lambda tensor: tensor.untyped_storage().resize_(tensor.nbytes), "freed or shrunk"),
        (lambda tensor: setattr(tensor, "data", tensor.double()), "dtype"),
        (lambda tensor: tensor.resize_(2, 4, 3), "shape"),
        (lambda tensor: torch.utils.swap_tensors(tensor, tensor.to("meta")), "is on"),
    ],
    ids=["freed", "short by its offset", "dtype", "shape", "device"],
)
def test_a_tensor_that_was_spoilt_in_place_is_refused(call, place, spoil, message):
    tensors = [randn(0).set_(randn(33).untyped_storage(), 1, SHAPE) for _ in range(2)]
    for _ in range(2):
        call(*tensors)
    spoil(tensors[place])
    with pytest.raises(ArgumentError, match=message):
        call(*tensors)


def test_the_same_tensors_as_other_operands():
    x, y = warm(modulate)
    assert_near(fused_ops.modulate(x, None, y), exact(x) + exact(y))


@pytest.mark.parametrize("call", [modulate, foreach_add])
def test_one_tensor_twice_and_then_two(call):
    x, y = randn(2, 3, 3), randn(2, 3, 3)
    for second in (x, x, y, y.mT, x):
        assert_near(*call(x, second))


def test_statistics_that_a_hook_has_laid_out_anew():
    x, scale, d_out = randn(*SHAPE).requires_grad_(), randn(2, 4), randn(*SHAPE)
    (expected,) = torch.autograd.grad(fused_ops.ada_layer_norm(x, scale, None), x, d_out)

    def spread(saved):
        return torch.stack([saved, saved + 1], -1)[..., 0] if saved.shape[-1] == 1 else saved

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, spread):
        out = fused_ops.ada_layer_norm(x, scale, None)
    assert torch.equal(torch.autograd.grad(out, x, d_out)[0], expected)


@every_call
def test_the_backend_variable_is_read_at_every_call(call, monkeypatch):
    tensors, backends = warm(call), []
    for name in ("", "torch", ""):
        with monkeypatch.context() as patch, fused_ops.record_launches() as launches:
            if name:
                patch.setenv("FUSED_OPS_BACKEND", name)
            assert_near(*call(*tensors))
        backends.append(launches[0].backend)
    assert backends[0] == backends[2] != backends[1] == "torch"


@every_call
def test_no_tensor_is_kept_alive(call):
    references = [weakref.ref(tensor.untyped_storage()) for tensor in warm(call)]
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@every_call
def test_threads_with_tensors_of_their_own(call):
    warm(call)
    pairs = [(randn(*SHAPE), randn(*SHAPE)) for _ in range(40)]
    with ThreadPoolExecutor(4) as threads:
        for got, expected in threads.map(lambda pair: call(*pair), pairs):
            assert_near(got, expected)


@pytest.mark.parametrize(("tensors", "most"), [(0, 4096), (8000, 17), (10**9, 16)])
def test_a_cache_has_room_for_fewer_values_of_more_tensors(tensors, most):
    recent, lengths = Recent(), []
    for number in range(10_000):
        assert recent.put(number, number, tensors) == recent[number]
        lengths.append(len(recent))
    assert max(lengths) == most


def test_a_key_keeps_its_latest_checks():
    recogniser = Recogniser()
    lists = [[torch.ones(1, device=DEVICE), torch.ones(size, device=DEVICE)] for size in range(17)]
    for size, tensors in enumerate(lists):
        recogniser.remember("key", tensors, size)
    assert [recogniser.find("key", tensors) for tensors in lists] == [None, *range(1, 17)]
