"""Runs code both eagerly and through a compile backend, and holds the two to the same meaning."""

from typing import NamedTuple

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from support import DEVICE, exact
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_leaves

import fused_ops
from fused_ops.rewrite.backends import _options
from fused_ops.rewrite.report import FusionReport, publish
from fused_ops.rewrite.rewriting import rewrite

# For a whole program, in which eager rounds after each step and the kernels only once.
TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def formulas(monkeypatch):
    """Serves tests of the rewrite alone, which would otherwise compile a kernel for each mix of operands."""
    monkeypatch.setenv("FUSED_OPS_BACKEND", "torch")


@pytest.fixture
def quick_kernels(monkeypatch):
    """Serves the same tests where the rewrite is for Inductor, and so asks for a backend with kernels."""
    if DEVICE.type == "cpu":
        monkeypatch.setenv("FUSED_OPS_BACKEND", "interpreter")


def _run_as_inductor_would(graph, _):
    """Inductor makes each view from raw memory, so that it does not share its base's version counter."""

    def run(*inputs):
        return [value.data if torch.is_tensor(value) and value._is_view() else value for value in graph(*inputs)]

    return make_boxed_func(run)


split_for_inductor = aot_autograd(fw_compiler=_run_as_inductor_would, partition_fn=min_cut_rematerialization_partition)


def without_code_generation(module, inputs):
    """Runs the backend "fused_ops" as far as the split into forward and backward, which saves seconds a graph."""
    expressions = rewrite(module, _options(inputs, with_inductor=True))
    compiled = split_for_inductor(module, inputs)
    publish(expressions)
    return compiled


class Outcome(NamedTuple):
    outputs: list
    gradients: list
    inputs: list  # after the call, which may write to them


def outcome(function, inputs, parameters=()):
    inputs = {name: value.detach().clone().requires_grad_(value.requires_grad) for name, value in inputs.items()}
    torch.manual_seed(1)
    outputs = tree_leaves(function(**inputs))
    tracked = [output for output in outputs if output.grad_fn is not None]
    leaves = [leaf for leaf in (*inputs.values(), *parameters) if leaf.requires_grad]
    generator = torch.Generator().manual_seed(2)
    seeds = [torch.randn(output.shape, generator=generator).to(output) for output in tracked]
    gradients = torch.autograd.grad(tracked, leaves, seeds, materialize_grads=True) if tracked else ()
    return Outcome(outputs=outputs, gradients=list(gradients), inputs=list(inputs.values()))


def assert_close(got, expected, tolerance):
    """Compares by norm. Values are near 1 here, so a result that cancels to less is held to an absolute error."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if got.is_complex():
        got, expected = torch.view_as_real(got), torch.view_as_real(expected)
    error, size = (exact(got) - exact(expected)).norm(), exact(expected).norm()
    assert error <= tolerance * max(size, expected.numel() ** 0.5)


def assert_same(got, expected, precision=torch.float32):
    for ours, eager in zip(got.outputs, expected.outputs, strict=True):
        assert ours.requires_grad == eager.requires_grad
        assert torch._prims_common.check_significant_strides(ours, eager, only_cuda=False)[0]
    for ours, eager in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        assert_close(ours, eager, TOLERANCES[precision])


def is_a_refused_write(error):
    return any(words in str(error) for words in ("modified by an inplace operation", "modified inplace", "in-place"))


class Comparison(NamedTuple):
    report: FusionReport
    launched: list  # the operators that ran forward, in order


def compare(function, inputs, backend="fused_ops_eager", precision=torch.float32, compiled=None, **options):
    """`precision` is the coarsest dtype in the function. Without `compiled`, it must be captured as one graph."""
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    expected = outcome(function, inputs, parameters)
    if compiled is None:
        compiled = torch.compile(function, backend=backend, fullgraph=True, **options)
    with fused_ops.record_fusions() as report, fused_ops.record_launches() as launches:
        got = outcome(compiled, inputs, parameters)
    assert_same(got, expected, precision)
    kernels = [launch.kernel for launch in launches]
    return Comparison(report, [kernel.removesuffix("_forward") for kernel in kernels if kernel.endswith("_forward")])
