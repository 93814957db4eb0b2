"""Cuts cases down to what a CPU or the interpreter can run."""

import dataclasses
import math
import random
from collections.abc import Sequence

from fused_ops_autotune import machine
from fused_ops_autotune.cases.base import DTYPES, Case

from fused_ops.ops.rows.operators import OPERATORS

_CPU_ROW_ELEMENTS = 2**25  # 64 MiB in 16 bits
_CPU_LIST_BYTES = 200e6


def cut_for_cpu(case: Case) -> Case:
    """Far larger than the caches, but such that its float64 oracle fits in memory and takes seconds."""
    if case.op in OPERATORS:
        batch, seq, width = case.shapes[0]
        return dataclasses.replace(case, shapes=((batch, min(seq, _CPU_ROW_ELEMENTS // (batch * width)), width),))
    # Tensors are listed kind by kind, so a shuffle keeps the mix.
    shuffled = random.Random(0).sample(case.shapes, len(case.shapes))
    kept, wanted = [], _CPU_LIST_BYTES / DTYPES[case.dtype].itemsize
    while shuffled and wanted > 0:
        kept.append(shuffled.pop())
        wanted -= math.prod(kept[-1])
    return dataclasses.replace(case, shapes=tuple(kept))


def sized_for_machine(cases: Sequence[Case]) -> list[Case]:
    work = machine.cpu_work()
    if work is None:
        return list(cases)
    return list(map(cut_for_cpu if work is machine.CpuWork.REAL else scaled_down, cases))


def scaled_down(case: Case) -> Case:
    """Small enough for the interpreter. Rows keep their width, and lists a few tensors of a few thousand elements."""
    if case.op in OPERATORS:
        batch, seq, width = case.shapes[0]
        return dataclasses.replace(case, shapes=((min(batch, 2), min(seq, 16), width),))
    kept = case.shapes[:: math.ceil(len(case.shapes) / 6)]
    return dataclasses.replace(case, shapes=tuple((min(math.prod(shape), 4096),) for shape in kept))
