"""`linear` against the expression that it stands for, in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, exact, randn
from torch.utils.checkpoint import checkpoint

import fused_ops
from fused_ops import Adapter, ArgumentError

N, K, R = 24, 32, 4


def decoded(weight, scale):
    return weight.double() * scale.double().repeat_interleave(N // len(scale), 0).repeat_interleave(
        K // scale.shape[1], 1
    )


def expression(x, weight, bias, down, up, other_down, other_up, scale, dropped):
    """The first adapter reads x, and the second has an input and a tensor for its scale."""
    first, second = F.linear(F.linear(x, down), up), F.linear(F.linear(dropped, other_down), other_up)
    return F.linear(x, weight, bias) + 0.3 * first + scale * second


def ours(x, weight, bias, down, up, other_down, other_up, scale, dropped, **options):
    adapters = [Adapter(down, up, 0.3), Adapter(other_down, other_up, scale, dropped)]
    return fused_ops.linear(x, weight, bias, adapters=adapters, **options)


def operands(dtype=torch.float32, of_adapters=torch.float32, leading=(2, 5)):
    streams = [randn(*leading, K, dtype=dtype) for _ in range(2)]
    adapters = [randn(*shape, dtype=of_adapters) for shape in [(R, K), (N, R), (2, K), (N, 2)]]
    return [streams[0], randn(N, K, dtype=dtype), randn(N, dtype=dtype), *adapters, randn(1)[0], streams[1]]


def results(function, given, trained=None):
    given = [one.detach().requires_grad_(trained is None or place in trained) for place, one in enumerate(given)]
    out = function(*given)
    seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out)
    return [out, *torch.autograd.grad(out, [one for one in given if one.requires_grad], seed)]


def assert_right(function, given, trained=None, oracle=expression):
    got, expected = results(function, given, trained), results(oracle, [*map(exact, given)], trained)
    torch.testing.assert_close([*map(exact, got)], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("leading", [(), (1,), (0,), (2, 3, 4)], ids=str)
def test_any_leading_dimensions(leading):
    assert_right(ours, operands(leading=leading))


def test_every_subset_of_gradients():
    given = operands()
    for count in range(1, len(given)):
        for trained in itertools.combinations(range(len(given)), count):
            assert_right(ours, given, trained)


def test_any_strides_and_no_bias_or_adapter():
    given = [one.mT.contiguous().mT if one.dim() > 1 else one for one in operands()]
    assert_right(ours, given)
    assert_right(fused_ops.linear, given[:2], oracle=F.linear)


def test_an_input_that_is_of_low_rank_already():
    def plain(x, weight, low, up):
        return F.linear(x, weight) - F.linear(low, up)

    def fused(x, weight, low, up):
        return fused_ops.linear(x, weight, adapters=[Adapter(None, up, -1, low)])

    assert_right(fused, [randn(3, K), randn(N, K), randn(3, R), randn(N, R)], oracle=plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_it_is_no_less_accurate_than_eager_and_gradients_keep_their_dtypes(dtype):
    """Each error is a mean over thousands of elements. Eager's has more roundings in it."""
    given = operands(dtype, leading=(512,))
    oracle = results(expression, [*map(exact, given)])
    with torch.autocast(DEVICE.type, dtype):
        got, eager = results(ours, given), results(expression, given)
    assert [one.dtype for one in got] == [dtype] + [one.dtype for one in given]
    for place in (0, 1):  # the result, and x's gradient
        assert (exact(got[place]) - oracle[place]).norm() <= 1.05 * (exact(eager[place]) - oracle[place]).norm()
    for one, expected in zip(got[2:-2], oracle[2:-2], strict=True):
        assert (exact(one) - expected).norm() <= 0.02 * expected.norm()


def test_backward_outside_or_under_another_autocast_is_the_same():
    given = [one.requires_grad_() for one in operands()]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = fused_ops.linear(*given[:3], adapters=[Adapter(*given[3:5])])
    outside = torch.autograd.grad(out.sum(), given[:5], retain_graph=True)
    with torch.autocast(DEVICE.type, torch.float16):
        torch.testing.assert_close(torch.autograd.grad(out.sum(), given[:5]), outside, rtol=0, atol=0)


@pytest.mark.parametrize("code", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8], ids=str)
def test_a_coded_weight_is_scaled_alone_and_is_not_kept_dense(code):
    weight, scale, (x, _, *others) = (4 * randn(N, K)).to(code), randn(3, 2) / 100, operands()

    def fused(x, *rest):
        return ours(x, weight, *rest, weight_scale=scale)

    assert_right(fused, [x, *others], oracle=lambda x, *rest: expression(x, decoded(weight, scale).cpu(), *rest))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        fused(x.requires_grad_(), *others)
    assert [one.dtype for one in saved if one.numel() == N * K] == [code]


def test_decoding_uses_the_dtype_of_the_product():
    weight, scale = torch.full((1, 1), 448.0, device=DEVICE).to(torch.float8_e4m3fn), randn(1, 1).fill_(512).half()
    x = torch.ones(1, dtype=torch.bfloat16, device=DEVICE)
    assert fused_ops.linear(x, weight, weight_scale=scale) == 448 * 512


def test_the_result_may_be_written_to_and_backward_may_run_twice():
    def written(function):
        return lambda *given: function(*given).add_(1).square()

    assert_right(
        written(lambda *given: ours(*given) / 64), operands(), oracle=written(lambda *given: expression(*given) / 64)
    )
    given = [one.requires_grad_() for one in operands()]
    out = ours(*given)
    out += 1
    first, second = (torch.autograd.grad(out.sum(), given, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_backward_reads_a_weight_where_it_is_now_and_keeps_no_old_copy_alive():
    x, weight = randn(3, K).requires_grad_(), torch.nn.Parameter(randn(N, K), requires_grad=False)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = fused_ops.linear(x, weight)
    old = torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage())
    weight.data = torch.ones_like(weight)
    assert old.expired()
    assert torch.autograd.grad(out.sum(), x)[0].eq(N).all()


def test_a_second_derivative():
    def penalised(function):
        def run(*given):
            (gradient,) = torch.autograd.grad((function(*given) / 64).sin().sum(), given[4], create_graph=True)
            return gradient

        return run

    assert_right(penalised(ours), operands(), oracle=penalised(expression))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.integration)])
def test_it_compiles_to_one_graph_for_any_number_of_rows(backend):
    torch.compiler.reset()
    compiled = torch.compile(ours, backend=backend, dynamic=True, fullgraph=True)
    assert_right(compiled, operands(leading=(6, 5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right(compiled, operands(leading=(3, 7)))


def test_a_compiled_layer_keeps_no_dense_weight_under_autocast():
    weight, saved = randn(N, K).to(torch.float8_e4m3fn), []
    compiled = torch.compile(lambda x: fused_ops.linear(x, weight).sin(), backend="aot_eager_decomp_partition")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
            assert compiled(randn(3, K).requires_grad_()).dtype == torch.bfloat16
    assert [one.dtype for one in saved if one.numel() == N * K] == [torch.float8_e4m3fn]


def test_a_compiled_checkpoint_does_not_recompute_a_result_that_no_gradient_needs():
    def checkpointed(*given):
        return checkpoint(ours, *given, use_reentrant=False)

    compiled = torch.compile(checkpointed, backend="aot_eager_decomp_partition", fullgraph=True)
    assert_right(compiled, operands())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        results(compiled, operands())
    assert [event.name for event in profiler.events()].count("fused_ops::_linear_forward") == 1


def test_it_is_a_registered_op():
    x, weight, bias, down, up, *_ = (one.requires_grad_() for one in operands())
    torch.library.opcheck(
        torch.ops.fused_ops.linear.default, (x, weight, bias, None, None, [down], [None], [up], [0.5])
    )


BAD = {
    r"expected \[..., K\] and \[N, K\]": lambda: {"weight": randn(K, N)},
    "weight has dtype float64": lambda: {"weight": randn(N, K).double()},
    "x is of type list": lambda: {"x": [1.0]},
    r"bias has shape \[3\]": lambda: {"bias": randn(3)},
    "weight is not coded": lambda: {"weight_scale": randn(1, 1)},
    "weight_scale requires grad": lambda: {
        "weight": randn(N, K).to(torch.int8),
        "weight_scale": randn(1, 1).requires_grad_(),
    },
    "expected a list of Adapter": lambda: {"adapters": Adapter(randn(R, K), randn(N, R))},
    r"adapters\[0\] is of type tuple": lambda: {"adapters": [(randn(R, K), randn(N, R))]},
    r"adapters\[0\].up has shape": lambda: {"adapters": [Adapter(randn(N, R), randn(R, K))]},
    r"adapters\[0\].down has shape": lambda: {"adapters": [Adapter(randn(2, K), randn(N, R))]},
    r"adapters\[0\].input is None": lambda: {"adapters": [Adapter(None, randn(N, R))]},
    r"adapters\[0\].input has shape": lambda: {"adapters": [Adapter(randn(R, K), randn(N, R), input=randn(1, K))]},
    r"adapters\[0\].scale has shape": lambda: {"adapters": [Adapter(randn(R, K), randn(N, R), randn(N))]},
    r"adapters\[0\].scale is '1'": lambda: {"adapters": [Adapter(randn(R, K), randn(N, R), "1")]},
    "weight is on meta": lambda: {"weight": torch.empty(N, K, device="meta")},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused(message):
    with pytest.raises(ArgumentError, match=message):
        fused_ops.linear(**{"x": randn(3, K), "weight": randn(N, K)} | BAD[message]())
