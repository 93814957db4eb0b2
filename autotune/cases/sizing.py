"""Fits cases to a machine: cuts them down for a CPU or the interpreter, and finds those that are too large to run."""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.catalog import FAMILY_OF, build


def cut_for_cpu(case: Case) -> Case:
    return FAMILY_OF[case.op].cut_for_cpu(case)


def scaled_down(case: Case) -> Case:
    return FAMILY_OF[case.op].scaled_down(case)


def sized_for_machine(cases: Sequence[Case]) -> list[Case]:
    work = machine.cpu_work()
    if work is None:
        return list(cases)
    return list(map(cut_for_cpu if work is machine.CpuWork.REAL else scaled_down, cases))


class TooLarge(Exception):
    """A sweep skips and reports such a case. The message completes a sentence that starts with the case."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch_npu and the CPU's allocator raise plain RuntimeErrors."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(s in str(error) for s in ("out of memory", "can't allocate memory"))


def _host_bytes() -> int:
    """Returns the memory that a case may take. The rest is for peers' temporaries, and for other programs."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


@contextlib.contextmanager
def fitting(case: Case, device: torch.device) -> Iterator[None]:
    """Raises TooLarge. On a CPU that is estimated beforehand, since the system would end the process instead."""
    if device.type == "cpu":
        needed = build(case, torch.device("meta")).bytes_held
        if needed > _host_bytes():
            raise TooLarge(f"needs about {needed / 1e9:,.1f} GB, more than half of this machine's memory")
    gc.collect()  # the last case's trials refer to themselves
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise TooLarge(f"does not fit in the memory of {device}") from None
        raise
