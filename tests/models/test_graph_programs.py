"""Seeded random programs give eager's values, dtypes, strides and gradients."""

import pytest
import torch
from graph_programs import make_program
from graph_support import compare, formulas, fresh_compiler, quick_kernels, without_code_generation  # noqa: F401


def run_programs(seeds, coarsest, **options):
    """Returns the report of each."""
    reports = []
    for seed in seeds:
        torch.compiler.reset()
        source, program, inputs = make_program(seed, coarsest)
        print(f"# seed {seed}\n{source}")
        reports.append(compare(program, inputs, precision=coarsest, **options).report)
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


@pytest.mark.usefixtures("quick_kernels")
def test_the_rewrite_for_inductor():
    assert_both_outcomes(run_programs(range(100, 115), torch.float32, backend=without_code_generation))
