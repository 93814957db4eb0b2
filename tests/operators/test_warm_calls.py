"""A repeated call skips what it has already worked out. It must still see all that can change in between."""

import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import DEVICE, assert_near, exact, observed, randn

import fused_ops
from fused_ops import ArgumentError, abi, aclnn
from fused_ops.runtime.recognition import Recent, Recogniser

SHAPE = (2, 4, 4)


def modulate(x, y):
    return fused_ops.modulate(x, y), exact(x) * (1 + exact(y))


def modulate_into(x, y):
    return aclnn.modulate(y, out=torch.empty_like(y)) + aclnn.modulate(x), exact(x) + exact(y)


def foreach_add(x, y):
    return fused_ops.foreach_add([x], [y])[0], exact(x) + exact(y)


@functools.cache
def state_of(thread):
    """It stays in one place, or no step would be warm."""
    return randn(*SHAPE).abs(), randn(*SHAPE).abs(), torch.ones(1, device=DEVICE)


def sign_step(x, y):
    """With these settings, a step subtracts the sign of the gradient."""
    m, v, step = state_of(threading.get_ident())
    aclnn.apply_adam_w_v2(x, m, v, None, y, step, 1.0, 0.0, 0.0, 0.0, 0.0, False, False)


def adam(x, y):
    expected = exact(x) - exact(y).sign()
    sign_step(x, y)
    return x, expected


def warm(call):
    x, y = randn(*SHAPE), randn(*SHAPE)
    for _ in range(3):  # places are kept once they have recurred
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
        sign_step,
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
    for _ in range(3):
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


def test_a_warm_check_of_aclnn_sees_its_flag_and_the_lengths_of_its_lists():
    var, m, v, grad, maximum = *randn(4, 3).abs(), randn(5)

    def step(amsgrad):
        aclnn.apply_adam_w_v2(var, m, v, maximum, grad, torch.ones(1), 0.1, 0.9, 0.9, 0.0, 0.1, amsgrad, False)

    step(False)
    with pytest.raises(ArgumentError, match="max_grad_norm has shape"):
        step(True)
    aclnn.foreach_addcmul_scalar_list([var], [m], [v], grad[:1])
    with pytest.raises(ArgumentError, match="x2 has 0 tensors") as caught:
        aclnn.foreach_addcmul_scalar_list([var, m], [], [v], grad[:1])
    assert caught.value.code == 561002


def test_results_that_move_are_each_written_where_they_are():
    x, y = [randn(5), randn(3, 2).bfloat16().T, randn(0), randn(9)[::2]], [2.0, 4.0, 1.0, 8.0]
    for results in [fused_ops.foreach_mul(x, y) for _ in range(4)]:
        assert all(torch.equal(result, one * factor) for result, one, factor in zip(results, x, y, strict=True))


def test_a_new_result_that_is_not_aligned_is_marked_so(monkeypatch):
    x, flags = [randn(8)], []
    for offset in (0, 0, 1, 0):
        monkeypatch.setattr(torch, "empty_like", lambda like, offset=offset: like.new_empty(9)[offset : offset + 8])
        with observed() as seen:
            assert torch.equal(fused_ops.foreach_mul(x, 2)[0], x[0] * 2)
        ((_, (manifest, _)),) = seen
        flags.append(manifest[1 + abi.ALIGNED].item())
    assert flags == [1, 1, 0, 1]


def test_an_output_that_moves_onto_an_input_is_refused():
    x, out, scalars = randn(2, 4, 8), randn(1, 4, 8), randn(1)
    calls = [
        lambda: aclnn.modulate(x[:1], out=out),
        lambda: aclnn.foreach_addcmul_scalar_list([x[:1]], [x[:1]], [x[:1]], scalars, out=[out]),
    ]
    for call in calls * 3:
        call()
    out.set_(x.untyped_storage(), 8, out.shape)
    for call in calls:
        with pytest.raises(ArgumentError, match="share memory"):
            call()


def test_the_grad_mode_comes_back_after_an_error():
    with pytest.raises(ArgumentError, match="expected an int32"):
        fused_ops.foreach_mul([torch.ones(2, dtype=torch.int32, device=DEVICE)], 0.5)
    assert torch.is_grad_enabled()


def test_options_that_change_between_steps_are_obeyed_and_checked():
    ours, theirs = (torch.ones(4, device=DEVICE, requires_grad=True) for _ in range(2))
    optimizers = fused_ops.optim.AdamW([ours], lr=0.1), torch.optim.AdamW([theirs], lr=0.1)
    betas, lr = [0.9, 0.9], torch.tensor(0.1)
    for change in [
        lambda group: group.update(lr=0.2),
        lambda group: group.update(maximize=True, betas=betas),
        lambda group: betas.__setitem__(0, 0.1),
        lambda group: group.update(lr=lr),
        lambda group: lr.fill_(0.5),
        lambda group: group.update(lr=0.2),
    ]:
        for optimizer in optimizers:
            change(optimizer.param_groups[0])
        for _ in range(2):
            ours.grad = theirs.grad = randn(4)
            for optimizer in optimizers:
                optimizer.step()
        assert_near(ours, theirs)
    for name, value in [("seed", 0.0), ("lr", -0.1), ("lr", torch.tensor(-0.1)), ("betas", [0.1, 1.0])]:
        with (
            mock.patch.dict(optimizers[0].param_groups[0], {name: value}),
            pytest.raises(ArgumentError, match="expected"),
        ):
            optimizers[0].step()
        optimizers[0].step()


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
