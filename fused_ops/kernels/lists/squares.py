"""The sum of squares of a list of gradients. Block sizes are fixed, since they set the order of the additions."""

import triton
import triton.language as tl

from fused_ops.kernels.lists import walk


@triton.jit(do_not_specialize=["entries", "search_steps", "chunks", "first"])
def chunk_squares(
    manifest, partials, grad_scale, entries, search_steps, chunks, first,
    GRADS: tl.constexpr,
    LISTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PATHS: tl.constexpr, EVICT: tl.constexpr,
):
    """Writes one number a chunk, from `partials[first]` on."""
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        entry, start, count = walk.locate(manifest, entries, search_steps, chunk, LISTS, CHUNK)
        if grad_scale is not None:
            unscale = 1.0 / tl.load(grad_scale)
        total = tl.full((), 0.0, tl.float32)
        for path in tl.static_range(PATHS):
            begin, end, block = walk.span(entry, count, path, PATHS, BLOCK)
            grads = walk.address(entry, 0, GRADS, start, path)
            squares = tl.zeros(block.shape, tl.float32)
            for offset in range(begin, end, block.shape[0]):
                grad = walk.load(grads, offset + block, end, EVICT)
                if grad_scale is not None:
                    grad *= unscale
                squares += grad * grad
            total += tl.sum(squares, 0)
        tl.store(partials + first + chunk, total)


@triton.jit(do_not_specialize=["count"])
def total_squares(partials, total, count, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for offset in range(0, count, BLOCK):
        lanes = offset + tl.arange(0, BLOCK)
        sums += tl.load(partials + lanes, lanes < count, other=0.0)
    tl.store(total, tl.sum(sums, 0))
