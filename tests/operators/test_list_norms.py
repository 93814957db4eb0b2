import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    FLOATS,
    LIST_SHAPES,
    Guarded,
    assert_accurate,
    assert_within_rounding,
    exact,
    randn,
    strided,
    tensor,
)
from unusual_tensors import freed, negated, wrapped, zero_tensor

import fused_ops
from fused_ops import ArgumentError, clip_grad_norm_, foreach_norm, record_launches

every_backend = pytest.mark.usefixtures("every_backend")


def with_grads(grads):
    params = [torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device, requires_grad=True) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


def clipped_in_float64(grads, max_norm):
    params = with_grads([exact(grad) for grad in grads])
    return torch.nn.utils.clip_grad_norm_(params, max_norm), [param.grad for param in params]


def launch_count(launches, with_kernels, without):
    assert len(launches) == (without if launches[0].backend == "torch" else with_kernels)


@pytest.mark.emulated
@every_backend
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_norms(dtype):
    x = [randn(size, dtype=dtype) for size in (0, 70_001, 1, 0, 32768, 1031, 0)]
    x.append(torch.full((9,), 60000, dtype=dtype, device=DEVICE))  # past float16's range together
    with record_launches() as launches:
        norms = foreach_norm(x)
    launch_count(launches, 2, 1)
    assert (norms.dtype, norms.device) == (torch.float32, x[0].device)
    torch.testing.assert_close(exact(norms), torch.stack([exact(value).norm() for value in x]), rtol=1e-6, atol=0)


@pytest.mark.emulated
def test_a_tensor_with_more_chunks_than_are_added_at_once():
    x = [randn(5), torch.full((3000, 3000), 0.5, dtype=torch.bfloat16, device=DEVICE), tensor([3, 4], torch.bfloat16)]
    assert foreach_norm(x)[1:].tolist() == [1500, 5]


@pytest.mark.emulated
@every_backend
def test_norms_of_nothing_and_of_non_finite_values():
    assert foreach_norm([]).shape == (0,)
    assert foreach_norm([randn(0), randn(0, 3)]).tolist() == [0, 0]
    norms = foreach_norm([tensor([1, float("nan")]), tensor([3, 4]), tensor([-float("inf"), 1])])
    torch.testing.assert_close(norms, tensor([float("nan"), 5, float("inf")]), equal_nan=True)


def test_an_infinite_norm_stays_infinite_in_a_long_list():
    """Its sum takes several blocks, and what rounding lost from an infinite one would be NaN."""
    params = with_grads([tensor([float("inf")]), *randn(5000, 1)])
    assert clip_grad_norm_(params, 1.0) == float("inf")


def test_unusual_and_bad_tensors():
    x = tensor([3, 4])
    assert foreach_norm([negated(x), zero_tensor(x), x, x[:1].expand(4)]).tolist() == [5, 0, 5, 6]
    assert foreach_norm([wrapped(x)]).tolist() == [5]
    for bad, message in [(freed(x), "freed"), (x.int(), "int32"), (None, "None"), (x.clone().requires_grad_(), "grad")]:
        with pytest.raises(ArgumentError, match=message):
            foreach_norm([x, bad])


@pytest.mark.emulated
@settings(max_examples=25)
@given(st.data(), LIST_SHAPES)
def test_any_strides_and_mixed_dtypes(data, shapes):
    torch.manual_seed(0)
    guarded = Guarded()
    grads = [strided(data, guarded, shape, data.draw(st.sampled_from(FLOATS))) for shape in shapes]
    assert_within_rounding(foreach_norm(grads), torch.stack([exact(grad).norm() for grad in grads]), 1e-6)
    norm, clipped = clipped_in_float64(grads, 0.5)
    assert_within_rounding(clip_grad_norm_(with_grads(grads), 0.5), norm, 1e-6)
    for grad, oracle in zip(grads, clipped, strict=True):
        assert_within_rounding(grad, oracle, 1e-6)
    guarded.check()


@pytest.mark.emulated
@every_backend
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_clipping(dtype):
    grads = [randn(size, dtype=dtype) for size in (40_000, 0, 1031)]
    norm, clipped = clipped_in_float64(grads, 7.0)
    params, version = [*with_grads(grads), randn(3)], grads[0]._version
    with record_launches() as launches:
        got = clip_grad_norm_(iter(params), 7.0)
    launch_count(launches, 3, 2)
    assert (got.dtype, got.shape, grads[0]._version > version) == (dtype, (), True)
    assert_within_rounding(got, norm, 1e-6)
    assert_accurate(torch.cat(grads), torch.cat(clipped))


def test_the_signature_is_torchs():
    def defaults(function):
        return [(name, parameter.default) for name, parameter in inspect.signature(function).parameters.items()]

    assert defaults(clip_grad_norm_) == defaults(torch.nn.utils.clip_grad_norm_)


@pytest.mark.emulated
@every_backend
@pytest.mark.parametrize("max_norm", [100.0, float("inf"), 0, torch.tensor(0.5)], ids=str)
@pytest.mark.parametrize("value", [1.0, 0.0, float("inf"), float("nan")])
def test_extremes_are_as_in_torch(value, max_norm):
    ours, theirs = (with_grads([tensor([value, 0]), tensor([0.0, -value]), tensor([2 * (value != 0)])]) for _ in "ot")
    norms = clip_grad_norm_(ours, max_norm), torch.nn.utils.clip_grad_norm_(theirs, max_norm)
    torch.testing.assert_close(*norms, equal_nan=True)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs], equal_nan=True)


@pytest.mark.emulated
def test_gradients_within_the_limit_keep_their_bits():
    grads = [randn(1000), randn(1000, dtype=torch.bfloat16)]
    before = [grad.clone() for grad in grads]
    assert clip_grad_norm_(with_grads(grads), 1e3).dtype == torch.float32
    torch.testing.assert_close(grads, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("norm_type", "convert"),
    [
        (1, list),
        ("inf", list),
        (2, lambda params: [*params, params[0]]),
        (2, lambda params: [*params, *with_grads([torch.ones(2, dtype=torch.float64)])]),
        (2, lambda params: with_grads([torch.ones(2, dtype=torch.complex64)])),
        (2, lambda params: [randn(2)]),
    ],
    ids=["1-norm", "max norm", "listed twice", "float64", "complex", "no gradient"],
)
def test_what_the_kernels_do_not_take_goes_to_torch(norm_type, convert):
    ours, theirs = (convert(with_grads([tensor([3, -4]), tensor([12])])) for _ in "ot")
    with record_launches() as launches:
        norm = clip_grad_norm_(ours, 1.0, norm_type)
    assert not launches
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, 1.0, norm_type), rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs], rtol=0, atol=0)


def test_gradients_to_which_autograd_gave_one_storage_go_to_torch():
    results = []
    for clip in (clip_grad_norm_, torch.nn.utils.clip_grad_norm_):
        a, b = (torch.ones(2, device=DEVICE, requires_grad=True) for _ in "ab")
        ((a.view(1, 2) + b.view(1, 2)) * tensor([[3, 4]])).sum().backward()
        b.grad = a.grad.view(2)  # as some versions of autograd leave it
        results.append([clip([a, b], 1.0), a.grad, b.grad])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_one_tensor_and_a_used_up_generator():
    (param,) = with_grads([tensor([3, 4])])
    assert clip_grad_norm_(param, 1.0) == 5
    with pytest.warns(UserWarning, match="empty generator"):
        assert clip_grad_norm_((one for one in []), 1.0) == 0


@every_backend
def test_errors_come_before_any_write():
    good = tensor([3, 4])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(with_grads([good, tensor([float("inf")])]), 1.0, error_if_nonfinite=True)
    for norm_type in (2, 1):
        with pytest.raises(ArgumentError, match=r"grads\[1\] .* freed"):
            clip_grad_norm_(with_grads([good, freed(good)]), 1.0, norm_type)
    with pytest.raises(ArgumentError, match=r"max_norm .* freed"):
        clip_grad_norm_(with_grads([good]), freed(tensor(1.0)))
    with record_launches(dry_run=True):
        clip_grad_norm_(with_grads([good]), 1.0, error_if_nonfinite=True)
    assert good.tolist() == [3, 4]


@pytest.mark.emulated
def test_no_config_changes_the_order_of_the_additions():
    x = [randn(300_000)]
    with fused_ops.use_config("chunk_squares", programs_per_core=1, prefetch=False, evict_first=True):
        changed = foreach_norm(x)
    assert torch.equal(changed, foreach_norm(x))
    for name in ("block", "blocks_per_program", "num_warps"):
        with pytest.raises(ArgumentError, match=f"{name} is not a parameter"):
            fused_ops.use_config("chunk_squares", **{name: 8}).__enter__()
