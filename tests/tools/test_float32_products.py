import pytest
import torch
import torch.nn.functional as F
from fused_ops_autotune.benchmarking import float32_products, model_steps
from torch.profiler import profile


def layer_results(linear, operands):
    x, weight, bias, d_out = (one.detach().requires_grad_() for one in operands)
    out = linear(x, weight, bias)
    return out, *torch.autograd.grad(out, (x, weight), d_out)


def operators_in(call):
    with profile() as profiler:
        call()
    return {event.name for event in profiler.events()}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_linear_layer_gives_the_exact_results_rounded_once(compiled):
    # Sums of these integers are exact in float32, and not in bfloat16.
    operands = [torch.randint(-50, 50, shape).double() for shape in [(2, 9, 40), (24, 40), (24,), (2, 9, 24)]]
    expected = [one.bfloat16() for one in layer_results(F.linear, operands)]
    linear = torch.compile(lambda *given: F.linear(*given)) if compiled else F.linear
    with float32_products.in_use():
        results = layer_results(linear, [one.bfloat16() for one in operands])
    torch.testing.assert_close(list(results), expected, rtol=0, atol=0)


def test_the_factors_of_addmm_keep_their_meaning():
    left, right, bias = torch.full((2, 3), 2.0), torch.ones(3, 4), torch.full((4,), 10.0)
    with float32_products.in_use():
        assert torch.addmm(bias, left, right, beta=2, alpha=0.5).tolist() == [[23.0] * 4] * 2
        assert torch.addmm(bias * torch.nan, left, right, beta=0).tolist() == [[6.0] * 4] * 2


def test_the_casts_count_as_part_of_the_product_and_torch_gets_its_kernels_back():
    x = torch.ones(8, 8, dtype=torch.bfloat16)
    with float32_products.in_use(), profile() as profiler:
        torch.mm(x, x)
    assert [event.name for event in profiler.events() if not model_steps._is_inside_a_product(event)] == ["aten::mm"]
    assert "aten::bmm" in {event.name for event in profiler.events()}
    assert "aten::bmm" not in operators_in(lambda: torch.mm(x, x))


def test_a_product_in_place_is_widened_under_autocast_too():
    """257 is no bfloat16, so a product that was rounded before the sum would leave 0."""
    left, right = torch.tensor([[256.0, 1.0]]).bfloat16(), torch.ones(2, 1, dtype=torch.bfloat16)
    with float32_products.in_use(), torch.autocast("cpu", torch.bfloat16):
        assert torch.full((1, 1), -256.0, dtype=torch.bfloat16).addmm_(left, right).item() == 1


def test_attentions_gradients_are_rounded_once():
    operands = [torch.randn(1, 2, 40, 16).bfloat16().requires_grad_() for _ in range(3)]
    out = torch.nn.functional.scaled_dot_product_attention(*operands)
    d_out, node = torch.randn_like(out), out.grad_fn
    saved = [one.detach().float() for one in (d_out, *operands, out, node._saved_logsumexp)]
    expected = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*saved, 0.0, False)
    with float32_products.in_use():
        gradients = torch.autograd.grad(out, operands, d_out)
    torch.testing.assert_close(gradients, [one.bfloat16() for one in expected], rtol=0, atol=0)
