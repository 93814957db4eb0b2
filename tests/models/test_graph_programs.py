"""Seeded random programs give eager's values, dtypes, strides and gradients."""

import random
from typing import NamedTuple

import pytest
import torch
from graph_programs import make_program
from graph_support import (  # noqa: F401
    TOLERANCES,
    assert_close,
    compare,
    formulas,
    fresh_compiler,
    is_a_refused_write,
    quick_kernels,
    split_for_inductor,
    without_code_generation,
)

from fused_ops.rewrite.options import RewriteOptions
from fused_ops.rewrite.regions import runnable
from fused_ops.rewrite.rewriting import rewrite


def run_programs(seeds, coarsest, has_layers=False, **options):
    """Returns the report of each."""
    reports = []
    for seed in seeds:
        torch.compiler.reset()
        program = make_program(seed, coarsest, steps=3 if has_layers else 6, has_layers=has_layers)
        print(f"# seed {seed}\n{program.source}")
        reports.append(compare(program.function(), program.inputs, precision=coarsest, **options).report)
    return reports


def assert_both_outcomes(reports):
    """Programs that were all fused, or all left alone, would prove little."""
    assert any(report.fused for report in reports)
    assert any(report.skipped for report in reports)


@pytest.mark.usefixtures("formulas")
@pytest.mark.parametrize(
    ("seeds", "coarsest"),
    [(range(60), torch.float32), (range(60, 80), torch.float16), (range(80, 100), torch.bfloat16)],
    ids=["float32", "float16", "bfloat16"],
)
def test_the_eager_backend(seeds, coarsest):
    assert_both_outcomes(run_programs(seeds, coarsest))


@pytest.mark.usefixtures("formulas")
@pytest.mark.parametrize(
    ("seeds", "backend"),
    [
        pytest.param(range(400, 425), "fused_ops_eager", id="eager"),
        pytest.param(range(425, 429), without_code_generation, id="for_inductor"),
        pytest.param(range(430, 600), "fused_ops_eager", id="eager, more", marks=pytest.mark.slow),
    ],
)
def test_layers_with_adapters_and_coded_weights(seeds, backend):
    reports = run_programs(seeds, torch.float32, has_layers=True, backend=backend)
    assert {"linear", "dequantize"} <= {expression.operator for report in reports for expression in report.fused}


@pytest.mark.usefixtures("quick_kernels")
def test_the_rewrite_for_inductor():
    assert_both_outcomes(run_programs(range(100, 115), torch.float32, backend=without_code_generation))


@pytest.mark.usefixtures("quick_kernels")
@pytest.mark.parametrize(
    ("with_inductor", "seeds"),
    [
        pytest.param(False, range(200, 210), id="eager"),
        pytest.param(True, range(220, 226), id="for_inductor"),
        pytest.param(False, range(210, 220), id="eager, more", marks=pytest.mark.slow),
    ],
)
def test_marked_sizes_gain_no_guard(with_inductor, seeds):
    expressions = []

    def backend(module, inputs):
        shapes = torch._guards.TracingContext.get().fake_mode.shape_env
        before = list(shapes.guards)
        expressions.extend(rewrite(module, RewriteOptions(with_inductor, may_fix_widths=False)))
        assert shapes.guards == before
        if with_inductor:
            return split_for_inductor(module, inputs)
        return runnable(module)

    def run_marked(**inputs):
        for value in inputs.values():
            torch._dynamo.maybe_mark_dynamic(value, list(range(value.dim())))
        return torch.compile(program.function(), backend=backend, fullgraph=True)(**inputs)

    for seed in seeds:
        torch.compiler.reset()
        program = make_program(seed, torch.float32, steps=4)
        print(f"# seed {seed}\n{program.source}")
        compare(program.function(), program.inputs, compiled=run_marked)
    assert any(expression.reason is None for expression in expressions)


class Observed(NamedTuple):
    """Holds gradients, with None where there is none."""

    of_inputs: list
    given_to_hooks: list  # a list of calls for each watched value
    retained: list


class Trainer:
    """Runs a program as a trainer might: it watches values, overwrites one, and leaves some results unused."""

    def __init__(self, program, writes_inside, backend=None):
        function = program.function(self.watch, writes_inside)
        self.function = function if backend is None else torch.compile(function, backend=backend)
        self.inputs = program.inputs

    def watch(self, value):
        if value.grad_fn is not None:
            self.given_to_hooks.append(calls := [])
            value.register_hook(calls.append)
            value.retain_grad()
            self.watched.append(value)

    def run(self, seed, overwritten):
        """`overwritten` names an input, or is the position of an output."""
        choices, self.watched, self.given_to_hooks = random.Random(seed), [], []
        leaves = {name: value.detach().requires_grad_(value.requires_grad) for name, value in self.inputs.items()}
        inputs = {name: leaf.clone() for name, leaf in leaves.items()}
        outputs = self.function(**inputs)
        for output in outputs:
            self.watch(output)
        used = [output for output in outputs if choices.random() < 0.7] or outputs[:1]
        loss = sum((output * output.detach().cos()).sum() for output in used)
        if overwritten is not None:
            (inputs[overwritten] if overwritten in inputs else outputs[overwritten]).detach().mul_(3)
        if loss.requires_grad:
            loss.backward()
        retained = [value.grad for value in self.watched]
        return Observed([leaf.grad for leaf in leaves.values()], self.given_to_hooks, retained)


def assert_same_gradients(ours, theirs, may_be_zero_for_none=False):
    assert len(ours) == len(theirs)
    for got, expected in zip(ours, theirs, strict=True):
        if expected is None:
            assert got is None or (may_be_zero_for_none and not got.any())
        else:
            assert_close(got, expected, TOLERANCES[torch.float32])


def assert_same_observations(got, expected, is_one_node):
    """Under any use of Inductor a graph is one node to autograd, which hides what flows inside it."""
    assert_same_gradients(got.of_inputs, expected.of_inputs, may_be_zero_for_none=is_one_node)
    if not is_one_node:
        assert_same_gradients(got.retained, expected.retained)
        for ours, theirs in zip(got.given_to_hooks, expected.given_to_hooks, strict=True):
            assert_same_gradients(ours, theirs)


@pytest.mark.usefixtures("quick_kernels")
@pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        pytest.param("fused_ops_eager", range(300, 308), id="eager"),
        pytest.param(without_code_generation, range(360, 375), id="for_inductor"),
        pytest.param("fused_ops_eager", range(308, 330), id="eager, more", marks=pytest.mark.slow),
        pytest.param(without_code_generation, range(375, 390), id="for_inductor, more", marks=pytest.mark.slow),
    ],
)
def test_code_outside_the_graph_sees_eagers_gradients(backend, seeds):
    """A write that eager allows may be refused, as under plain torch.compile, but it never changes a gradient."""
    compared_with_writes = 0
    for seed in seeds:
        program = make_program(seed, torch.float32, steps=3, breaks_the_graph=True)
        print(f"# seed {seed}\n{program.source}")
        for writes_inside in {False, "WRITES" in program.source}:
            torch.compiler.reset()
            eager, compiled = Trainer(program, writes_inside), Trainer(program, writes_inside, backend)
            for overwritten in (None,) if writes_inside else (None, "x", "y", "pair", 0, -1):
                has_write = writes_inside or overwritten is not None
                try:
                    expected, got = eager.run(seed, overwritten), compiled.run(seed, overwritten)
                except RuntimeError as error:
                    if not (has_write and is_a_refused_write(error)):
                        raise
                else:
                    assert_same_observations(got, expected, is_one_node=backend is without_code_generation)
                    compared_with_writes += has_write
    assert compared_with_writes
