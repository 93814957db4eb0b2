"""Tensors with guard bytes, and oracles made of PyTorch's own operators in float64."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from fused_ops_autotune.cases.accuracy import judge
from hypothesis import strategies as st

import fused_ops
from fused_ops import backends
from fused_ops.runtime import scope
from fused_ops.runtime.addresses import span

DEVICE = backends.accelerator() or torch.device("cpu")
INTERPRETER = backends.INTERPRETER.describe(torch.device("cpu"))
ROOT = Path(__file__).parent.parent
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
ROW_OPS = {
    "ada_layer_norm": ["x", "scale", "shift", "weight", "bias"],
    "ada_rms_norm": ["x", "scale", "shift", "weight"],
    "modulate": ["x", "scale", "shift"],
    "gated_residual": ["residual", "x", "gate"],
    "gated_residual_ada_layer_norm": ["residual", "x", "gate", "scale", "shift", "weight", "bias"],
    "gated_residual_ada_rms_norm": ["residual", "x", "gate", "scale", "shift", "weight"],
}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def exact(value):
    return value.detach().cpu().to(torch.float64, copy=True)


def assert_accurate(got, oracle, limit=1e-6):
    assert got.shape == oracle.shape
    verdict = judge("result", got.detach(), oracle.detach(), limit)
    assert verdict.passed, verdict


def assert_near(got, expected, tolerance=1e-6):
    torch.testing.assert_close(exact(got), exact(torch.as_tensor(expected)), rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def observed():
    """Collects each launch's plan and pointers."""
    seen = []
    with scope.changed(observer=lambda plan, pointers: seen.append((plan, pointers))):
        yield seen


class Guarded:
    """Makes random tensors inside NaN-filled buffers. A stray read spoils the result; `check` finds a stray write."""

    def __init__(self):
        self._buffers = []

    def make(self, shape, dtype, order=None, padding=0, step=1, offset=0):
        """`order` lists the dimensions from slowest to fastest."""
        strides, stride = [0] * len(shape), step
        for dim in reversed(order or range(len(shape))):
            strides[dim], stride = stride, stride * max(shape[dim], 1) + padding
        size = span(shape, strides) + offset + 128
        buffer = torch.full((size,), float("nan"), dtype=dtype, device=DEVICE)
        view = buffer.as_strided(shape, strides, 64 + offset).copy_(torch.randn(shape))
        self._buffers.append((buffer, ~buffer.isnan()))
        return view.detach()

    def check(self):
        for buffer, inside in self._buffers:
            assert buffer[~inside].isnan().all(), "a guard was overwritten"


LIST_SHAPES = st.lists(st.lists(st.sampled_from([0, 1, 2, 3, 8, 11]), max_size=2).map(tuple), min_size=1, max_size=4)


def strided(data, guarded, shape, dtype):
    layout = st.fixed_dictionaries(
        {},
        optional={
            "order": st.permutations(range(len(shape))),
            "padding": st.sampled_from([1, 8]),
            "step": st.just(2),
            "offset": st.integers(1, 9),
        },
    )
    return guarded.make(shape, dtype, **data.draw(layout))


def row_operands(op, shape, dtype, modulation_shape=None):
    shapes = {"x": shape, "residual": shape, "weight": shape[-1:], "bias": shape[-1:]}
    default = modulation_shape or (*shape[:-2], shape[-1])
    return {name: randn(*shapes.get(name, default), dtype=dtype) for name in ROW_OPS[op]}


def row_oracle(op, given, stored):
    x = given["x"]

    def modulation(name, absent):
        value = given.get(name)
        return absent if value is None else value.unsqueeze(-2) if value.dim() == x.dim() - 1 else value

    results = []
    if "residual" in given:
        total = given["residual"] + modulation("gate", 1) * x
        if op == "gated_residual":
            return [total]
        results, x = [total], total + (stored - total).detach()
    if "layer_norm" in op:
        x = F.layer_norm(x, x.shape[-1:], given.get("weight"), given.get("bias"), 1e-5)
    elif "rms_norm" in op:
        x = F.rms_norm(x, x.shape[-1:], given.get("weight"), 1e-6)
    return [x * (1 + modulation("scale", 0)) + modulation("shift", 0), *results]


def compare_rows(op, given, assertion=assert_accurate, frozen=(), function=None):
    """Compares forward and every gradient against float64."""
    given = {name: value.detach().requires_grad_(name not in frozen) for name, value in given.items()}
    wide = {name: exact(value).requires_grad_() for name, value in given.items()}
    results = (function or getattr(fused_ops, op))(**given)
    results = results if isinstance(results, tuple) else (results,)
    expected = row_oracle(op, wide, exact(results[-1]))
    lead = given.get("residual", given["x"])
    for result, oracle in zip(results, expected, strict=True):
        assert result.dtype == lead.dtype
        assertion(result, oracle, 1e-6)
    seeds = [randn(*lead.shape, dtype=lead.dtype) for _ in results]
    torch.autograd.backward(results, seeds)
    torch.autograd.backward(expected, [exact(seed) for seed in seeds])
    for name, value in given.items():
        if name not in frozen:
            assertion(value.grad, wide[name].grad, 1e-5)


def assert_within_rounding(got, oracle, limit):
    """It suits tensors too small for a relative norm.

    Each element may be off by a rounding and float32's error of the largest.
    """
    assert got.shape == oracle.shape
    scale = max(1.0, oracle.abs().max().item()) if oracle.numel() else 1.0
    torch.testing.assert_close(exact(got), oracle.detach(), rtol=torch.finfo(got.dtype).eps / 2, atol=limit * scale)


def adamw_oracle(param, grad, m, v, t, v_max=None, **options):
    """Runs torch's AdamW in float64, and returns the parameter and its state."""
    param = exact(param)
    param.grad = exact(grad)
    optimizer = torch.optim.AdamW([param], amsgrad=v_max is not None, **options)
    state = {"step": torch.tensor(t - 1.0, dtype=torch.float64), "exp_avg": exact(m), "exp_avg_sq": exact(v)}
    optimizer.state[param] = state | ({} if v_max is None else {"max_exp_avg_sq": exact(v_max)})
    optimizer.step()
    return param, optimizer.state[param]


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def python(*arguments, check=True, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done
