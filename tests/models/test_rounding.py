"""In bfloat16, a patched module keeps its dtypes, and each fused expression gives the nearest value to the exact one.

Whole models' errors are not compared: the layers between the sites add so much rounding that either model can win.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, exact, randn
from tiny_models import FAMILIES, kernels_of, make, outcome, patched_copy

import fused_ops

EXPRESSIONS = {
    "a modulated norm": lambda self, x, y, row: self.norm(x) * (1 + row) + row,
    "a gated residual": lambda self, x, y, row: x + row * y,
    "a gated activation": lambda self, x, y, row: F.silu(x) * y,
}


class Site(torch.nn.Module):
    def __init__(self, expression):
        super().__init__()
        self.norm, self.expression = torch.nn.LayerNorm(16), expression

    def forward(self, x, y, row):
        return self.expression(self, x, y, row)


def results_of(module, given, seed):
    out = module(*given)
    return [out, *torch.autograd.grad(out, given, seed.to(out), materialize_grads=True)]


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS.keys())
@pytest.mark.parametrize("autocast", [False, True])
def test_a_fused_expression_rounds_once(expression, autocast):
    module = Site(expression).to(DEVICE, torch.bfloat16)
    wide = copy.deepcopy(module).to("cpu", torch.float64)
    x, y, seed = (randn(2, 5, 16, dtype=torch.bfloat16) for _ in range(3))
    given = [one.requires_grad_() for one in (x, y, randn(2, 1, 16, dtype=torch.bfloat16))]
    fused_ops.patch(module)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
        results = results_of(module, given, seed)
    expected = results_of(wide, [exact(one).requires_grad_() for one in given], seed)
    # The row's gradient is left out, since autograd adds its two parts in 16 bits.
    for got, oracle in zip(results[:3], expected, strict=False):
        excess = (exact(got) - oracle).abs() - (oracle.to(got.dtype) - oracle).abs()
        assert excess.max() <= 1e-5 * oracle.abs().max()


@pytest.mark.parametrize("family", [name for name in ("flux", "wan2.2", "z-image", "sd3.5") if name in FAMILIES])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_keeps_its_dtypes_and_its_rotations(family, autocast):
    model, inputs = make(family)
    oracle = outcome(model, inputs)
    twin = patched_copy(model if autocast else model.bfloat16())
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
        ours, theirs, kernels = outcome(twin, inputs), outcome(model, inputs), kernels_of(twin, inputs)
    assert {name: value.dtype for name, value in ours.items()} == {name: value.dtype for name, value in theirs.items()}
    assert kernels.count("norm_rope_forward") == FAMILIES[family].rotations
    # A wrong operand would be off by a half or more.
    assert (ours["out"] - oracle["out"]).norm() < 0.1 * oracle["out"].norm()
