"""A tanh GELU with no gate, which the compile backends replace on a CPU alone."""

import pytest
import torch
import torch.nn.functional as F
from graph_support import compare, fresh_compiler, without_code_generation  # noqa: F401

import fused_ops

both_rewrites = pytest.mark.parametrize(
    "backend", ["fused_ops_eager", without_code_generation], ids=["eager", "for_inductor"]
)


def gelu(x):
    return F.gelu(x, approximate="tanh")


def launched(function, backend, dtype=torch.float32, kernels="cpu"):
    x = torch.randn(2, 8, 8, dtype=dtype, requires_grad=True)
    with fused_ops.use_backend(kernels):
        return compare(function, {"x": x}, backend=backend, precision=dtype).launched


FUSED = {
    "function": gelu,
    "module": lambda x: torch.nn.GELU("tanh")(x) + 1,
    "of_a_slice": lambda x: gelu(x[..., 2:]),
    "widened": lambda x: gelu(x.float()),
    "widened_and_cast_back": lambda x: gelu(x.float()).to(x.dtype),
    "joined": lambda x: torch.cat([x, gelu(x)], -1),
    "written_later": lambda x: gelu(x).mul_(2),
}
LEFT_ALONE = {
    "erf": lambda x: F.gelu(x),
    "transposed": lambda x: gelu(x.mT),
    "scalar": lambda x: gelu(x.sum()),
    "float64": lambda x: gelu(x.double()),
}


@both_rewrites
@pytest.mark.parametrize("function", FUSED.values(), ids=FUSED)
def test_fused(function, backend):
    assert launched(function, backend, torch.bfloat16) == ["gelu_tanh"]


@pytest.mark.parametrize("function", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_left_alone(function):
    assert launched(function, "fused_ops_eager") == []


def test_a_gate_is_still_fused_with_it():
    assert launched(lambda x: gelu(x) * x.tanh(), "fused_ops_eager") == ["gated_activation"]


@both_rewrites
def test_other_kernels_leave_it_to_torch(backend):
    assert launched(gelu, backend, kernels="interpreter") == []


@pytest.mark.integration
def test_with_inductor_itself():
    assert launched(FUSED["joined"], "fused_ops") == ["gelu_tanh"]
