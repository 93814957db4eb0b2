"""The one kernel of every elementwise operator on lists.

Its formulas are chosen by name, since Triton-Ascend 3.2 cannot take a jit function as a constexpr.
"""


import triton
import triton.language as tl

from fused_ops.kernels import walk
from fused_ops.kernels.rounding import widen
from fused_ops.ops.foreach.operators import READS_FIRST, SCALAR_INDEX

_SCALAR_INDEX = tl.constexpr(SCALAR_INDEX)
_READS_FIRST = tl.constexpr(READS_FIRST)


@triton.jit
def _formula(first, second, third, scalar, FORMULA: tl.constexpr):
    """Returns the results for one tile. The values are float32 or int32."""
    if FORMULA == "accumulate":
        result = first + second
    elif FORMULA == "foreach_addcmul":
        result = first + scalar * (second * third)
    elif FORMULA == "foreach_add":
        result = first + scalar * second
    elif FORMULA == "foreach_mul":
        result = first * scalar
    elif FORMULA == "foreach_addcdiv":
        result = first + scalar * tl.div_rn(second, third)
    elif FORMULA == "foreach_copy":
        result = first
    elif FORMULA == "foreach_lerp":
        # From the nearer end, which is the whole result at a weight of 0 or 1, whatever the other end holds.
        weight = tl.full(first.shape, scalar, tl.float32)  # as a scalar, it would put branches in a CPU's loop
        end = tl.where(weight < 0.5, first, second)
        share = tl.where(weight < 0.5, weight, weight - 1.0)
        result = tl.where(share == 0.0, end, end + share * (second - first))
    return result


@triton.jit
def _scalar(scalars, entry):
    if scalars is None:
        scalar = tl.full((), 0.0, tl.float32)
    else:
        scalar = tl.load(scalars + walk.tag(entry, _SCALAR_INDEX))
        if scalar.dtype.is_floating():
            scalar = widen(scalar)
    return scalar


@triton.jit(do_not_specialize=["entries", "search_steps", "chunks"])
def elementwise(
    manifest, scalars, entries, search_steps, chunks, FORMULA: tl.constexpr, SOME_ARE_NEW: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, OUT: tl.constexpr,
    LISTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PATHS: tl.constexpr, EVICT: tl.constexpr,
):
    """The lists are up to three inputs, in order, and then the output. Without that, the result replaces the first."""
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        entry, start, count = walk.locate(manifest, entries, search_steps, chunk, LISTS, CHUNK)
        scalar = _scalar(scalars, entry)
        for path in tl.static_range(PATHS):
            begin, end, block = walk.span(entry, count, path, PATHS, BLOCK)
            first_end = end
            if SOME_ARE_NEW:
                first_end = end * walk.tag(entry, _READS_FIRST).to(tl.int32)
            firsts = walk.address(entry, 0, FIRST, start, path)
            if SECOND is not None:
                seconds = walk.address(entry, 1, SECOND, start, path)
            if THIRD is not None:
                thirds = walk.address(entry, 2, THIRD, start, path)
            if OUT is None:
                outs = firsts
            else:
                outs = walk.address(entry, LISTS - 1, OUT, start, path)

            for offset in range(begin, end, block.shape[0]):
                lanes = offset + block
                first = walk.load(firsts, lanes, first_end, EVICT)
                second = first  # for a formula that has none
                third = first
                if SECOND is not None:
                    second = walk.load(seconds, lanes, end, EVICT)
                if THIRD is not None:
                    third = walk.load(thirds, lanes, end, EVICT)
                walk.store(outs, _formula(first, second, third, scalar, FORMULA), lanes, end)
