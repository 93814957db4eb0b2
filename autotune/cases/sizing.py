"""Fits cases to a machine: cuts them down for a CPU or the interpreter, and finds those that are too large to run."""

import contextlib
import dataclasses
import gc
import math
import os
import random
from collections.abc import Iterator, Sequence

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.cases.base import DTYPES, Case
from fused_ops_autotune.cases.catalog import FAMILY_OF, build
from fused_ops_autotune.cases.rows import joined_shape
from fused_ops_autotune.cases.rules import RULE_OPS

_CPU_ROW_ELEMENTS = 2**25  # 64 MiB in 16 bits
_CPU_LIST_BYTES = 200e6


def reported_shape(case: Case) -> list[int]:
    """Returns the shape as a results file has it."""
    return list(joined_shape(case)) if FAMILY_OF[case.op].kind == "rows" else [len(case.shapes), case.elements]


def resized(case: Case, batch: int, tokens: int) -> Case:
    """Resizes a row operator's case. It keeps the widths, and with them the tiles, and each stream keeps its share."""
    before = joined_shape(case)[1]
    shapes = tuple((batch, max(1, seq * tokens // before), *widths) for _, seq, *widths in case.shapes)
    most_unturned = (tokens + 1) // 4  # not 0 from three tokens on, since a `start` of 0 compiles to other code
    settings = tuple((name, min(value, most_unturned) if name == "start" else value) for name, value in case.settings)
    return dataclasses.replace(case, shapes=shapes, settings=settings)


def cut_for_cpu(case: Case) -> Case:
    """Keeps it far larger than the caches, but such that its float64 oracle fits in memory and takes seconds."""
    if FAMILY_OF[case.op].kind == "rows":
        batch, tokens, *widths = joined_shape(case)
        return resized(case, batch, min(tokens, _CPU_ROW_ELEMENTS // (batch * math.prod(widths))))
    # Tensors are listed kind by kind, so a shuffle keeps the mix.
    shuffled = random.Random(0).sample(case.shapes, len(case.shapes))
    kept, wanted = [], _CPU_LIST_BYTES / DTYPES[case.dtype].itemsize
    while shuffled and wanted > 0:
        kept.append(shuffled.pop())
        wanted -= math.prod(kept[-1])
    return dataclasses.replace(case, shapes=tuple(kept))


def scaled_down(case: Case) -> Case:
    """Makes it small enough for the interpreter."""
    if FAMILY_OF[case.op].kind == "rows":
        batch, tokens, *_ = joined_shape(case)
        return resized(case, min(batch, 2), min(tokens, 16))
    kept = case.shapes[:: math.ceil(len(case.shapes) / 6)]
    if case.op in RULE_OPS:  # which may treat matrices in their own way
        return dataclasses.replace(case, shapes=tuple(tuple(min(size, 64) for size in shape) for shape in kept))
    return dataclasses.replace(case, shapes=tuple((min(math.prod(shape), 4096),) for shape in kept))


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
