"""Elementwise operators on lists."""

import triton
import triton.language as tl

from fused_ops.kernels.lists import walk
from fused_ops.kernels.rounding import widen


@triton.jit(do_not_specialize=["entries", "search_steps", "chunks"])
def addcmul(
    table, scalars, entries, search_steps, chunks,
    X1: tl.constexpr, X2: tl.constexpr, X3: tl.constexpr, OUT: tl.constexpr,
    LISTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PATHS: tl.constexpr, EVICT: tl.constexpr,
):
    """With three lists, the result replaces x1. Tag 0 is the entry's index in `scalars`."""
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        entry, start, count = walk.locate(table, entries, search_steps, chunk, LISTS, CHUNK)
        scalar = tl.load(scalars + walk.tag(entry, 0))
        if scalar.dtype.is_floating():
            scalar = widen(scalar)
        for path in tl.static_range(PATHS):
            begin, end, block = walk.span(entry, count, path, PATHS, BLOCK)
            x1 = walk.address(entry, 0, X1, start, path)
            x2 = walk.address(entry, 1, X2, start, path)
            x3 = walk.address(entry, 2, X3, start, path)
            if OUT is None:
                out = x1
            else:
                out = walk.address(entry, 3, OUT, start, path)
            for offset in range(begin, end, block.shape[0]):
                lanes = offset + block
                product = walk.load(x2, lanes, end, EVICT) * walk.load(x3, lanes, end, EVICT)
                walk.store(out, walk.load(x1, lanes, end, EVICT) + scalar * product, lanes, end)


@triton.jit(do_not_specialize=["entries", "search_steps", "chunks"])
def accumulate(
    table, entries, search_steps, chunks,
    SUMS: tl.constexpr, GRADS: tl.constexpr,
    LISTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PATHS: tl.constexpr, EVICT: tl.constexpr,
):
    """sums += grads. Where tag 0 is 0 the sum is new, and is not read."""
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        entry, start, count = walk.locate(table, entries, search_steps, chunk, LISTS, CHUNK)
        held = walk.tag(entry, 0).to(tl.int32)
        for path in tl.static_range(PATHS):
            begin, end, block = walk.span(entry, count, path, PATHS, BLOCK)
            sums = walk.address(entry, 0, SUMS, start, path)
            grads = walk.address(entry, 1, GRADS, start, path)
            for offset in range(begin, end, block.shape[0]):
                lanes = offset + block
                total = walk.load(sums, lanes, end * held, EVICT) + walk.load(grads, lanes, end, EVICT)
                walk.store(sums, total, lanes, end)
