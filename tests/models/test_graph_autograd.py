"""A compiled graph hides nothing from autograd: neither a later write, nor a value that the caller holds."""

import copy

import pytest
import torch
import torch.nn.functional as F
from graph_support import assert_close, fresh_compiler, is_a_refused_write, without_code_generation  # noqa: F401
from support import DEVICE, randn
from torch.utils.checkpoint import checkpoint

import fused_ops

H = 16


@pytest.fixture(autouse=True)
def no_cached_graphs():
    """Inductor's cache is not keyed on the Python that these tests are about."""
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def ln(x):
    return F.layer_norm(x, (H,))


def stream_updated_in_place(compile, x, condition):
    block = compile(lambda x, scale: ln(x.flatten(1, 2).float()) * (1 + scale))
    x = x.bfloat16()
    x += block(x, condition[:, :1]).view_as(x)
    return x


def input_written_after_a_break(compile, x, condition):
    def block(x, condition):
        scale, shift = condition.chunk(2, 1)
        out = ln(x[:, 0]) * (1 + scale) + shift
        torch._dynamo.graph_break()
        condition += 1
        return out

    return compile(block)(x, condition.clone())


def input_behind_a_copy(compile, x, condition):
    condition = condition.clone()
    out = compile(lambda x, condition: ln(x[:, 0]) * (1 + condition.view(-1, 1, H).clone()[:2]))(x, condition)
    condition += 1
    return out


def result_written_later(compile, x, condition):
    def block(x, condition):
        projected = F.linear(condition, x[0, 0].T @ x[0, 0] / H)
        scale, shift = projected.chunk(2, 1)
        return ln(x[:, 0]) * (1 + scale) + shift, projected

    out, projected = compile(block)(x, condition)
    projected.detach().add_(1)
    return out


def view_of_the_sum_written_later(compile, x, condition):
    def block(x, condition):
        summed = x[:, 0] + condition[:, :1] * x[:, 1]
        centred = summed - summed.mean(-1, keepdim=True)
        normed = centred * (centred.square().mean(-1, keepdim=True) + 0.1).rsqrt()
        return normed * (1 + condition[:, 1:]), summed.flatten(0, 1)

    out, summed = compile(block)(x, condition)
    summed.detach().mul_(3)
    return out


def gradients(program, compile, inputs):
    out = program(compile, *inputs)
    return torch.autograd.grad(out, inputs, torch.arange(out.numel(), device=DEVICE).cos().view_as(out).to(out))


def make_inputs():
    return [randn(2, 2, 3, H).requires_grad_(), randn(2, 2, H).requires_grad_()]


@pytest.mark.parametrize("backend", ["fused_ops", "fused_ops_eager"])
@pytest.mark.parametrize(
    "program",
    [
        stream_updated_in_place,
        input_written_after_a_break,
        input_behind_a_copy,
        result_written_later,
        view_of_the_sum_written_later,
    ],
)
def test_a_later_write_gives_eagers_gradients_or_autograds_error(program, backend):
    inputs = make_inputs()
    expected = gradients(program, lambda block: block, inputs)
    with fused_ops.record_fusions() as report:
        try:
            got = gradients(program, lambda block: torch.compile(block, backend=backend), inputs)
        except RuntimeError as error:
            if not is_a_refused_write(error):
                raise
        else:
            for ours, theirs in zip(got, expected, strict=True):
                assert_close(ours, theirs, 2e-2 if program is stream_updated_in_place else 1e-5)
    assert report.fused


def test_plain_inductor_notices_a_write_to_what_an_operator_saved():
    x, condition = randn(2, 3, H).requires_grad_(), randn(2, 2, H)
    out = torch.compile(lambda x, condition: fused_ops.ada_layer_norm(x, *condition.chunk(2, 1)))(x, condition)
    condition += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def residual_and_norm(x, y, gate):
    summed = x + gate * y
    return summed, ln(summed) * (1 + gate)


def test_a_returned_sum_has_its_whole_gradient():
    inputs = [randn(2, 3, H).requires_grad_(), randn(2, 3, H), randn(H)]
    found = []
    for function in (torch.compile(residual_and_norm, backend="fused_ops_eager"), residual_and_norm):
        summed, normed = function(*inputs)
        found += torch.autograd.grad(normed.sin().sum(), summed)
    assert_close(*found, 1e-5)


def test_a_hook_on_an_unused_norm_is_not_called():
    def function(x, y, gate):
        summed, normed = residual_and_norm(x, y, gate)
        return summed * 2, normed

    doubled, normed = torch.compile(function, backend="fused_ops_eager")(
        randn(2, 3, H).requires_grad_(), randn(2, 3, H), randn(H)
    )
    normed.register_hook((calls := []).append)
    doubled.sum().backward()
    assert calls == []


@pytest.mark.parametrize("backend", ["fused_ops_eager", without_code_generation], ids=["eager", "for_inductor"])
def test_a_marked_size_stays_dynamic(backend):
    def function(x, positions):
        return ln(x).transpose(1, 2) + positions

    compiled, positions = torch.compile(function, backend=backend, fullgraph=True), randn(H, 1)
    for tokens in (5, H):
        x = randn(2, tokens, H)
        torch._dynamo.mark_dynamic(x, 1)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(compiled(x, positions), function(x, positions), 1e-5)


def test_a_dynamic_eps_is_not_served_by_anothers_cached_graph():
    def function(x, scale, eps):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 + scale)

    compiled, x, scale = torch.compile(function, backend="fused_ops", dynamic=True), randn(2, 3, H), randn(H)
    with torch._functorch.config.patch(enable_autograd_cache=True), fused_ops.record_launches() as launches:
        for eps in (0.1, 0.5, 2.0):
            assert_close(compiled(x, scale, eps), function(x, scale, eps), 1e-5)
    assert len(launches) == 3


def test_batch_norm_in_a_checkpoint():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(3)

        def forward(self, x, scale):
            return checkpoint(lambda x: ln(self.norm(x)) * (1 + scale), x, use_reentrant=False)

    model = Model().to(DEVICE)
    twin, inputs = copy.deepcopy(model), [randn(2, 3, H).requires_grad_(), randn(H).requires_grad_()]
    with fused_ops.record_fusions() as report:
        got = torch.autograd.grad(torch.compile(twin, backend="fused_ops_eager")(*inputs).sin().sum(), inputs)
    torch.testing.assert_close(got, torch.autograd.grad(model(*inputs).sin().sum(), inputs))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    assert report.fused
