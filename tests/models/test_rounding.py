"""In bfloat16, patching changes only the fused sites, and each of those gives the nearest value to the exact one.

Whole models' errors are not compared: the layers between the sites add so much rounding that either model can win.
"""

import copy
import inspect

import pytest
import torch
from support import DEVICE, exact, randn
from tiny_models import FAMILIES, make, outcome

import fused_ops
from fused_ops.integrations.diffusers import families, fusions


def unfuse_and_record(patch):
    """Makes every site run as its plain expression. The list fills with (site, arguments, results)."""
    calls = []

    def recording(site):
        def record(*args, **kwargs):
            calls.append((site, inspect.signature(site).bind(*args, **kwargs).arguments, site(*args, **kwargs)))
            return calls[-1][-1]

        return record

    patch.setattr(fusions, "fit", lambda *_: False)
    for module in (fusions, *families.FAMILIES):
        for name in sorted(vars(module).keys() & {"ada_norm", "gated_add", "gated_add_norm", "branch_norm"}):
            patch.setattr(module, name, recording(getattr(module, name)))
    return calls


def contiguous_arguments(_, arguments):
    """How a layer rounds can depend on its input's strides."""
    return tuple(value.contiguous() if torch.is_tensor(value) else value for value in arguments)


def formula(stored, x, norm=None, residual=None, gate=None, scale=0, shift=0):
    """Computes any fused expression. A norm sees the sum as it is stored."""
    sums = []
    if residual is not None:
        sums = [residual + (x if gate is None else gate * x)]
        x = sums[0] + (stored - sums[0]).detach()
    return sums if norm is None else [norm(x) * (1 + scale) + shift, *sums]


def listed(results):
    return [results] if torch.is_tensor(results) else list(results)


def assert_nearest(got, oracle):
    """No value of that dtype is closer, but for float32's own error."""
    excess = (exact(got) - oracle).abs() - (oracle.to(got.dtype) - oracle).abs()
    assert excess.max() <= 1e-5 * oracle.abs().max()


def check_site(site, arguments, plain, autocast):
    given = {name: value.detach().requires_grad_() for name, value in arguments.items() if torch.is_tensor(value)}
    wide = {name: exact(value).requires_grad_() for name, value in given.items()}
    norm = arguments.get("norm", torch.nn.Identity())
    wide_norm = copy.deepcopy(norm).to("cpu", torch.float64)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast), fused_ops.record_launches() as launches:
        results = listed(site(**arguments | given))
    assert launches or (site is fusions.gated_add and "gate" not in given)
    # Under autocast, a norm may do the next layer's cast for it.
    kept = slice(1 if autocast and site in (fusions.ada_norm, fusions.gated_add_norm) else 0, None)
    assert [result.dtype for result in results[kept]] == [result.dtype for result in listed(plain)[kept]]

    expected = formula(exact(results[-1]), **wide, norm=wide_norm if "norm" in arguments else None)
    seeds = [randn(*result.shape, dtype=result.dtype) for result in results]
    results += torch.autograd.grad(results, [*given.values(), *norm.parameters()], seeds)
    expected += torch.autograd.grad(expected, [*wide.values(), *wide_norm.parameters()], [*map(exact, seeds)])
    for result, oracle in zip(results, expected, strict=True):
        assert_nearest(result, oracle)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("autocast", [False, True])
def test_only_the_sites_change_and_they_round_once(family, autocast, monkeypatch):
    model, inputs = make(family)
    fused_ops.patch(twin := copy.deepcopy(model if autocast else model.bfloat16()))
    with (
        monkeypatch.context() as patch,
        torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast),
        torch.nn.modules.module.register_module_forward_pre_hook(contiguous_arguments),
    ):
        calls = unfuse_and_record(patch)
        # Not the gradients, which autograd may sum in another order.
        torch.testing.assert_close(outcome(twin, inputs)["out"], outcome(model, inputs)["out"], rtol=0, atol=0)
    assert calls
    for call in calls:
        check_site(*call, autocast)
