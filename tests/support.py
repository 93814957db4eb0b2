"""Tensors with guard bytes, and comparisons with oracles in float64."""

import contextlib
import functools
import inspect
import io
import os
import subprocess
import sys
from pathlib import Path

import torch
from fused_ops_autotune.cases.accuracy import judge
from fused_ops_autotune.cases.base import with_backward
from fused_ops_autotune.cases.catalog import FAMILY_OF, build, covered_by
from fused_ops_autotune.cases.modulation import OPERANDS
from fused_ops_autotune.cases.rows import unrounded
from fused_ops_autotune.cases.sizing import resized
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_ops
from fused_ops import backends
from fused_ops.runtime import scope
from fused_ops.runtime.addresses import span

DEVICE = backends.accelerator() or torch.device("cpu")
INTERPRETER = backends.INTERPRETER.describe(torch.device("cpu"))
ROOT = Path(__file__).parent.parent
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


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
            assert buffer.isnan()[~inside].all(), "a guard was overwritten"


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
    return {name: randn(*shapes.get(name, default), dtype=dtype) for name in OPERANDS[op]}


def forward_cases(op):
    return [case for case in FAMILY_OF[op].checked if case.op == op and "backward" not in case.options]


def has_backward(op):
    return any("backward" in case.options for case in FAMILY_OF[op].checked)


def main_kernels(case):
    """Returns the kernel of a row operator's forward, and that of its backward if it has one."""
    passes = with_backward([case]) if has_backward(case.op) else [case]
    return [covered_by(one)[0].name for one in passes]


def small_call(case, batch=2, tokens=19):
    """Returns the arguments of a row operator's case, with few rows."""
    torch.manual_seed(1)  # a trial draws from seed 0, so a gradient drawn from that would be a copy of x
    return build(resized(case, batch, tokens), DEVICE).arguments()


def tensors_in(arguments):
    return [value for value in tree_leaves(arguments) if torch.is_tensor(value)]


def _leaves(arguments, frozen):
    """Puts new leaves in place of the arguments' tensors. `frozen` has names, or the tensors themselves."""
    names = {one for one in frozen if isinstance(one, str)}

    def leaf(name, value):
        return value.detach().requires_grad_(name not in names and not any(value is one for one in frozen))

    return {name: tree_map_only(torch.Tensor, functools.partial(leaf, name), one) for name, one in arguments.items()}


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def compare(op, frozen=(), assertion=assert_accurate, function=None, **arguments):
    """Compares a row operator's results, and every gradient, with those of the catalogue's oracle in float64."""
    family, public = FAMILY_OF[op], getattr(fused_ops, op)
    oracle, given = family.oracles[op], _leaves(arguments, [*frozen, *family.constants])
    wide = tree_map_only(torch.Tensor, lambda value: exact(value).requires_grad_(), given)
    results = _as_tuple((function or public)(**given))
    stored = {} if oracle.stored is None else {"stored": exact(results[oracle.results.index(oracle.stored)])}
    expected = _as_tuple(oracle.function(**unrounded(wide), **stored))
    first_parameter = next(iter(inspect.signature(public).parameters))
    dtype = given.get("dtype", tensors_in(given[first_parameter])[0].dtype)
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == dtype
        assert (result.mT if given.get("transposed_result") else result).is_contiguous()
        assertion(result, wanted, 1e-6)
    pairs = [pair for pair in zip(tensors_in(given), tensors_in(wide), strict=True) if pair[0].requires_grad]
    if pairs:
        seeds = [randn(*result.shape, dtype=dtype) for result in results]
        torch.autograd.backward(results, seeds)
        torch.autograd.backward(expected, [exact(seed) for seed in seeds])
    for ours, theirs in pairs:
        assertion(ours.grad, theirs.grad, 1e-5)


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


def unwrapped(output):
    """Joins the lines that the command wrapped."""
    return " ".join(output.split())


def python(*arguments, check=True, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done
