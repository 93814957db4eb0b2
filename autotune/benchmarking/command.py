"""`fused-ops bench`: times the chosen cases, and prints, saves, draws and compares the results."""

import math
from collections.abc import Sequence
from pathlib import Path

from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import operators, plots, report, results
from fused_ops_autotune.cases import sizing, workloads
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.timing import Clock


def bench(
    cases: Sequence[Case],
    *,
    keep_sizes: bool,
    quick: bool,
    with_compile: bool,
    budget: float,
    json_path: Path | None,
    plot: Path | None,
    compare: Path | None,
) -> bool:
    """Returns whether every timed result was accurate."""
    old = None if compare is None else results.load(compare)
    if plot is not None:
        plots.check_can_draw(plot)
    clock = Clock(machine.device())
    document = results.new_document(clock.device, copy_bandwidth=clock.copy_bandwidth)
    report.warn_if_no_table(clock.device)
    if quick:
        cases = workloads.quick_subset(cases)
    if math.isfinite(budget):
        cases = workloads.most_valuable_first(cases)
    if not keep_sizes or machine.cpu_work() is machine.CpuWork.TINY:
        cases = sizing.sized_for_machine(cases)
    try:
        for result in operators.measure(cases, clock, quick, with_compile, budget):
            document["results"].append(result)
            if json_path is not None:  # each time, so that an interrupted run keeps its results
                results.save(document, json_path)
    finally:
        if document["results"]:
            report.print_results(document)
    if plot is not None and document["results"]:
        plots.draw(document, plot)
    if old is not None:
        report.print_comparison(old, document)
    return all(result["accurate"] for result in document["results"])
