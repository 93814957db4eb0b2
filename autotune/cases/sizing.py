"""Cuts cases down to what a CPU or the interpreter can run."""

from collections.abc import Sequence

from fused_ops_autotune import machine
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import FAMILY_OF


def cut_for_cpu(case: Case) -> Case:
    return FAMILY_OF[case.op].cut_for_cpu(case)


def scaled_down(case: Case) -> Case:
    return FAMILY_OF[case.op].scaled_down(case)


def sized_for_machine(cases: Sequence[Case]) -> list[Case]:
    work = machine.cpu_work()
    if work is None:
        return list(cases)
    return list(map(cut_for_cpu if work is machine.CpuWork.REAL else scaled_down, cases))
