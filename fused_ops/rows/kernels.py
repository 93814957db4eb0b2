"""The second launch of a backward: adds up the partial sums of up to five gradients, in a fixed order."""

import triton
import triton.language as tl

from fused_ops.kernels.rounding import narrow


@triton.jit
def _sum_terms(partials, total, groups, terms, width, taken, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Sums [groups, terms, width] over its terms.

    Work starts at program `taken`, so that gradients run side by side.
    """
    if partials is not None:
        programs = tl.num_programs(0)
        blocks = (width + (BLOCK - 1)) // BLOCK
        rows = tl.arange(0, ROWS)
        cols = tl.arange(0, BLOCK)
        for task in range((tl.program_id(0) + programs - taken) % programs, groups * blocks, programs):
            group = tl.cast(task // blocks, tl.int64)
            col = tl.cast(task % blocks, tl.int64) * BLOCK
            real = cols < tl.minimum(width - col, BLOCK).to(tl.int32)
            sums = tl.zeros((ROWS, BLOCK), tl.float32)
            for term in range(0, terms, ROWS):
                start = partials + ((group * terms + term) * width + col)
                sums += tl.load(start + (rows[:, None] * width + cols[None, :]),
                                (rows[:, None] < terms - term) & real[None, :], other=0.0)
            tl.store(total + (group * width + col) + cols, narrow(tl.sum(sums, 0), total.dtype.element_ty), real)
        taken = tl.cast((taken + groups * blocks) % programs, tl.int32)
    return taken


@triton.jit(do_not_specialize=[f"{count}{slot}" for count in ("groups", "terms") for slot in range(5)])
def column_sums(
    partials0, total0, partials1, total1, partials2, total2, partials3, total3, partials4, total4,
    groups0, terms0, width0, groups1, terms1, width1, groups2, terms2, width2,
    groups3, terms3, width3, groups4, terms4, width4,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):
    taken = _sum_terms(partials0, total0, groups0, terms0, width0, 0, ROWS, BLOCK)
    taken = _sum_terms(partials1, total1, groups1, terms1, width1, taken, ROWS, BLOCK)
    taken = _sum_terms(partials2, total2, groups2, terms2, width2, taken, ROWS, BLOCK)
    taken = _sum_terms(partials3, total3, groups3, terms3, width3, taken, ROWS, BLOCK)
    _sum_terms(partials4, total4, groups4, terms4, width4, taken, ROWS, BLOCK)
