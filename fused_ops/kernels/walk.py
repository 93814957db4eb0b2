"""How a kernel walks a list of tensors. `abi` describes the manifest that it reads.

Tensors are cut into chunks of CHUNK elements, numbered through the whole list. A program finds its chunk with
`locate`, and covers it once for each path of `span`.
"""


import triton
import triton.language as tl

from fused_ops import abi
from fused_ops.kernels.rounding import narrow, widen

_NUMEL = tl.constexpr(abi.NUMEL)
_ALIGNED = tl.constexpr(abi.ALIGNED)
_PRESENT = tl.constexpr(abi.PRESENT)
_TAGS = tl.constexpr(abi.TAGS)
_ADDRESSES = tl.constexpr(abi.ADDRESSES)


@triton.jit
def entry_at(manifest, entries, index, LISTS: tl.constexpr):
    return manifest + (entries + index * (_ADDRESSES + LISTS))


@triton.jit
def locate(manifest, entries, search_steps, chunk, LISTS: tl.constexpr, CHUNK: tl.constexpr):
    """Returns the chunk's entry, its first element (int64) and its length (int32)."""
    # Find the last entry that starts at or before the chunk, which passes over empty tensors.
    low = tl.full((), 0, tl.int32)
    high = low + entries
    for _ in range(search_steps):
        middle = (low + high) // 2
        started = tl.load(manifest + middle) <= chunk
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    entry = entry_at(manifest, entries, low, LISTS)
    start = (chunk - tl.load(manifest + low)) * CHUNK
    return entry, start, tl.minimum(tl.load(entry + _NUMEL) - start, CHUNK).to(tl.int32)


@triton.jit
def chunks_of(manifest, entry, index, CHUNK: tl.constexpr):
    """Returns the number of an entry's first chunk (int64), and how many it has (int32)."""
    return tl.load(manifest + index), ((tl.load(entry + _NUMEL) + (CHUNK - 1)) // CHUNK).to(tl.int32)


@triton.jit
def span(entry, count, PATH: tl.constexpr, PATHS: tl.constexpr, BLOCK: tl.constexpr, GRAIN: tl.constexpr = 8):
    """Returns the part of a chunk that a path handles, and the lanes of its block.

    GPUs have two. Path 1 takes whole groups of GRAIN elements of aligned tensors, and the compiler can see that it
    does, so it gets 128-bit accesses even in a tensor's last block. Path 0 takes the rest, in narrow blocks that
    need few registers. Ascend has only path 0.
    """
    begin = tl.full((), 0, tl.int32)
    end = count
    if PATHS > 1:
        vectors = (count // GRAIN) * tl.load(entry + _ALIGNED).to(tl.int32)
        if PATH == 1:
            end = vectors * GRAIN
        else:
            begin = vectors * GRAIN
    NARROW: tl.constexpr = BLOCK // 8 if GRAIN == 8 else GRAIN
    return begin, end, tl.arange(0, NARROW if PATH + 1 < PATHS else BLOCK)


@triton.jit
def tag(entry, INDEX: tl.constexpr):
    return tl.load(entry + (_TAGS + INDEX))


@triton.jit
def present(entry, LIST: tl.constexpr):
    """Returns 1 if the entry has a tensor in that list, else 0."""
    return (tl.load(entry + _PRESENT).to(tl.int32) >> LIST) & 1


@triton.jit
def address(entry, LIST: tl.constexpr, DTYPE: tl.constexpr, start, PATH: tl.constexpr):
    pointer = tl.load(entry + (_ADDRESSES + LIST)).to(tl.pointer_type(DTYPE)) + start
    if PATH == 1:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def load(pointer, lanes, end, EVICT: tl.constexpr):
    """Floats come as float32. Lanes from `end` on read as zero."""
    values = tl.load(pointer + lanes, lanes < end, other=0, eviction_policy=EVICT)
    if pointer.dtype.element_ty.is_floating():
        values = widen(values)
    return values


@triton.jit
def store(pointer, values, lanes, end):
    tl.store(pointer + lanes, narrow(values, pointer.dtype.element_ty), lanes < end)
